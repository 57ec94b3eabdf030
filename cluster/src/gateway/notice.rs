//! Writing what a node reads as an event.

use std::net::SocketAddr;

use bytemuck::Zeroable;
use net64_abi::packet::Ip;
use net64_abi::record::{EventRecord, MessageHeader};
use net64_node::{NodeId, Session};

/// All but the payload.
#[derive(Clone, Copy)]
pub(super) struct Notice {
    pub(super) record: EventRecord,
    note: Option<MessageHeader>,
}

impl Notice {
    pub(super) fn new(kind: u16, detail: u16) -> Self {
        Self { record: EventRecord { kind, detail, ..Zeroable::zeroed() }, note: None }
    }

    pub(super) fn about(kind: u16, node: NodeId, number: u64) -> Self {
        Self { note: Some(MessageHeader { node: node.to_bits(), number }), ..Self::new(kind, 0) }
    }

    pub(super) fn of(self, session: Session, peer: SocketAddr) -> Self {
        let (session, peer_ip, peer_port) = (session.to_bits(), Ip::from(peer.ip()).0, peer.port());
        Self { record: EventRecord { session, peer_ip, peer_port, ..self.record }, ..self }
    }

    /// Gives `send` the bytes that come before a payload of this length.
    pub(super) fn with_front<T>(&self, len: usize, arrived: u64, send: impl FnOnce(&[u8]) -> T) -> T {
        const RECORD: usize = size_of::<EventRecord>();
        let (mut front, note) =
            ([0; RECORD + size_of::<MessageHeader>()], bytemuck::cast_slice::<_, u8>(self.note.as_slice()));
        front[..RECORD].copy_from_slice(bytemuck::bytes_of(&EventRecord {
            len: (note.len() + len) as u16,
            arrived,
            ..self.record
        }));
        front[RECORD..][..note.len()].copy_from_slice(note);
        send(&front[..RECORD + note.len()])
    }
}
