//! Giving up all that set-up needed and serving does not.
//!
//! Capabilities belong to threads. Those that touch packets keep none, and the control thread keeps what [`needed`] says.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use net64_userspace::udp;
use nix::unistd::{Gid, Uid, User};
use rustix::fs::{Access, AtFlags, CWD};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::config::Config;
use crate::sys::current_user;

const STICKY_BIT: u32 = 0o1000;

/// A user and its primary group.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Account {
    pub user: u32,
    pub group: u32,
}

impl Account {
    /// Finds a user by name or number. A number that has no entry is its own group. `flag` is named in the error.
    pub fn find(flag: &str, name: &str) -> Result<Self> {
        let number = name.parse().ok().filter(|&number| number != u32::MAX);
        let entry = match number {
            Some(number) => User::from_uid(Uid::from_raw(number)),
            None => User::from_name(name),
        };
        match (entry, number) {
            (Ok(Some(entry)), _) => Ok(Self { user: entry.uid.as_raw(), group: entry.gid.as_raw() }),
            (_, Some(number)) => Ok(Self { user: number, group: number }),
            (_, None) => bail!("{flag} names `{name}`, and there is no such user"),
        }
    }

    /// Returns `HOME`, `USER` and `LOGNAME`, as a login would set them.
    pub fn variables(self) -> Vec<(&'static str, OsString)> {
        let Ok(Some(user)) = User::from_uid(Uid::from_raw(self.user)) else { return Vec::new() };
        vec![("HOME", user.dir.into()), ("USER", user.name.clone().into()), ("LOGNAME", user.name.into())]
    }

    /// Finds the account that `--user` names, if it was given.
    pub(crate) fn to_become(config: &Config) -> Result<Option<Self>> {
        config.user.as_deref().map(|name| Self::find("--user", name)).transpose()
    }
}

/// Returns the capabilities that a router may need long after it has started.
pub(crate) fn needed(config: &Config, has_xdp: bool) -> CapabilitySet {
    let mut needed = CapabilitySet::empty();

    // To bind AF_XDP again when the link comes back, to be shown the frames of replies, and to read the firewall's rules.
    if has_xdp {
        needed |= CapabilitySet::NET_RAW | CapabilitySet::IPC_LOCK | CapabilitySet::NET_ADMIN;
    }

    // To give the sockets of a new port their buffers.
    let is_too_low = |name| net_sysctl(name).is_none_or(|limit| limit < udp::BUFFER_BYTES);
    if is_too_low("core/rmem_max") || is_too_low("core/wmem_max") {
        needed |= CapabilitySet::NET_ADMIN;
    }

    let lowest_port = config.allowed_ports().min().unwrap_or(u16::MAX);
    if usize::from(lowest_port) < net_sysctl("ipv4/ip_unprivileged_port_start").unwrap_or(1024) {
        needed |= CapabilitySet::NET_BIND_SERVICE;
    }
    needed
}

fn net_sysctl(name: &str) -> Option<usize> {
    let text = std::fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?;
    text.trim().parse().ok()
}

/// Becomes the user of `--user`, if any, and makes sure that no program that this thread ran could gain anything. Only
/// `keep` is left, and root's right to write in `folder` if that is somebody else's.
pub(crate) fn give_up(config: &Config, mut keep: CapabilitySet, folder: &Path) -> Result<()> {
    for capability in CapabilitySet::all().iter() {
        // This fails without CAP_SETPCAP, and then `no_new_privs` does as much.
        _ = rustix::thread::remove_capability_from_bounding_set(capability);
    }
    if let Some(account) = Account::to_become(config)?
        && account.user != current_user()
    {
        become_user(account).with_context(|| format!("cannot become user {}: --user is for root", account.user))?;
    }
    rustix::thread::set_no_new_privs(true)?;

    // With no capability in effect, the folder's permissions alone decide.
    let held = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..held })?;
    if config.user.is_none() && !can_write_in(folder) {
        keep |= CapabilitySet::DAC_OVERRIDE;
    }
    keep_only(keep)?;

    ensure!(can_write_in(folder), "the router's user cannot write in {}: give it that folder", folder.display());
    ensure!(
        config.user.is_none() || !is_sticky_and_foreign(folder),
        "with --user, the control path needs a folder of its own, and not {}",
        folder.display()
    );
    Ok(())
}

fn can_write_in(folder: &Path) -> bool {
    rustix::fs::accessat(CWD, folder, Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS).is_ok()
}

/// Returns whether a folder is like `/tmp`, where only their owner could replace or remove the control sockets.
fn is_sticky_and_foreign(folder: &Path) -> bool {
    folder.metadata().is_ok_and(|found| found.mode() & STICKY_BIT != 0 && found.uid() != current_user())
}

fn become_user(Account { user, group }: Account) -> Result<()> {
    // A change of user clears this signal, so it is set again afterwards.
    let on_parents_death = rustix::process::parent_process_death_signal()?;
    rustix::thread::set_keep_capabilities(true)?;
    nix::unistd::setgroups(&[])?;
    nix::unistd::setgid(Gid::from_raw(group))?;
    nix::unistd::setuid(Uid::from_raw(user))?;
    Ok(rustix::process::set_parent_process_death_signal(on_parents_death)?)
}

/// Drops all of this thread's capabilities but `keep`, for good.
pub(crate) fn keep_only(keep: CapabilitySet) -> rustix::io::Result<()> {
    let left = capabilities(None)?.permitted & keep;
    set_capabilities(None, CapabilitySets { effective: left, permitted: left, inheritable: CapabilitySet::empty() })
}
