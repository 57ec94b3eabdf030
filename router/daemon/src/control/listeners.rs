//! The router's two Unix sockets, and who may use them.
//!
//! Nodes attach at the control path, which grants nothing else. Operators use the same path with `.admin` added. A lock
//! on a third file, with `.lock` added, marks the path as taken for as long as the router lives.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use net64_abi::control::DefaultPath;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::User;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::Config;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A socket's path has 107 bytes, and we add up to 7.
const LONGEST_PATH: usize = 100;

pub(crate) fn admin_path(control: &Path) -> PathBuf {
    control.with_added_extension("admin")
}

/// The user who ran `sudo` to start this process.
pub(crate) fn sudo_user() -> Option<u32> {
    std::env::var("SUDO_UID").ok()?.parse().ok()
}

pub(crate) struct Listeners {
    pub(super) nodes: Listener,
    pub(super) admin: Listener,
    /// Dropped last.
    _lock: Lock,
}

impl Listeners {
    pub(crate) fn open(config: &Config) -> Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let owner = sudo_user().filter(|_| user == 0).unwrap_or(user);
        let guests = config.allowed_users.iter().map(|name| user_id(name)).collect::<Result<Vec<_>>>()?;

        let default = DefaultPath(user);
        let path = config.control.clone().unwrap_or_else(|| default.to_string().into());
        let shown = path.display();
        ensure!(path.as_os_str().len() <= LONGEST_PATH, "the control path {shown} is over {LONGEST_PATH} bytes long");
        ensure!(!path.is_dir(), "the control path {shown} is a folder: name a socket in it, such as {shown}/control");
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let made_folder = make_folder(folder).with_context(|| format!("cannot make the folder of {shown}"))?;
        if config.control.is_none() && !default.trusts(folder.symlink_metadata()?.uid()) {
            bail!("{} belongs to another user: remove it, or set NET64_CONTROL to another path", folder.display());
        }

        let lock = Lock::take(&path, made_folder.then(|| folder.to_owned()))?;
        let admin = Listener::open(admin_path(&path), SocketType::STREAM, owner, &[])?;
        Ok(Self { nodes: Listener::open(path, SocketType::SEQPACKET, owner, &guests)?, admin, _lock: lock })
    }
}

fn user_id(name: &str) -> Result<u32> {
    let by_name = || User::from_name(name).ok().flatten().map(|user| user.uid.as_raw());
    name.parse().ok().or_else(by_name).ok_or_else(|| anyhow!("--allow-user names `{name}`, and there is no such user"))
}

/// Returns whether it had to be made. Others may enter it whatever the umask: the sockets guard themselves.
fn make_folder(folder: &Path) -> std::io::Result<bool> {
    if folder.is_dir() {
        return Ok(false);
    }
    folder.parent().filter(|parent| !parent.as_os_str().is_empty()).map(make_folder).transpose()?;
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    Ok(true)
}

struct Lock {
    path: PathBuf,
    /// The folder, if this router made it.
    folder: Option<PathBuf>,
    _file: File,
}

impl Lock {
    fn take(control: &Path, folder: Option<PathBuf>) -> Result<Self> {
        let path = control.with_added_extension("lock");
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(OFlags::NOFOLLOW.bits() as i32);
        loop {
            let file = options.open(&path).with_context(|| {
                format!("cannot write beside {}; set NET64_CONTROL to a path of your own", control.display())
            })?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => bail!(
                    "a router is already running at {}: stop it, or give this one another --control path",
                    control.display()
                ),
                Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
            }
            let locked = file.metadata()?;
            ensure!(locked.len() == 0, "{} is somebody's file, and in the way: move it", path.display());
            // A router on its way out may have removed the file between our opening and our locking it.
            if fs::metadata(&path).is_ok_and(|named| named.ino() == locked.ino()) {
                return Ok(Self { path, folder, _file: file });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
        _ = self.folder.as_ref().map(fs::remove_dir);
    }
}

pub(super) struct Listener {
    pub(super) path: PathBuf,
    socket: OwnedFd,
    users: Vec<u32>,
}

/// A connection that has been accepted.
pub(super) struct Caller {
    pub(super) socket: OwnedFd,
    /// Zero if the process is in a PID namespace that the router cannot see into.
    pub(super) pid: u32,
    pub(super) user: u32,
}

impl Listener {
    /// The socket appears at `path` only once it has its owner and mode, so a waiting node is never turned away.
    fn open(path: PathBuf, kind: SocketType, owner: u32, guests: &[u32]) -> Result<Self> {
        let unfinished = path.with_file_name(format!(".{}", path.file_name().unwrap_or_default().display()));
        for place in [&path, &unfinished] {
            // We hold the lock, so a socket there was left by a router that died.
            if place.symlink_metadata().is_ok_and(|found| !found.file_type().is_socket()) {
                bail!(
                    "{} is not a socket, and is in the way: move it, or give another --control path",
                    place.display()
                );
            }
        }
        _ = fs::remove_file(&unfinished);
        let listen = || -> std::io::Result<OwnedFd> {
            let socket = rustix::net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?;
            rustix::net::bind(&socket, &SocketAddrUnix::new(&unfinished)?)?;
            // A file has one owner, so guests need it open to all. `admits` then keeps the others out.
            fs::set_permissions(&unfinished, Permissions::from_mode(if guests.is_empty() { 0o600 } else { 0o666 }))?;
            std::os::unix::fs::lchown(&unfinished, Some(owner), None)?;
            rustix::net::listen(&socket, 1024)?;
            fs::rename(&unfinished, &path)?;
            Ok(socket)
        };
        let socket = listen()
            .inspect_err(|_| _ = fs::remove_file(&unfinished))
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        Ok(Self { path, socket, users: [&[0, owner], guests].concat() })
    }

    /// `None` if nobody is calling.
    pub(super) fn accept(&self) -> Result<Option<Caller>> {
        let socket = match rustix::net::accept_with(&self.socket, FLAGS) {
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Ok(None),
            outcome => outcome?,
        };
        let peer = getsockopt(&socket, PeerCredentials)?;
        Ok(Some(Caller { socket, pid: peer.pid() as u32, user: peer.uid() }))
    }

    pub(super) fn admits(&self, caller: &Caller) -> bool {
        self.users.contains(&caller.user)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
