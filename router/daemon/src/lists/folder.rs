//! The folder in which a router keeps what must outlive a reboot.
//!
//! It is inside the state folder, and is named after the control path, so no two routers of a host share one. It is made
//! only when there is something to keep, unless root must make it for another user.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::warn;

use crate::config::Config;
use crate::privileges::Account;
use crate::sys::{current_user, make_folder};

/// The state folder of a router that root starts.
const SYSTEM_FOLDER: &str = "/var/lib/net64";

#[derive(Clone)]
pub(crate) struct StateFolder {
    /// `None` for a user who has no home.
    path: Option<PathBuf>,
}

impl StateFolder {
    /// Finds the folder of the router at `control`. This must come before the router gives up root.
    pub(crate) fn prepare(config: &Config, control: &Path) -> Result<Self> {
        let name = name_for(control).with_context(|| format!("cannot find the folder of {}", control.display()))?;
        let folder = Self { path: config.state_dir.clone().or_else(default_state_dir).map(|base| base.join(name)) };
        if current_user() == 0
            && let Err(error) = folder.give_away(Account::to_become(config)?)
        {
            warn!("`net64 deny` will not be able to save its bans: {error:#}");
        }
        Ok(folder)
    }

    /// Gives the folder to the account that the router is about to become. A router that stays root leaves the folder
    /// to the owner of the state folder, so that a service finds the bans which were made while root stood in for it.
    fn give_away(&self, account: Option<Account>) -> Result<()> {
        let owner = match (account, self.path()?.parent().map(fs::metadata)) {
            (Some(account), _) => account,
            (None, Some(Ok(base))) => Account { user: base.uid(), group: base.gid() },
            (None, _) => return Ok(()),
        };
        if owner.user == 0 {
            return Ok(());
        }
        let path = self.create()?;
        lchown(path, Some(owner.user), Some(owner.group))
            .with_context(|| format!("cannot give away {}", path.display()))
    }

    /// Returns whether the folder exists, and belongs to a user other than root.
    pub(crate) fn belongs_to_a_user(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.metadata().is_ok_and(|found| found.uid() != 0))
    }

    pub(super) fn path(&self) -> Result<&Path> {
        self.path.as_deref().context("the router's user has no home")
    }

    /// Returns the folder, if it exists. It is an error if another user could have put entries there.
    pub(super) fn existing(&self) -> Result<Option<&Path>> {
        let Some(path) = &self.path else { return Ok(None) };
        let found = match path.symlink_metadata() {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
            outcome => outcome.with_context(|| format!("cannot look for {}", path.display()))?,
        };
        let is_trusted = found.uid() == current_user() || !path.parent().is_some_and(is_open_to_all);
        ensure!(found.is_dir() && is_trusted, "{} is not a folder of the router's user", path.display());
        Ok(Some(path))
    }

    /// Returns the folder, after making it if it does not exist.
    pub(super) fn create(&self) -> Result<&Path> {
        if let Some(path) = self.existing()? {
            return Ok(path);
        }
        let path = self.path()?;
        make_durably(path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(path)
    }
}

/// Returns whether any user may make files in a folder, as in `/var/tmp`.
fn is_open_to_all(folder: &Path) -> bool {
    folder.metadata().is_ok_and(|found| found.mode() & 0o002 != 0)
}

/// Makes a private folder and its parents, and has their names on the disk.
fn make_durably(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    if let Some(base) = path.parent() {
        make_folder(base)?;
    }
    DirBuilder::new().mode(0o700).create(path)?;
    for parent in path.ancestors().skip(1).take(missing) {
        // A parent that may not be read cannot be synchronised, and is left to the kernel.
        if let Ok(parent) = File::open(parent) {
            parent.sync_all()?;
        }
    }
    Ok(())
}

/// Returns the state folder of a router that is not told of one.
pub fn default_state_dir() -> Option<PathBuf> {
    // systemd names each folder of `StateDirectory=` here.
    let first_in = |name| std::env::split_paths(&std::env::var_os(name)?).next().filter(|path| path.is_absolute());
    if let Some(folder) = first_in("STATE_DIRECTORY") {
        return Some(folder);
    }
    if current_user() == 0 {
        return Some(SYSTEM_FOLDER.into());
    }
    let in_home = || Some(std::env::home_dir().filter(|home| home.is_absolute())?.join(".local/state"));
    Some(first_in("XDG_STATE_HOME").or_else(in_home)?.join("net64"))
}

/// Spells a control path as one name, such as `run+net64+control`. Paths to the same socket give the same name.
fn name_for(control: &Path) -> io::Result<OsString> {
    let control = std::path::absolute(control)?;
    let folder = control.parent().unwrap_or(&control).canonicalize()?;
    let control = folder.join(control.file_name().unwrap_or_default());

    let mut name = Vec::new();
    for &byte in control.as_os_str().as_bytes().iter().skip(1) {
        match byte {
            b'/' => name.push(b'+'),
            b'+' | b'%' => name.extend(format!("%{byte:02X}").bytes()),
            _ => name.push(byte),
        }
    }
    Ok(OsString::from_vec(name))
}
