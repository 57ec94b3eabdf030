//! What the server, the wire and a client saw, and the conditions that scenarios put on that.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

/// All that happened in one exchange.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seen {
    /// The datagrams that the server received.
    pub heard: Vec<Heard>,
    /// The frames that the server's host put on the link to the clients' host.
    pub frames: Vec<Frame>,
    /// The datagrams that the client received.
    pub replies: Vec<Reply>,
}

/// A datagram that the server received.
#[derive(Clone, Debug, PartialEq)]
pub struct Heard {
    pub peer: SocketAddr,
    /// The address to which the datagram was sent or, after a broadcast, the one from which to answer.
    pub local: SocketAddr,
    pub tos: u8,
    pub payload: Payload,
}

/// A datagram that a client received.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub source: SocketAddr,
    pub payload: Payload,
}

/// The headers of a frame that holds an IP packet, or a fragment of one.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub source_mac: Mac,
    pub destination_mac: Mac,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub contents: Contents,
    /// The length of the IP packet.
    pub len: usize,
    /// The TOS, or IPv6's traffic class.
    pub tos: u8,
    /// The TTL, or IPv6's hop limit.
    pub ttl: u8,
    pub dont_fragment: bool,
    pub has_flow_label: bool,
    /// IPv4's identification, or IPv6's flow label.
    pub id: Random<u32>,
}

/// What an IP packet holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contents {
    Udp { source_port: u16, destination_port: u16 },
    IcmpError { kind: u8, code: u8 },
    Fragment,
    Esp,
}

/// A value that the kernel picks afresh in each run, and that is therefore left out of comparisons.
#[derive(Clone, Copy)]
pub struct Random<T>(pub T);

impl<T> PartialEq for Random<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> fmt::Debug for Random<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(random)")
    }
}

/// A hardware address.
#[derive(Clone, Copy, PartialEq)]
pub struct Mac(pub [u8; 6]);

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// A datagram's bytes. `Debug` shows only the first few.
#[derive(Clone, PartialEq)]
pub struct Payload(pub Vec<u8>);

impl Payload {
    /// Makes a payload of `len` bytes, at least four, that starts with a number.
    pub fn numbered(number: u32, len: usize) -> Self {
        let mut bytes = net64_e2e::random_bytes(len);
        bytes[..4].copy_from_slice(&number.to_be_bytes());
        Self(bytes)
    }

    /// Returns the number that the payload starts with.
    pub fn number(&self) -> u32 {
        u32::from_be_bytes(*self.0.first_chunk().expect("the payload is too short to have a number"))
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from {}", self.0.len(), hex::encode(&self.0[..self.0.len().min(8)]))
    }
}

/// The server heard one datagram, and the client got it back once.
pub fn answered(seen: &Seen) -> bool {
    matches!((&seen.heard[..], &seen.replies[..]), ([heard], [reply]) if heard.payload == reply.payload)
}

/// The server heard one datagram, and nothing left its host.
pub fn unanswered(seen: &Seen) -> bool {
    seen.heard.len() == 1 && seen.frames.is_empty() && seen.replies.is_empty()
}

/// The server heard nothing, and the client got nothing.
pub fn unheard(seen: &Seen) -> bool {
    seen.heard.is_empty() && seen.replies.is_empty()
}

/// The client was answered, in frames that all meet a condition.
pub fn answered_with(holds: impl Fn(&Frame) -> bool) -> impl Fn(&Seen) -> bool {
    move |seen| answered(seen) && !seen.frames.is_empty() && seen.frames.iter().all(&holds)
}

/// The answer left in one frame, for this hardware address.
pub fn sent_to(next_hop: [u8; 6]) -> impl Fn(&Seen) -> bool {
    move |seen| matches!(&seen.frames[..], [frame] if frame.destination_mac.0 == next_hop)
}
