//! The SDK's messages, through the shipped router.
//!
//! That is three processes for two cores. The router shares the harness's, so the harness yields whenever it finds nothing.

use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use net64_node::{Event, Inbox, Node, NodeId, Outbox};
use net64_testbed::{Process, free_udp_port};
use tempfile::TempDir;

use super::channel::{Channel, End, PEER_TIMEOUT};
use super::payload::{self, Payload};

/// The names of the two nodes, by the direction in which each sends.
const NAMES: [&str; 2] = ["harness", "partner"];

/// A channel whose ends are two nodes of one router.
pub struct Messages<const WORDS: usize> {
    inbox: Inbox,
    out: Outbox,
    end: End,
    other: Option<NodeId>,
    outgoing: MaybeUninit<Payload<WORDS>>,
    /// A message is not aligned, so it is copied here to be checked as the others' are.
    incoming: Payload<WORDS>,
    /// The numbers of the last batch that have yet to be returned, latest first.
    received: Vec<u32>,
    /// Only the harness's end owns the router.
    _router: Option<Router>,
}

/// A running router, and the folder of its control socket.
struct Router {
    _process: Process,
    _folder: TempDir,
}

impl<const WORDS: usize> Messages<WORDS> {
    fn new(control: &Path, end: End, router: Option<Router>) -> Result<Self> {
        let node = Node::builder().control(control).name(NAMES[end.outgoing()]);
        let (inbox, out) = node.timeout(PEER_TIMEOUT).attach()?;
        Ok(Self {
            inbox,
            out,
            end,
            other: None,
            outgoing: MaybeUninit::uninit(),
            incoming: [0; WORDS],
            received: Vec::new(),
            _router: router,
        })
    }
}

impl<const WORDS: usize> Channel for Messages<WORDS> {
    /// The descriptor is a pipe that holds the router's path.
    fn create() -> Result<(Self, OwnedFd)> {
        let folder = TempDir::with_prefix("net64-bench-")?;
        let control = folder.path().join("control");
        let net64 = std::env::var_os("NET64_BIN").context("set NET64_BIN, or use `cargo xtask bench`")?;
        let mut command = Command::new(net64);
        command.args(["router", "--backend=socket", "--wait=sleep", "--max-nodes=2"]);
        command.arg("--port").arg(free_udp_port().to_string());
        command.arg("--control").arg(&control);
        let process = Process::spawn(command)?;
        process.wait_for_output("serving")?;
        let router = Router { _process: process, _folder: folder };

        let (reader, mut writer) = io::pipe()?;
        writer.write_all(control.as_os_str().as_encoded_bytes())?;
        Ok((Self::new(&control, End::Harness, Some(router))?, reader.into()))
    }

    fn join(fd: OwnedFd) -> Result<Self> {
        Self::new(io::read_to_string(File::from(fd))?.as_ref(), End::Partner, None)
    }

    fn send(&mut self, number: u32) -> Result<()> {
        self.send_many(number, 1)
    }

    fn send_many(&mut self, number: u32, count: usize) -> Result<()> {
        if self.other.is_none() {
            self.other = self.out.find(NAMES[self.end.incoming()]);
        }
        let other = self.other.context("the other node is not there")?;
        for _ in 0..count {
            self.out.send_message(other, cast_slice(payload::write(&mut self.outgoing, number)))?;
        }
        self.out.flush();
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<u32>> {
        if self.received.is_empty() {
            for event in &self.inbox.try_recv()? {
                if let Event::Message { payload, .. } = event {
                    cast_slice_mut(&mut self.incoming).copy_from_slice(payload);
                    self.received.push(payload::read(&self.incoming)?);
                }
            }
            self.received.reverse();
        }
        if self.received.is_empty() && matches!(self.end, End::Harness) {
            std::thread::yield_now();
        }
        Ok(self.received.pop())
    }
}
