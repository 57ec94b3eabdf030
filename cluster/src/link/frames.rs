//! What a link carries.
//!
//! A *frame* is a header in the encoding of the `postcard` crate, followed by a payload. On a stream, each frame comes after its
//! length as a big-endian `u16`. A [`SessionFrame`] also comes after its [`Stamp`](super::order::Stamp). A node or a session is
//! written as the 64 bits of its address.
//!
//! The encoding numbers variants and fields by their position, so a new variant goes last. A host drops a frame that it
//! does not know. Any other change, or a variant that must not be dropped, needs a new [`Version`].

use std::net::{IpAddr, SocketAddr};

use bytes::{Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// No frame has this many bytes before its payload.
pub(super) const MAX_HEADER_BYTES: usize = 128;

/// Which frames a link may carry. Two hosts agree on the latest that both know, so a cluster can be upgraded one host
/// at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Version {
    One,
    /// Adds the variants that have a packet's [`PacketInfo`], or the [`SendOptions`] of a reply.
    Two,
}

/// A frame about one of the sending host's nodes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum NodeFrame {
    /// The node has attached, and the payload is its name. etcd lists nodes too, but this frame stays in order with the node's
    /// messages, and arrives while etcd is away.
    Joined { node: u64, port: u16 },
    /// The node has left.
    Left { node: u64 },
    /// The payload is a message from one node to another.
    Message { from: u64, to: u64 },
    /// The node `by` has read `count` more of the messages that the node `from` sent it.
    Read { by: u64, from: u64, count: u64 },
}

impl NodeFrame {
    /// Returns the node of the sending host that this frame speaks for.
    pub fn origin(&self) -> u64 {
        match *self {
            Self::Joined { node, .. } | Self::Left { node } => node,
            Self::Message { from, .. } => from,
            Self::Read { by, .. } => by,
        }
    }
}

/// A frame about relayed sessions. A session's *home* is the host that its client talks to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum SessionFrame {
    /// From the session's home to a node of the receiving host. `peer` is the client's address.
    ToNode { node: u64, session: u64, peer: SocketAddr, what: ToNode },
    /// From a node of the sending host to the session's home.
    ToHome { node: u64, session: u64, what: ToHome },
    /// The node has left, so its sessions must close. This comes after all that the node sent.
    Abandon { node: u64 },
}

/// An event for a node. Each variant stands for the kind of [`EventRecord`](net64_abi::record::EventRecord) that has its name, and
/// a reason is that record's `detail`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ToNode {
    Packet,
    Roamed,
    Offered { from: u64, offer: u64 },
    Fenced { to: u64 },
    HandedOff { to: u64 },
    Stayed { reason: u16 },
    Closed { reason: u16 },
    PacketWith(PacketInfo),
    RoamedWith(PacketInfo),
}

/// The address of its session's home to which a client's packet came, and the packet's TOS.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PacketInfo {
    pub local_ip: IpAddr,
    pub tos: u8,
}

/// A node's request: a reply to the client, or the kind of [`Command`](net64_abi::command::Command) that has the variant's name.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ToHome {
    Reply,
    Challenge(SocketAddr),
    Confirm(SocketAddr),
    Take { offer: u64 },
    Refuse { offer: u64 },
    Fence { to: u64 },
    Offer,
    Close,
    ReplyWith(SendOptions),
    ChallengeWith(SocketAddr, SendOptions),
}

/// What a node has chosen of a datagram's IP header.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SendOptions {
    pub tos: u8,
    pub dont_fragment: bool,
}

impl SessionFrame {
    /// Returns the session that this frame is about, or `None` if it may be about any.
    pub(super) fn session(&self) -> Option<u64> {
        match *self {
            Self::ToNode { session, .. } | Self::ToHome { session, .. } => Some(session),
            Self::Abandon { .. } => None,
        }
    }

    /// Returns this frame without what a link of this version cannot carry.
    pub(super) fn in_version(mut self, version: Version) -> Self {
        if version == Version::One {
            match &mut self {
                Self::ToNode { what, .. } => match *what {
                    ToNode::PacketWith(_) => *what = ToNode::Packet,
                    ToNode::RoamedWith(_) => *what = ToNode::Roamed,
                    _ => {}
                },
                Self::ToHome { what, .. } => match *what {
                    ToHome::ReplyWith(_) => *what = ToHome::Reply,
                    ToHome::ChallengeWith(peer, _) => *what = ToHome::Challenge(peer),
                    _ => {}
                },
                Self::Abandon { .. } => {}
            }
        }
        self
    }

    /// Whether this frame may be lost, as a UDP packet may.
    pub(super) fn is_unreliable(&self) -> bool {
        matches!(
            self.in_version(Version::One),
            Self::ToNode { what: ToNode::Packet | ToNode::Roamed, .. }
                | Self::ToHome { what: ToHome::Reply | ToHome::Challenge(_) | ToHome::Confirm(_), .. }
        )
    }
}

