//! Writing a *notice*: a message from the gateway that a node reads as if it were an event from the router.

use std::net::SocketAddr;

use bytemuck::{Zeroable, bytes_of};
use net64_abi::packet::Ip;
use net64_abi::record::{EventRecord, MessageHeader};
use net64_node::gateway::Gateway as Router;
use net64_node::{NodeId, SendError, Session};

use crate::link::PacketInfo;

const RECORD_BYTES: usize = size_of::<EventRecord>();
const MAX_PREFIX_BYTES: usize = RECORD_BYTES + size_of::<MessageHeader>();

/// A notice without its payload.
#[derive(Clone, Copy)]
pub(super) struct Notice {
    record: EventRecord,
    header: Option<MessageHeader>,
}

impl Notice {
    pub(super) fn new(kind: u16, detail: u16) -> Self {
        Self { record: EventRecord { kind, detail, ..Zeroable::zeroed() }, header: None }
    }

    /// Returns a notice of a kind whose payload starts with a [`MessageHeader`]. The kind says what `number` means.
    pub(super) fn about_node(kind: u16, node: NodeId, number: u64) -> Self {
        Self { header: Some(MessageHeader { node: node.to_bits(), number }), ..Self::new(kind, 0) }
    }

    /// Sets the session that the notice is about, and the address of that session's client.
    pub(super) fn with_session(mut self, session: Session, peer: SocketAddr) -> Self {
        self.record.session = session.to_bits();
        self.record.peer_ip = Ip::from(peer.ip()).0;
        self.with_port(peer.port())
    }

    pub(super) fn with_port(mut self, port: u16) -> Self {
        self.record.peer_port = port;
        self
    }

    pub(super) fn kind(&self) -> u16 {
        self.record.kind
    }

    /// Sends the notice as a message, which counts against the gateway's window at that node.
    pub(super) fn send(&self, router: &mut Router, to: NodeId, payload: &[u8]) -> Result<(), SendError> {
        let mut buffer = [0; MAX_PREFIX_BYTES];
        let prefix = self.write_prefix(&mut buffer, payload.len(), router.clock());
        router.send_notice(to, [prefix, payload])
    }

    /// Sends the notice of a packet, as an unreliable message. `arrived` is when the packet reached this host, on the
    /// router's clock.
    pub(super) fn send_packet(
        &self,
        router: &mut Router,
        to: NodeId,
        info: PacketInfo,
        payload: &[u8],
        arrived: u64,
    ) -> Result<(), SendError> {
        let mut buffer = [0; MAX_PREFIX_BYTES];
        let prefix = self.write_prefix(&mut buffer, payload.len(), arrived);
        router.send_packet(to, info.local_ip, info.tos, [prefix, payload])
    }

    /// Writes the bytes that come before the payload, and returns them.
    fn write_prefix<'a>(&self, buffer: &'a mut [u8; MAX_PREFIX_BYTES], payload_len: usize, arrived: u64) -> &'a [u8] {
        let header = match &self.header {
            Some(header) => bytes_of(header),
            None => &[],
        };
        let record = EventRecord { len: (header.len() + payload_len) as u16, arrived, ..self.record };

        let prefix = &mut buffer[..RECORD_BYTES + header.len()];
        prefix[..RECORD_BYTES].copy_from_slice(bytes_of(&record));
        prefix[RECORD_BYTES..].copy_from_slice(header);
        prefix
    }
}
