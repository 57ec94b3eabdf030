//! A node's connection to a router process, and the link that rests on it.

#![allow(clippy::disallowed_types, reason = "no packet comes this way")]

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytemuck::bytes_of;
use net64_abi::address::Address;
use net64_abi::control::{
    Header, MAX_DESCRIPTORS, MAX_MESSAGE_BYTES, NODE_DESCRIPTORS, REVISION, Welcome, read_prefix,
};
use net64_abi::keys::{NOTICE_READ, OWNER};
use net64_abi::record::MessageHeader;
use net64_engine::{Bell, Ownership};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags};
use shm_ring::Segment;

use super::handshake::Relocate;
use super::{Call, Grant, Link};
use crate::attachment::split_front;
use crate::{Error, areas, clock};

/// A connection. It outlasts a router that is taken over.
pub(crate) struct Channel {
    socket: OwnedFd,
    relocate: Option<Relocate>,
    /// The messages for which the socket has had no room, oldest first.
    unsent: Mutex<VecDeque<Vec<u8>>>,
    /// The notices that have been read from the socket, and not yet taken.
    notices: Mutex<Vec<Ownership>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Channel {
    pub(super) fn new(socket: OwnedFd, relocate: Option<Relocate>) -> Arc<Self> {
        Arc::new(Self { socket, relocate, unsent: Mutex::default(), notices: Mutex::default() })
    }

    /// Sends a message, now or once there is room.
    pub(super) fn send(&self, kind: u16, body: &[u8]) {
        lock(&self.unsent).push_back([bytes_of(&Header::new(kind)), body].concat());
        self.send_unsent();
    }

    fn send_unsent(&self) {
        let mut unsent = lock(&self.unsent);
        // After any other failure the router has hung up, and the next receive tells why.
        while let Some(message) = unsent.front()
            && rustix::net::send(&self.socket, message, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) != Err(Errno::AGAIN)
        {
            unsent.pop_front();
        }
    }

    /// Returns the kind of the next message, if one has come. Fails if the router has hung up and none is left.
    fn peek(&self) -> Result<Option<u16>, Error> {
        let mut header = [0; size_of::<Header>()];
        loop {
            match rustix::net::recv(&self.socket, &mut header, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
                // A reset is reported once, ahead of any message that the router sent before it hung up.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(Error::system("hear from the router")(errno)),
                Ok((0, _)) => return Err(Error::RouterGone),
                Ok(_) => return Ok(Some(Header::split(&header).ok_or(Error::Protocol("message"))?.0.kind)),
            }
        }
    }

    /// Reads the message that has been [peeked](Self::peek) at. Returns its body and its descriptors.
    pub(super) fn read(&self) -> Result<(Vec<u8>, Vec<OwnedFd>), Error> {
        let mut message = [0; MAX_MESSAGE_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = loop {
            match rustix::net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut message)], &mut ancillary, flags) {
                Err(Errno::INTR | Errno::CONNRESET) => {}
                outcome => break outcome.map_err(Error::system("hear from the router"))?,
            }
        };
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Error::system("take the router's descriptors; raise `ulimit -n`")(Errno::MFILE));
        }

        let mut descriptors = Vec::new();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received.map(self.relocate.unwrap_or(std::convert::identity)));
            }
        }
        let (_, body) = Header::split(&message[..received.bytes]).ok_or(Error::Protocol("message"))?;
        Ok((body.to_vec(), descriptors))
    }

    /// Reads the notices that come first, and returns the kind of the message behind them. Fails for a refusal or a hang-up.
    pub(super) fn next_kind(&self) -> Result<Option<u16>, Error> {
        match self.read_notices()? {
            Some(Header::REFUSAL) => Err(refusal(&self.read()?.0)),
            kind => Ok(kind),
        }
    }

    fn read_notices(&self) -> Result<Option<u16>, Error> {
        self.send_unsent();
        loop {
            match self.peek()? {
                Some(OWNER) => {}
                kind => return Ok(kind),
            }
            let (body, _) = self.read()?;
            let (MessageHeader { node, number }, key) = split_front(&body).ok_or(Error::Protocol("notice"))?;
            let owner = (node != 0).then_some((Address::from_bits(node), number));
            lock(&self.notices).push(Ownership { key: String::from_utf8_lossy(key).into_owned(), owner });
            self.send(NOTICE_READ, &[]);
        }
    }

    /// Maps what a router has sent with its welcome.
    fn open(self: Arc<Self>, welcome: Welcome, mut descriptors: Vec<OwnedFd>) -> Result<Grant, Error> {
        if welcome.revision < REVISION {
            return Err(Error::RouterTooOld { router: welcome.revision, node: REVISION });
        }
        if welcome.lanes == 0 || descriptors.len() < NODE_DESCRIPTORS + 2 * welcome.lanes as usize {
            return Err(Error::Protocol("welcome"));
        }
        let doorbells = descriptors.split_off(NODE_DESCRIPTORS).into_iter().map(Bell::from_eventfd).collect();
        let [receive_file, send_file, segment_file, presence, node_bell]: [OwnedFd; NODE_DESCRIPTORS] =
            descriptors.try_into().map_err(|_| Error::Protocol("welcome"))?;

        let (receive_area, send_area) =
            areas::map(&receive_file, &send_file, &welcome).map_err(Error::system("map the router's frames"))?;
        let segment = Segment::from_fd(&segment_file).map_err(Error::ring)?;
        if self.relocate.is_some() {
            areas::keep_from_children(&receive_area, &segment).map_err(Error::system("map the router's frames"))?;
        }
        Ok(Grant {
            welcome,
            receive_area,
            send_area,
            segment,
            node_bell: Arc::new(Bell::from_eventfd(node_bell)),
            clock_shift: clock::shift_from(&welcome),
            link: Box::new(ProcessLink { doorbells, _presence: presence, channel: self }),
        })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Call for Channel {
    fn answer(self: Arc<Self>) -> Result<Option<Grant>, Error> {
        let Some(kind) = self.next_kind()? else { return Ok(None) };
        let (body, descriptors) = self.read()?;
        if kind != Header::WELCOME {
            return Ok(None);
        }
        self.open(read_prefix(&body).ok_or(Error::Protocol("welcome"))?, descriptors).map(Some)
    }

    fn wait(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        loop {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
            match rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&left)) {
                Err(Errno::INTR) => {}
                outcome => return outcome != Ok(0),
            }
        }
    }
}

struct ProcessLink {
    doorbells: Vec<Bell>,
    /// Holds the lock by which the next router can tell that this node is alive.
    _presence: OwnedFd,
    channel: Arc<Channel>,
}

impl Link for ProcessLink {
    fn ring(&self, ring: usize) {
        self.doorbells[ring].ring();
    }

    fn check(&self) -> Result<Option<Grant>, Error> {
        self.channel.clone().answer()
    }

    fn has_ended(&self) -> bool {
        matches!(self.channel.peek(), Err(_) | Ok(Some(Header::REFUSAL)))
    }

    fn request(&self, kind: u16, key: &str) {
        self.channel.send(kind, key.as_bytes());
    }

    fn take_notices(&self) -> Vec<Ownership> {
        // The next check meets any failure again.
        _ = self.channel.read_notices();
        std::mem::take(&mut lock(&self.channel.notices))
    }
}

fn refusal(reason: &[u8]) -> Error {
    Error::Refused(String::from_utf8_lossy(reason).into_owned())
}
