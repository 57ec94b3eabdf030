//! Wrappers that watch the user's TLS, and change nothing in it.
//!
//! quinn tells of a handshake only through handles that keep the connection open, and of a migration not at all. Its
//! cryptography is pluggable, and sees both.

use std::any::Any;
use std::sync::{Arc, Weak};

use bytes::BytesMut;
use quinn_proto::crypto::{
    CryptoError, ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, ServerConfig, Session,
    UnsupportedVersion,
};
use quinn_proto::transport_parameters::TransportParameters;
use quinn_proto::{ConnectionId, Side, TransportError};

use crate::paths::Paths;
use crate::senders::LONG_HEADER;
use crate::socket::Socket;

/// The user's TLS config, whose sessions are watched.
pub(crate) struct Config {
    inner: Arc<dyn ServerConfig>,
    /// This is weak, so that a config that the user keeps does not keep the node attached.
    socket: Weak<Socket>,
}

impl Config {
    pub(crate) fn new(inner: Arc<dyn ServerConfig>, socket: Weak<Socket>) -> Self {
        Self { inner, socket }
    }
}

impl ServerConfig for Config {
    fn start_session(self: Arc<Self>, version: u32, params: &TransportParameters) -> Box<dyn Session> {
        let inner = self.inner.clone().start_session(version, params);
        Box::new(Watched { inner, paths: Arc::new(Paths::new(self.socket.clone())) })
    }

    fn initial_keys(&self, version: u32, dst_cid: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.inner.initial_keys(version, dst_cid)
    }

    fn retry_tag(&self, version: u32, orig_dst_cid: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.inner.retry_tag(version, orig_dst_cid, packet)
    }
}

/// A connection's TLS state, or one of its keys.
struct Watched<T: ?Sized> {
    inner: Box<T>,
    paths: Arc<Paths>,
}

impl Watched<dyn Session> {
    fn watch(&self, KeyPair { local, remote }: KeyPair<Box<dyn PacketKey>>) -> KeyPair<Box<dyn PacketKey>> {
        KeyPair { local, remote: Box::new(Watched { inner: remote, paths: self.paths.clone() }) }
    }
}

/// Initial and 0-RTT keys are not watched, because a client can use them without having heard the server.
impl Session for Watched<dyn Session> {
    fn read_handshake(&mut self, buf: &[u8]) -> Result<bool, TransportError> {
        let has_data = self.inner.read_handshake(buf)?;
        if !self.inner.is_handshaking() {
            self.paths.completed_handshake();
        }
        Ok(has_data)
    }

    fn write_handshake(&mut self, buf: &mut Vec<u8>) -> Option<Keys> {
        let before = buf.len();
        let keys = self.inner.write_handshake(buf);
        self.paths.wrote_handshake(buf.len().saturating_sub(before));
        keys.map(|Keys { header, packet }| Keys { header, packet: self.watch(packet) })
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        self.inner.next_1rtt_keys().map(|keys| self.watch(keys))
    }

    fn initial_keys(&self, dst_cid: &ConnectionId, side: Side) -> Keys {
        self.inner.initial_keys(dst_cid, side)
    }

    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        self.inner.handshake_data()
    }

    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        self.inner.peer_identity()
    }

    fn early_crypto(&self) -> Option<(Box<dyn HeaderKey>, Box<dyn PacketKey>)> {
        self.inner.early_crypto()
    }

    fn early_data_accepted(&self) -> Option<bool> {
        self.inner.early_data_accepted()
    }

    fn is_handshaking(&self) -> bool {
        self.inner.is_handshaking()
    }

    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        self.inner.transport_parameters()
    }

    fn is_valid_retry(&self, orig_dst_cid: &ConnectionId, header: &[u8], payload: &[u8]) -> bool {
        self.inner.is_valid_retry(orig_dst_cid, header, payload)
    }

    fn export_keying_material(
        &self,
        output: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportKeyingMaterialError> {
        self.inner.export_keying_material(output, label, context)
    }
}

impl PacketKey for Watched<dyn PacketKey> {
    fn decrypt(&self, number: u64, header: &[u8], payload: &mut BytesMut) -> Result<(), CryptoError> {
        let tag = payload.last_chunk().copied();
        self.inner.decrypt(number, header, payload)?;
        match (tag, header.first()) {
            (Some(tag), Some(first)) if first & LONG_HEADER != 0 => self.paths.heard_handshake(&tag),
            (Some(tag), _) => self.paths.heard_data(&tag, number),
            (None, _) => {}
        }
        Ok(())
    }

    fn encrypt(&self, number: u64, buf: &mut [u8], header_len: usize) {
        self.inner.encrypt(number, buf, header_len);
    }

    fn tag_len(&self) -> usize {
        self.inner.tag_len()
    }

    fn confidentiality_limit(&self) -> u64 {
        self.inner.confidentiality_limit()
    }

    fn integrity_limit(&self) -> u64 {
        self.inner.integrity_limit()
    }
}
