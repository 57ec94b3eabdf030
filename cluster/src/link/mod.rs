//! One authenticated, encrypted QUIC connection for each pair of hosts.
//!
//! | module | job |
//! |---|---|
//! | [`connector`] | Calls the other hosts, answers their calls, and runs a task for each link |
//! | [`tls`] | Proves which host is at the other end |
//! | [`streams`] | Reads and writes a link's two QUIC streams |
//! | [`host_link`] | The gateway's handle on a link |
//! | [`frames`] | The format of what a link carries |
//! | [`order`] | Keeps each session's frames in order, though some go as datagrams and some on a stream |

mod connector;
mod frames;
mod host_link;
mod order;
mod streams;
mod tls;

use bytes::Bytes;
pub use connector::{bind, start};
pub use frames::{NodeFrame, PacketInfo, SendOptions, SessionFrame, ToHome, ToNode, decode};
pub use host_link::{HostLink, LinkStatus};
pub use tls::HostKey;

/// What the links' tasks tell the gateway.
pub enum LinkEvent {
    /// A link is ready. It replaces any earlier link to the same host.
    Up(Box<HostLink>),
    /// A frame has arrived, and is still encoded.
    Frame(LinkId, Channel, Bytes),
    /// A link has ended.
    Down(LinkId),
}

/// Tells a link from every other that this process has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    /// The number of the host at the other end.
    pub host: u16,
    /// The number of the call that made the link. Calls to and from all hosts are numbered from one, as they begin.
    pub call: u64,
}

/// The part of a link that a frame travels on.
#[derive(Clone, Copy, PartialEq)]
pub enum Channel {
    /// The stream of [`NodeFrame`]s.
    NodeStream,
    /// The stream of the [`SessionFrame`]s that must arrive, or that are too long for a datagram.
    SessionStream,
    /// QUIC datagrams, each with one [`SessionFrame`] that may be lost.
    Datagram,
}
