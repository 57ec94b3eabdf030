//! What the entries of inboxes and outboxes point at.

use bytemuck::{Pod, Zeroable};

/// An event for a node. The payload, if any, follows it directly.
///
/// The router writes it over the packet's headers, which it has finished with, so that the node finds the record and
/// the start of the payload in one cache line. It is not aligned.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct EventRecord {
    /// The session's [address](crate::address::Address).
    pub session: u64,
    /// When the router took the packet in, or made the notice: nanoseconds on its `CLOCK_MONOTONIC`.
    pub arrived: u64,
    /// The client's IP address, IPv4-mapped if it is IPv4.
    pub peer_ip: [u8; 16],
    /// The client's port.
    pub peer_port: u16,
    /// The length of the payload.
    pub len: u16,
    /// What happened: one of the constants of this type. A node skips kinds that it does not know.
    pub kind: u16,
    /// The reason, for a kind that has one. For other kinds, [`EventRecord::HELD`], [`EventRecord::WAS_PENDING`],
    /// [`EventRecord::WRAPPED`] or zero.
    pub detail: u16,
}

impl EventRecord {
    /// A datagram of a session that the node knows.
    pub const PACKET: u16 = 1;
    /// A new session and its first datagram.
    pub const OPENED: u16 = 2;
    /// The last event of a session. Its index is not used again until the node has released this record.
    pub const CLOSED: u16 = 3;
    /// An accepted session of a node that has left is now this node's. There is no payload.
    pub const INHERITED: u16 = 4;
    /// The node has sent first, and this is the session, which is accepted. There is no payload.
    pub const CONNECTED: u16 = 5;
    /// The node could not send first to this peer. There is a reason, and neither session nor payload.
    pub const UNREACHABLE: u16 = 6;
    /// A datagram with a session's token, from another address than the session's.
    pub const ROAMED: u16 = 7;
    /// Another node's message. The payload starts with a [`MessageHeader`] that has the sender and the message's number,
    /// which is zero for an unreliable message. There is no session.
    pub const MESSAGE: u16 = 8;
    /// The router now holds the session's packets, and waits for its state. The payload is a [`MessageHeader`] that
    /// names the taker.
    pub const FENCED: u16 = 9;
    /// Another node offers a session. The payload is a [`MessageHeader`] that has the giver and the offer's number, and
    /// then the session's state. The node may send to the session from now on.
    pub const OFFERED: u16 = 10;
    /// A hand-off has succeeded. The payload is a [`MessageHeader`] that names the taker.
    pub const HANDED_OFF: u16 = 11;
    /// A hand-off has failed. The payload is a [`MessageHeader`] that names the taker. There is a reason, and the packets
    /// that were held follow.
    pub const STAYED: u16 = 12;
    /// A part of a large packet, which is lent in several frames because its node has no large buffer left. The parts
    /// follow each other on one lane. Their payloads, joined, are the packet's [`PacketInfo`], its record and its payload.
    pub const PART: u16 = 32;

    /// The detail of a [part](EventRecord::PART) that is its packet's last.
    pub const LAST_PART: u16 = 1;

    /// A packet's detail: it has waited for a hand-off, and so is never stale.
    pub const HELD: u16 = 1;

    /// The detail of [`EventRecord::CONNECTED`]: the session was open already, and pending.
    pub const WAS_PENDING: u16 = 1;

    /// The detail of [`EventRecord::OPENED`]: the datagram returned a [cookie](crate::cookie), and is not for the node.
    pub const BY_COOKIE: u16 = 2;
    /// A message's detail: it holds a notice of the [gateway](crate::gateway).
    pub const WRAPPED: u16 = 1;

    /// Why a session closed: the client fell silent.
    pub const IDLE: u16 = 1;
    /// Why a session closed: the node did not accept it in time.
    pub const NOT_ACCEPTED: u16 = 2;
    /// Why a session closed: it was offered to the node, and has been taken back.
    pub const RECALLED: u16 = 3;
    /// Why a session closed: an operator closed it.
    pub const KICKED: u16 = 4;
    /// Why a relayed session closed: its own host has lost it.
    pub const HOST_LOST: u16 = 5;
    /// Why a session closed: it was not established, and a new one needed its room.
    pub const EVICTED: u16 = 6;

    /// Why a peer is unreachable: no served address has a route to it.
    pub const NO_ROUTE: u16 = 1;
    /// Why a peer is unreachable: it has a session with another node of the pool.
    pub const TAKEN: u16 = 2;
    /// Why a peer is unreachable: there is no room for another session.
    pub const NO_ROOM: u16 = 3;

