//! Files that only the router's user can touch.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use crate::sys::current_user;

/// Makes a file in place of any that is there. The caller holds the control path's lock, so that was left by a router.
pub(super) fn create(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    let file = match options.open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(path).and_then(|()| options.open(path))
        }
        outcome => outcome,
    };
    file.with_context(|| format!("cannot make {}", path.display()))
}

/// Opens a file for reading, provided that it is a plain one which no other user can touch.
pub(super) fn open_own(path: &Path) -> Result<File> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
    let file = File::options().read(true).custom_flags(flags).open(path).with_context(|| path.display().to_string())?;

    let found = file.metadata()?;
    let is_own = found.is_file() && found.uid() == current_user() && found.mode() & 0o077 == 0;
    ensure!(is_own, "{} is not a file of this user's alone", path.display());
    Ok(file)
}
