//! Messages on the admin socket: lines of JSON, with descriptors beside them where a router takes over.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The longest message in either direction, which has room for the longest lists.
const MAX_LINE_BYTES: usize = 64 << 20;

/// How many descriptors go in one system call. The kernel passes at most 253.
const DESCRIPTORS_AT_ONCE: usize = 250;

/// How long a router waits for room for an answer. Only the longest lists do not fit the socket's buffer.
const ANSWER_SEND_TIMEOUT: Duration = Duration::from_secs(3);

/// What is sent in place of a message when a request was not carried out.
#[derive(Serialize, Deserialize)]
struct Refusal {
    error: String,
}

/// Either end of a connection to the admin socket.
pub(crate) struct Channel {
    socket: OwnedFd,
    /// What has been read and not yet returned.
    bytes: Vec<u8>,
    /// How many of `bytes` are known to have no line end.
    searched: usize,
    descriptors: VecDeque<OwnedFd>,
}

impl Channel {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self { socket, bytes: Vec::new(), searched: 0, descriptors: VecDeque::new() }
    }

    /// Sends a message and its descriptors, and waits up to `timeout` for room.
    pub(crate) fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
        timeout: Duration,
    ) -> Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');

        let deadline = Instant::now() + timeout;
        // Descriptors need a byte to travel with, and JSON may start with spaces.
        for descriptors in descriptors.chunks(DESCRIPTORS_AT_ONCE) {
            self.send_some(b" ", descriptors, deadline)?;
        }

        let mut sent = 0;
        while sent < line.len() {
            sent += self.send_some(&line[sent..], &[], deadline)?;
        }
        Ok(())
    }

    /// Sends the answer to a request, or a refusal. A caller that has gone needs neither, so errors are dropped.
    pub(crate) fn answer(&self, outcome: Result<impl Serialize>) {
        match outcome {
            Ok(document) => {
                _ = self.send(&document, &[], ANSWER_SEND_TIMEOUT);
            }
            Err(error) => self.refuse(&error),
        }
    }

    /// Tells the caller why its request was not carried out. One that has gone needs no reason, so errors are dropped.
    pub(crate) fn refuse(&self, reason: &anyhow::Error) {
        _ = self.send(&Refusal { error: format!("{reason:#}") }, &[], Duration::ZERO);
    }

    fn send_some(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>], deadline: Instant) -> Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_AT_ONCE))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ensure!(descriptors.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(descriptors)));
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        loop {
            match rustix::net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut ancillary, flags) {
                Err(Errno::AGAIN) => self.wait(PollFlags::OUT, deadline)?,
                outcome => return outcome.context("it hung up"),
            }
        }
    }

    /// Waits for the next message. A refusal is an error.
    pub(crate) fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<T> {
        let line = self.receive_line(timeout)?;
        if let Ok(Refusal { error }) = serde_json::from_slice(&line) {
            bail!(error);
        }
        serde_json::from_slice(&line).context("its answer makes no sense; is it another version?")
    }

    /// Waits for the next line.
    pub(crate) fn receive_line(&mut self, timeout: Duration) -> Result<Vec<u8>> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(line) = self.next_line()? {
                return Ok(line);
            }
            self.wait(PollFlags::IN, deadline)?;
        }
    }

    /// Returns the next line, if all of it has come. It never waits.
    pub(crate) fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            if let Some(end) = self.bytes[self.searched..].iter().position(|&byte| byte == b'\n') {
                let rest = self.bytes.split_off(std::mem::take(&mut self.searched) + end + 1);
                return Ok(Some(std::mem::replace(&mut self.bytes, rest)));
            }
            self.searched = self.bytes.len();
            ensure!(self.searched <= MAX_LINE_BYTES, "a message can have at most {MAX_LINE_BYTES} bytes");
            if !self.read_some()? {
                return Ok(None);
            }
        }
    }

    /// Reads bytes and descriptors from the socket, and returns whether there were any.
    fn read_some(&mut self) -> Result<bool> {
        let mut bytes = [0; 16 << 10];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_AT_ONCE))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = loop {
            match rustix::net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags) {
                Err(Errno::AGAIN) => return Ok(false),
                // A reset is reported once, ahead of anything that was sent before it.
                Err(Errno::CONNRESET) => {}
                outcome => break outcome?,
            }
        };
        ensure!(received.bytes > 0, "it hung up");
        ensure!(!received.flags.contains(ReturnFlags::CTRUNC), "cannot take its descriptors: raise `ulimit -n`");

        self.bytes.extend(&bytes[..received.bytes]);
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        Ok(true)
    }

    /// Takes the next of the descriptors that came with the messages so far.
    pub(crate) fn descriptor(&mut self) -> Result<OwnedFd> {
        self.descriptors.pop_front().context("it sent too few descriptors")
    }

    fn wait(&self, until: PollFlags, deadline: Instant) -> Result<()> {
        let left = deadline.saturating_duration_since(Instant::now()).try_into()?;
        let ready = rustix::event::poll(&mut [PollFd::new(&self.socket, until)], Some(&left));
        ensure!(ready != Ok(0), "it did not answer in time: it is stopped, or on its way out");
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