    /// Why a session stayed: the taker refused it.
    pub const REFUSED: u16 = 1;
    /// Why a session stayed: the taker has left.
    pub const TARGET_LEFT: u16 = 2;
    /// Why a session stayed: one of the two nodes took too long.
    pub const TIMED_OUT: u16 = 3;
    /// Why a session stayed: another router is taking over.
    pub const INTERRUPTED: u16 = 4;
    /// In place of a reason why a session stayed: it has closed. The record is sent so that every hand-off ends with one.
    pub const GONE: u16 = 5;
}

/// What a socket would say of a packet beside its sender. It lies directly before the record of each
/// [`PACKET`](EventRecord::PACKET), [`OPENED`](EventRecord::OPENED) and [`ROAMED`](EventRecord::ROAMED), and is not
/// aligned. It is apart from the record so that a node which never asks for it never loads its cache line.
///
/// Every other record that tells a node its client's address has one too, for the scope: `CLOSED`, `INHERITED`,
/// `CONNECTED`, `UNREACHABLE` and `OFFERED`. So has an [unreliable message](crate::command::Command::UNRELIABLE_MESSAGE),
/// which may hold a packet from another host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PacketInfo {
    /// The address of ours that the client used, IPv4-mapped if it is IPv4. For a packet that was sent to a group, it is
    /// the address that replies come from, or unspecified if the kernel will choose one.
    pub local_ip: [u8; 16],
    /// The index of the interface on which a link-local IPv6 client lives, or zero.
    pub scope: u32,
    /// The packet's TOS or traffic class: its DSCP in the upper six bits, and its ECN in the lower two.
    pub tos: u8,
    /// Reserved, and zero.
    pub unused: u8,
    /// The port of ours that the client used.
    pub local_port: u16,
}

/// The start of the payload of an event that concerns another node. It is not aligned.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MessageHeader {
    /// The other node's [address](crate::address::Address).
    pub node: u64,
    /// The number of the message or of the offer.
    pub number: u64,
}

/// A request from a node, aligned to 8 bytes.
///
/// It names its payload and need not lie next to it. It may lie in the payload's headroom, because the router reads it
/// before writing any header. Each [`SendRecord::SEND`] needs a headroom of its own until it is completed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SendRecord {
    /// The session's [address](crate::address::Address).
    pub session: u64,
    /// The offset of the payload in the node's send area.
    pub payload: u32,
    /// The length of the payload.
    pub len: u16,
    /// What is asked: one of the constants of this type, and for a send also the [bits](IpOptions::to_bits) of its
    /// [`IpOptions`].
    pub kind: u16,
}

impl SendRecord {
    /// Send the payload to the session's client.
    pub const SEND: u16 = 1;
    /// Accept the session. There is no payload.
    pub const ACCEPT: u16 = 2;
    /// Close the session. There is no payload.
    pub const CLOSE: u16 = 3;
    /// Send the payload to the session's client. What a pending session's allowance does not cover is charged to the
    /// port's budget.
    pub const VOUCH: u16 = 4;
    /// Send the session's client a payload that other records name too. That payload needs no headroom.
    pub const SHARE: u16 = 5;
    /// Do nothing. The router counts a barrier once all the records before it have gone, so that a
    /// [command](crate::command) can wait for those.
    pub const BARRIER: u16 = 6;
    /// Accept the session, without vouching for its client. There is no payload.
    pub const ADMIT: u16 = 7;

    /// What is asked, without the options: one of the constants of this type.
    #[inline(always)]
    pub const fn request(&self) -> u16 {
        self.kind & !IpOptions::BITS
    }

    /// How the payload is to be sent.
    #[inline(always)]
    pub const fn options(&self) -> IpOptions {
        IpOptions::from_bits(self.kind)
    }
}

/// What a node can choose of a datagram's IP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpOptions {
    /// The TOS or traffic class: the DSCP in the upper six bits, and the ECN in the lower two.
    pub tos: u8,
    /// Whether a datagram that is too long for its path is dropped, where it would otherwise be sent in fragments.
    pub dont_fragment: bool,
}

impl IpOptions {
    const DONT_FRAGMENT: u16 = 1 << 7;
    const BITS: u16 = 0xff00 | Self::DONT_FRAGMENT;

    /// The options as they lie in [`SendRecord::kind`] and in [`Command::options`](crate::command::Command::options):
    /// the TOS in the upper byte, and `dont_fragment` in the bit below. The default is zero.
    #[inline(always)]
    pub const fn to_bits(self) -> u16 {
        (self.tos as u16) << 8 | if self.dont_fragment { Self::DONT_FRAGMENT } else { 0 }
    }

    /// The options in these bits. Other bits are ignored.
    #[inline(always)]
    pub const fn from_bits(bits: u16) -> Self {
        Self { tos: (bits >> 8) as u8, dont_fragment: bits & Self::DONT_FRAGMENT != 0 }
    }
}

const _: () = assert!(size_of::<EventRecord>() == 40 && size_of::<SendRecord>() == 16 && size_of::<PacketInfo>() == 24);