/// Appends a frame to `buffer`, and returns the frame's length.
pub(super) fn encode(header: &impl Serialize, payload: &[u8], buffer: &mut BytesMut) -> usize {
    let mut scratch = [0; MAX_HEADER_BYTES];
    let header = postcard::to_slice(header, &mut scratch).unwrap_or_default();
    buffer.extend_from_slice(header);
    buffer.extend_from_slice(payload);
    header.len() + payload.len()
}

/// Splits a frame into its header and its payload. Returns `None` for a header that this build does not know, as a newer host may send.
pub fn decode<T: DeserializeOwned>(frame: &Bytes) -> Option<(T, Bytes)> {
    let (header, payload) = postcard::take_from_bytes(frame).ok()?;
    Some((header, frame.slice_ref(payload)))
}

#[cfg(test)]
mod tests {
    use super::super::order::Stamper;
    use super::*;

    fn bytes(header: impl Serialize) -> Vec<u8> {
        let mut buffer = BytesMut::new();
        encode(&header, &[], &mut buffer);
        buffer.to_vec()
    }

    /// Hosts of two releases share a cluster while it is being upgraded.
    #[test]
    fn frames_have_the_bytes_of_version_1() {
        let peer = SocketAddr::from(([192, 0, 2, 1], 9));

        assert_eq!(bytes(NodeFrame::Joined { node: 7, port: 300 }), [0, 7, 0xac, 2]);
        assert_eq!(bytes(NodeFrame::Left { node: 7 }), [1, 7]);
        assert_eq!(bytes(NodeFrame::Message { from: 7, to: 8 }), [2, 7, 8]);
        assert_eq!(bytes(NodeFrame::Read { by: 7, from: 8, count: 9 }), [3, 7, 8, 9]);

        let packet = SessionFrame::ToNode { node: 7, session: 8, peer, what: ToNode::Packet };
        assert_eq!(bytes(packet), [0, 7, 8, 0, 192, 0, 2, 1, 9, 0]);
        assert_eq!(bytes(SessionFrame::ToHome { node: 7, session: 8, what: ToHome::Reply }), [1, 7, 8, 0]);
        assert_eq!(bytes(SessionFrame::Abandon { node: 7 }), [2, 7]);
        assert_eq!(bytes(Stamper::default().stamp_datagram(8)), [1, 0]);

        assert_eq!(bytes(ToNode::Roamed), [1]);
        assert_eq!(bytes(ToNode::Offered { from: 7, offer: 8 }), [2, 7, 8]);
        assert_eq!(bytes(ToNode::Fenced { to: 7 }), [3, 7]);
        assert_eq!(bytes(ToNode::HandedOff { to: 7 }), [4, 7]);
        assert_eq!(bytes(ToNode::Stayed { reason: 7 }), [5, 7]);
        assert_eq!(bytes(ToNode::Closed { reason: 7 }), [6, 7]);

        assert_eq!(bytes(ToHome::Challenge(peer)), [1, 0, 192, 0, 2, 1, 9]);
        assert_eq!(bytes(ToHome::Confirm(peer)), [2, 0, 192, 0, 2, 1, 9]);
        assert_eq!(bytes(ToHome::Take { offer: 7 }), [3, 7]);
        assert_eq!(bytes(ToHome::Refuse { offer: 7 }), [4, 7]);
        assert_eq!(bytes(ToHome::Fence { to: 7 }), [5, 7]);
        assert_eq!(bytes(ToHome::Offer), [6]);
        assert_eq!(bytes(ToHome::Close), [7]);
    }

    #[test]
    fn a_frame_of_version_2_has_these_bytes_and_those_of_its_plain_form_in_version_1() {
        let peer = SocketAddr::from(([192, 0, 2, 1], 9));
        let info = PacketInfo { local_ip: [192, 0, 2, 2].into(), tos: 0xb8 };
        let options = SendOptions { tos: 0xb8, dont_fragment: true };
        let to_node = |what| SessionFrame::ToNode { node: 7, session: 8, peer, what };
        let to_home = |what| SessionFrame::ToHome { node: 7, session: 8, what };

        for (frame, end, plain) in [
            (to_node(ToNode::PacketWith(info)), &[7, 0, 192, 0, 2, 2, 0xb8][..], to_node(ToNode::Packet)),
            (to_node(ToNode::RoamedWith(info)), &[8, 0, 192, 0, 2, 2, 0xb8], to_node(ToNode::Roamed)),
            (to_home(ToHome::ReplyWith(options)), &[8, 0xb8, 1], to_home(ToHome::Reply)),
            (
                to_home(ToHome::ChallengeWith(peer, options)),
                &[9, 0, 192, 0, 2, 1, 9, 0xb8, 1],
                to_home(ToHome::Challenge(peer)),
            ),
        ] {
            assert!(frame.is_unreliable());
            assert!(bytes(frame.in_version(Version::Two)).ends_with(end), "{end:?}");
            assert_eq!(bytes(frame.in_version(Version::One)), bytes(plain));
        }
    }
}
