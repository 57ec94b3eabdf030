//! Finding a router's admin socket, and connecting to it.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use net64_abi::control::DefaultPath;

use super::channel::Channel;
use crate::sys::{current_user, sudo_user};

/// How long a client waits for an answer. The router may still be allocating its frames or waiting for a link.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// Returns the path of the admin socket that goes with a control path.
pub(crate) fn admin_path(control: &Path) -> PathBuf {
    control.with_added_extension("admin")
}

/// Connects to the router at `control`, or else to the one that a node would find. Also returns its control path.
pub(crate) fn connect(control: Option<&Path>) -> Result<(PathBuf, Channel)> {
    let candidates = match control {
        Some(path) => vec![Candidate { path: path.to_owned(), is_trusted: true }],
        None => DefaultPath::candidates(current_user(), sudo_user()).map(Candidate::at_default).collect(),
    };

    for Candidate { path, .. } in candidates.iter().filter(|candidate| candidate.is_trusted) {
        match UnixStream::connect(admin_path(path)) {
            Ok(stream) => return Ok((path.clone(), Channel::new(stream.into()))),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("the router at {} is closed to this user: use sudo, or `--allow-admin`", path.display())
            }
            Err(error) => bail!("cannot connect to the router at {}: {error}", path.display()),
        }
    }

    let searched: Vec<_> = candidates.iter().map(|candidate| candidate.path.display().to_string()).collect();
    let searched = searched.join(" or ");
    bail!("no router answers at {searched}: start one with `net64 router`, or set NET64_CONTROL to its path")
}

/// A control path at which a router may be.
struct Candidate {
    path: PathBuf,
    /// False for a default path whose folder is missing, or belongs to the wrong user.
    is_trusted: bool,
}

impl Candidate {
    fn at_default(default: DefaultPath) -> Self {
        let path = PathBuf::from(default.to_string());
        let folder = path.parent().and_then(|folder| folder.symlink_metadata().ok());
        Self { is_trusted: folder.is_some_and(|folder| default.trusts(folder.uid())), path }
    }
}
