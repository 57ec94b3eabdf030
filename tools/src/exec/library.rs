//! The preload library's file.
//!
//! The dynamic linker needs a path that stays valid for all that the program starts, whichever descriptors or user it has by
//! then. So the library is written to a folder that only this user can write and that anybody can read.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;
use tempfile::NamedTempFile;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// All that glibc may put for `${PLATFORM}` in a path, on this architecture.
const PLATFORMS: &[&str] =
    if cfg!(target_arch = "x86_64") { &["x86_64", "haswell", "xeon_phi"] } else { &[std::env::consts::ARCH] };

/// Writes the library unless it is there already, and returns a path by which only glibc finds it. A program that is linked
/// with musl would die of loading it, and skips a path that it cannot find.
pub(super) fn install() -> Result<PathBuf> {
    let temporary = std::env::var_os("TMPDIR").map(PathBuf::from);
    let cache = std::env::home_dir().map(|home| home.join(".cache"));
    let mut failures = Vec::new();
    for parent in [temporary, Some("/var/tmp".into()), Some("/tmp".into()), cache].into_iter().flatten() {
        match install_under(&parent) {
            Ok(path) => return Ok(path),
            Err(error) => failures.push(format!("{}: {error}", parent.display())),
        }
    }
    bail!("no folder can hold the preload library, so set TMPDIR to one that can ({})", failures.join("; "))
}

fn install_under(parent: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = std::path::absolute(parent)?.join(format!("net64-preload-{user}"));
    ensure!(!folder.as_os_str().as_bytes().iter().any(|byte| b": $".contains(byte)), "LD_PRELOAD cannot name it");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let metadata = folder.symlink_metadata()?;
    ensure!(metadata.is_dir() && metadata.uid() == user && metadata.mode() & 0o022 == 0, "others could write there");
    // Root's programs often become another user.
    let is_open = |above: &Path| above.metadata().is_ok_and(|metadata| metadata.mode() & 0o001 != 0);
    ensure!(user != 0 || folder.ancestors().skip(1).all(is_open), "other users could not reach it");
    ensure!(!rustix::fs::statvfs(&folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted with noexec");

    // Each build has a name of its own, so an upgrade changes nothing for the servers that are running.
    let mut hasher = DefaultHasher::new();
    hasher.write(LIBRARY);
    let path_for = |platform: &str| folder.join(format!("libnet64-preload-{:016x}{platform}.so", hasher.finish()));
    let path = path_for("");
    if !fs::read(&path).is_ok_and(|bytes| bytes == LIBRARY) {
        let mut file = NamedTempFile::new_in(&folder)?;
        file.write_all(LIBRARY)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        file.persist(&path)?;
    }
    for platform in PLATFORMS {
        match std::os::unix::fs::symlink(&path, path_for(platform)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
    }
    Ok(if cfg!(target_env = "gnu") { path_for("${PLATFORM}") } else { path })
}
