//! The addresses that a connection uses, which decide when their sessions are accepted and closed.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Mutex, Weak};

use crate::lock;
use crate::senders::Tag;
use crate::socket::Socket;

/// How many addresses a connection keeps. A client may try a new path while it uses the old one, but without a limit it
/// could have any number of sessions accepted.
const MAX_PATHS: usize = 2;

/// The most handshake data that is sent to a session while it is pending. A client's first two datagrams, of 1,200 bytes
/// each, allow this much to be sent twice. A longer handshake could stall on the allowance before it completes.
const AFFORDABLE_BYTES: usize = 3000;

/// The client addresses of one connection. Dropping this closes the sessions of those that no other connection uses.
pub(crate) struct Paths {
    socket: Weak<Socket>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Where authentic packets have come from, latest first.
    addresses: VecDeque<SocketAddr>,
    /// One more than the highest number of a 1-RTT packet.
    next_number: u64,
    handshake_bytes: usize,
    is_established: bool,
}

impl Paths {
    pub(crate) fn new(socket: Weak<Socket>) -> Self {
        Self { socket, state: Mutex::default() }
    }

    pub(crate) fn wrote_handshake(&self, bytes: usize) {
        lock(&self.state).handshake_bytes += bytes;
    }

    pub(crate) fn completed_handshake(&self) {
        let mut state = lock(&self.state);
        state.is_established = true;
        if let Some(socket) = self.socket.upgrade()
            && let Some(&address) = state.addresses.front()
        {
            socket.accept(address);
        }
    }

    /// Records an authentic Handshake packet. quinn decrypts only those from the connection's first address.
    pub(crate) fn heard_handshake(&self, tag: &Tag) {
        let mut state = lock(&self.state);
        if !state.is_established
            && let Some(socket) = self.socket.upgrade()
            && let Some(sender) = state.follow(&socket, tag)
            && state.handshake_bytes > AFFORDABLE_BYTES
        {
            socket.accept(sender);
        }
    }

    /// Records an authentic 1-RTT packet. quinn has yet to check for a replay, so only a new highest number counts.
    pub(crate) fn heard_data(&self, tag: &Tag, number: u64) {
        let mut state = lock(&self.state);
        if number >= state.next_number {
            state.next_number = number.saturating_add(1);
            // A client can put any source address on its own packets, so this proves nothing of the address. It is done
            // for every packet, because the router may have closed the address's last session.
            if let Some(socket) = self.socket.upgrade()
                && let Some(sender) = state.follow(&socket, tag)
                && state.is_established
            {
                socket.admit(sender, &state.addresses);
            }
        }
    }
}

impl State {
    /// Makes the sender of the packet with this tag the connection's latest address, and returns it.
    fn follow(&mut self, socket: &Socket, tag: &Tag) -> Option<SocketAddr> {
        let sender = socket.sender_of(tag)?;
        match self.addresses.iter().position(|&address| address == sender) {
            Some(index) => self.addresses.swap(0, index),
            None => {
                socket.retain(sender);
                self.addresses.push_front(sender);
                if self.addresses.len() > MAX_PATHS
                    && let Some(oldest) = self.addresses.pop_back()
                {
                    socket.release(oldest);
                }
            }
        }
        Some(sender)
    }
}

impl Drop for Paths {
    fn drop(&mut self) {
        if let Some(socket) = self.socket.upgrade() {
            for &address in &lock(&self.state).addresses {
                socket.release(address);
            }
        }
    }
}
