//! Calls that name a UDP address: sending first, and following a client that has moved.

use std::net::{IpAddr, SocketAddr};

use net64_abi::command::Command;
use net64_abi::packet::Ip;

use super::{Outbox, command};
use crate::sessions::Open;
use crate::{SendError, Session};

fn command_to(kind: u16, session: Session, peer: SocketAddr) -> Command {
    Command { peer_ip: Ip::from(peer.ip()).0, peer_port: peer.port(), ..command(kind, session) }
}

impl Outbox {
    /// Sends a datagram from this node's port to any address, such as a master server's, and opens an accepted session with it.
    ///
    /// [`Event::Connected`](crate::Event::Connected) then names the session, unless this node had it accepted already, and the
    /// replies follow. Or [`Event::Unreachable`](crate::Event::Unreachable) says why nothing was sent. This takes the kernel's
    /// path, so use [`send`](Self::send) once you have the session.
    ///
    /// No allowance applies, and no token is asked of it: never give it an address that a stranger has chosen.
    pub fn send_first(&mut self, peer: SocketAddr, payload: &[u8]) -> Result<(), SendError> {
        let ip = peer.ip().to_canonical();
        if peer.port() == 0 || ip.is_unspecified() || ip.is_multicast() || ip == IpAddr::from([255; 4]) {
            return Err(SendError::BadAddress);
        }
        self.check_attached()?;
        self.check_length(payload.len())?;
        // It must not overtake the close of an earlier session with that address.
        let closed = self.closed_lately.iter().find(|(closed, _)| *closed == SocketAddr::new(ip, peer.port()));
        let lane = closed.map_or(0, |&(_, lane)| lane);
        let barriers = self.rings.barrier(lane);
        self.command_unless_full(
            lane,
            Command { barriers, ..command_to(Command::SEND_FIRST, Session::from_bits(0), peer) },
            payload,
        )
    }

    /// Sends a datagram to the address of a session's last [`Event::NewAddress`](crate::Event::NewAddress), for the client to
    /// prove that it is there. The router drops what is past three times the bytes that came from there.
    pub fn challenge_address(&mut self, session: Session, peer: SocketAddr, payload: &[u8]) -> Result<(), SendError> {
        let open = self.look_up(session)?;
        self.check_length(payload.len())?;
        self.ask_unless_full(open, command_to(Command::CHALLENGE, session, peer), payload)
    }

    /// Makes the address of a session's last [`Event::NewAddress`](crate::Event::NewAddress) the one that its replies go to.
    ///
    /// Anybody who has seen the token can send it, so do this only for a packet that you have authenticated and that is no replay,
    /// or after a [challenge](Self::challenge_address). If the router cannot do it, the client's next packet asks again.
    pub fn confirm_address(&mut self, session: Session, peer: SocketAddr) -> Result<(), SendError> {
        let open = self.look_up(session)?;
        self.ask_unless_full(open, command_to(Command::CONFIRM, session, peer), &[])?;
        self.rings.attachment.sessions.set_peer(session.0, peer);
        Ok(())
    }

    fn ask_unless_full(&mut self, open: Open, command: Command, payload: &[u8]) -> Result<(), SendError> {
        if open.is_relayed() {
            self.request_unless_full(command, payload)
        } else {
            self.command_unless_full(open.lane(), command, payload)
        }
    }

    fn command_unless_full(&mut self, lane: usize, command: Command, payload: &[u8]) -> Result<(), SendError> {
        if self.rings.try_command(lane, command, &[payload, &[]]) { Ok(()) } else { Err(self.why_full()) }
    }
}
