//! What `net64 status` asks for, and how.
//!
//! A client connects to the admin socket and sends one line that names its request. The router answers with one JSON
//! document and hangs up.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use net64_abi::control::DefaultPath;
use serde::{Deserialize, Serialize};

use crate::control::{admin_path, sudo_user};

pub(crate) const REQUEST: &str = "status\n";

/// Long enough for a router that is still allocating its frames or waiting for a link.
const PATIENCE: Duration = Duration::from_secs(15);

/// A snapshot of a router. The manual describes each field.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Status {
    pub pid: u32,
    pub backend: Backend,
    pub backend_reason: String,
    pub iface: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<String>,
    pub loops: u32,
    pub tx_threads: bool,
    pub max_nodes: u16,
    pub nodes: Vec<Node>,
    pub nodes_leaving: usize,
    pub sessions: Sessions,
    pub packets: Packets,
    pub queues: Vec<Queue>,
    pub frame_bytes: u32,
    pub frames: Frames,
    pub drops: BTreeMap<String, u64>,
}

/// How packets get in and out, in the order in which `auto` tries them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// AF_XDP, with the NIC reading and writing the frames.
    XdpZerocopy,
    /// AF_XDP, with the driver running the program and the kernel copying.
    XdpCopy,
    /// AF_XDP, with the network stack running the program and copying.
    XdpGeneric,
    /// Kernel sockets, with multishot receives and batched sends.
    IoUring,
    /// `recvmmsg` and `sendmmsg`.
    Socket,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// An attached node.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Node {
    pub address: String,
    pub name: String,
    pub pid: u32,
    pub port: u16,
    pub pool: bool,
    pub sessions: u32,
    pub frames_held: u32,
    pub packets_received: u64,
}

/// Open sessions.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Sessions {
    pub accepted: u32,
    pub pending: u32,
}

/// Packets since the router started.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Packets {
    pub received: u64,
    pub sent: u64,
    pub received_by: ByWay,
    pub sent_by: ByWay,
    pub forwarded: u64,
    pub partial_checksums: u64,
}

/// Packets by the way that they took.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ByWay {
    pub xdp: u64,
    pub socket: u64,
}

/// A receive queue of the NIC.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Queue {
    pub queue: u32,
    pub received: u64,
}

/// Who has the frames and large buffers of the receive area. The last three add up to the first.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Frames {
    pub total: u32,
    pub free: u32,
    pub with_kernel: u32,
    pub with_nodes: u32,
}

/// The answer to a request that was not carried out.
#[derive(Serialize, Deserialize)]
pub(crate) struct Refusal {
    pub(crate) error: String,
}

impl Status {
    /// Asks the router at `control`, or else the one that a node would find.
    pub fn fetch(control: Option<&Path>) -> Result<Self> {
        let (path, mut stream) = connect(control)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        // If the router has hung up, its answer says why.
        _ = stream.write_all(REQUEST.as_bytes());
        let mut answer = Vec::new();
        let read = stream.read_to_end(&mut answer);
        if let Ok(Refusal { error }) = serde_json::from_slice(&answer) {
            bail!("the router at {} refused: {error}", path.display());
        }
        if read.is_err() || answer.is_empty() {
            bail!("the router at {} did not answer: it is stopped, or on its way out", path.display());
        }
        serde_json::from_slice(&answer).context("cannot read the router's answer; is it another version?")
    }
}

fn connect(control: Option<&Path>) -> Result<(PathBuf, UnixStream)> {
    let places: Vec<(PathBuf, _)> = match control {
        Some(path) => vec![(path.to_owned(), None)],
        None => DefaultPath::candidates(rustix::process::geteuid().as_raw(), sudo_user())
            .map(|default| (default.to_string().into(), Some(default)))
            .collect(),
    };
    for (path, default) in &places {
        let folder = path.parent().and_then(|folder| folder.symlink_metadata().ok());
        if default.is_some_and(|default| !folder.is_some_and(|folder| default.trusts(folder.uid()))) {
            continue;
        }
        match UnixStream::connect(admin_path(path)) {
            Ok(stream) => return Ok((path.clone(), stream)),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("the router at {} answers only root and the user who started it: use sudo", path.display())
            }
            Err(error) => bail!("cannot connect to the router at {}: {error}", path.display()),
        }
    }
    let searched = places.iter().map(|(path, _)| path.display().to_string()).collect::<Vec<_>>().join(" or ");
    Err(anyhow!("no router answers at {searched}: start one with `net64 router`, or set NET64_CONTROL to its path"))
}
