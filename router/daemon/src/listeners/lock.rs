//! The lock that marks a control path as taken for as long as its router lives. It is on that path with `.lock` added.

use std::fs::{self, File, TryLockError};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::OFlags;

use super::control_path::ControlPath;

pub(super) struct Lock {
    file: File,
    path: PathBuf,
    /// The folder to remove along with the file, if it is the router's own.
    folder: Option<PathBuf>,
    /// Whether the file is this router's to remove. During a takeover, two routers hold the lock.
    is_ours: bool,
}

impl Lock {
    /// Takes the lock, or returns `None` if another router has it.
    pub(super) fn take(control: &ControlPath) -> Result<Option<Self>> {
        let Some(file) = open_and_lock(control.path())? else { return Ok(None) };
        let mut lock = Self::shared(control, file);
        lock.set_ours(true);
        Ok(Some(lock))
    }

    /// Takes a share in the lock of a running router, given its descriptor.
    pub(super) fn shared(control: &ControlPath, file: File) -> Self {
        Self { file, path: lock_path(control.path()), folder: control.own_folder().map(Path::to_owned), is_ours: false }
    }

    /// Says whether dropping the lock removes its file.
    pub(super) fn set_ours(&mut self, is_ours: bool) {
        self.is_ours = is_ours;
    }
}

fn lock_path(control: &Path) -> PathBuf {
    control.with_added_extension("lock")
}

fn open_and_lock(control: &Path) -> Result<Option<File>> {
    let path = lock_path(control);
    let mut options = File::options();
    options.write(true).create(true).mode(0o600).custom_flags(OFlags::NOFOLLOW.bits() as i32);
    loop {
        let file = options.open(&path).with_context(|| {
            format!("cannot write beside {}; set NET64_CONTROL to a path of your own", control.display())
        })?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }

        let locked = file.metadata()?;
        ensure!(locked.len() == 0, "{} is somebody's file, and in the way: move it", path.display());
        // A router on its way out may have removed the file between our opening and our locking it.
        if fs::metadata(&path).is_ok_and(|named| named.ino() == locked.ino()) {
            return Ok(Some(file));
        }
    }
}

impl AsFd for Lock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if !self.is_ours {
            return;
        }
        _ = fs::remove_file(&self.path);
        if let Some(folder) = &self.folder {
            _ = fs::remove_dir(folder);
        }
    }
}
