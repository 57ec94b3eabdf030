//! A socket that the program has connected.
//!
//! The kernel prefers a connected socket to the router's, so its flow would never be steered. While that flow is busy, the
//! library therefore *parks* the kernel socket: it connects it to its own address. At all other times the socket is as the
//! program made it, and so gets ICMP errors.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::canonical;
use crate::ffi::sys;

/// How many datagrams make a flow busy, if no review finds it silent in between.
const BUSY_DATAGRAMS: u32 = 16;

pub(crate) struct Connection {
    /// The two ends, as the kernel gives them.
    local: SocketAddr,
    peer: SocketAddr,
    is_parked: bool,
    datagrams: u32,
    was_heard: bool,
}

impl Connection {
    /// Returns `None` if the socket is not connected.
    pub(crate) fn of(fd: RawFd) -> Option<Self> {
        let peer = rustix::net::getpeername(sys::borrow(fd)).ok()??.try_into().ok()?;
        let local = rustix::net::getsockname(sys::borrow(fd)).ok()?.try_into().ok()?;
        Some(Self { local, peer, is_parked: false, datagrams: 0, was_heard: false })
    }

    pub(crate) fn local(&self) -> SocketAddr {
        canonical(self.local)
    }

    pub(crate) fn peer(&self) -> SocketAddr {
        canonical(self.peer)
    }

    pub(crate) fn is_parked(&self) -> bool {
        self.is_parked
    }

    /// Returns the peer, as the kernel gave it, if the kernel socket must be told of it with each send.
    pub(crate) fn peer_if_parked(&self) -> Option<SocketAddr> {
        self.is_parked.then_some(self.peer)
    }

    /// Notes a datagram from the peer, and returns whether the socket should be parked now.
    pub(crate) fn note_datagram(&mut self) -> bool {
        self.was_heard = true;
        self.datagrams = self.datagrams.saturating_add(1);
        !self.is_parked && self.datagrams >= BUSY_DATAGRAMS
    }

    pub(crate) fn park(&mut self, fd: RawFd) {
        self.is_parked = rustix::net::connect(sys::borrow(fd), &self.local).is_ok();
        self.datagrams = 0;
    }

    /// Connects the kernel socket to the peer again.
    pub(crate) fn unpark(&mut self, fd: RawFd) {
        self.datagrams = 0;
        if std::mem::take(&mut self.is_parked) {
            _ = rustix::net::connect(sys::borrow(fd), &self.peer);
        }
    }

    /// Unparks the socket if the peer has been silent since the last review.
    pub(crate) fn review(&mut self, fd: RawFd) {
        if !std::mem::take(&mut self.was_heard) {
            self.unpark(fd);
        }
    }
}
