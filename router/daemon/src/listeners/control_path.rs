//! The control path, and the folder that it is in.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use net64_abi::control::DefaultPath;

use crate::config::Config;
use crate::privileges::Account;
use crate::sys::{current_user, make_folder, parent_of};

/// The longest control path. A socket's path has 107 bytes, and the router adds up to 7.
const MAX_PATH_BYTES: usize = 100;

/// A control path that has been checked, and whose folder exists.
#[derive(Clone)]
pub(crate) struct ControlPath {
    path: PathBuf,
    /// Whether the folder is the router's to give away and to remove: it made the folder, or it is the default one.
    owns_folder: bool,
}

impl ControlPath {
    /// Checks the path of `--control`, or else the user's default one, and makes its folder.
    pub(crate) fn prepare(config: &Config) -> Result<Self> {
        let default = DefaultPath(current_user());
        let is_default = config.control.is_none();
        let path = config.control.clone().unwrap_or_else(|| default.to_string().into());

        let shown = path.display();
        ensure!(
            path.as_os_str().len() <= MAX_PATH_BYTES,
            "the control path {shown} is over {MAX_PATH_BYTES} bytes long"
        );
        ensure!(!path.is_dir(), "the control path {shown} is a folder: name a socket in it, such as {shown}/control");

        let folder = parent_of(&path).unwrap_or(Path::new("."));
        let made_folder = make_folder(folder).with_context(|| format!("cannot make the folder of {shown}"))?;
        if is_default && !default.trusts(folder.symlink_metadata()?.uid()) {
            bail!("{} belongs to another user: remove it, or set NET64_CONTROL to another path", folder.display());
        }
        Ok(Self { path, owns_folder: made_folder || is_default })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn folder(&self) -> &Path {
        parent_of(&self.path).unwrap_or(Path::new("."))
    }

    /// Returns the folder, if it is the router's own.
    pub(super) fn own_folder(&self) -> Option<&Path> {
        self.owns_folder.then(|| self.folder())
    }

    /// Gives the folder, if it is the router's own, to the account that the router is about to become.
    pub(super) fn give_folder_to(&self, account: Account) {
        if let Some(folder) = self.own_folder() {
            // If this is refused, so is the change of user, with a better message.
            _ = std::os::unix::fs::lchown(folder, Some(account.user), Some(account.group));
        }
    }
}
