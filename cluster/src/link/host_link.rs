//! The gateway's handle on a link.

use std::time::Instant;

use bytes::{Bytes, BytesMut};
use quinn::Connection;
use serde::{Deserialize, Serialize};

use super::frames::{self, MAX_HEADER_BYTES, NodeFrame, SessionFrame, Version};
use super::order::{Merger, Stamp, Stamper};
use super::streams::StreamWriter;
use super::{Channel, LinkId};

/// A packet that is too long for a datagram goes on the session stream, unless this many bytes are waiting there.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

/// Outgoing datagrams are cut from buffers of this size, so that few of them allocate.
const DATAGRAM_BUFFER_BYTES: usize = 1 << 16;

/// Sends frames to one host, and puts the session frames from that host in order. Dropping it closes the link.
pub struct HostLink {
    id: LinkId,
    connection: Connection,
    version: Version,
    up_since: Instant,
    node_stream: StreamWriter,
    session_stream: StreamWriter,
    datagram_buffer: BytesMut,
    stamper: Stamper,
    merger: Merger<(SessionFrame, Bytes)>,
}

/// What `net64-cluster status` shows of a link.
#[derive(Serialize, Deserialize)]
pub struct LinkStatus {
    pub up_seconds: u64,
    pub round_trip_us: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub packets_lost: u64,
}

impl HostLink {
    pub(super) fn new(
        id: LinkId,
        connection: Connection,
        version: Version,
        node_stream: StreamWriter,
        session_stream: StreamWriter,
    ) -> Self {
        Self {
            id,
            connection,
            version,
            up_since: Instant::now(),
            node_stream,
            session_stream,
            datagram_buffer: BytesMut::new(),
            stamper: Stamper::default(),
            merger: Merger::default(),
        }
    }

    pub fn id(&self) -> LinkId {
        self.id
    }

    /// Queues a frame on the node stream, until the next [`flush`](Self::flush).
    pub fn send_node_frame(&mut self, frame: &NodeFrame, payload: &[u8]) {
        self.node_stream.push(frame, payload);
    }

    /// Sends a frame as a datagram if it may be lost and fits one. Any other is queued until the next [`flush`](Self::flush).
    pub fn send_session_frame(&mut self, frame: &SessionFrame, payload: &[u8]) {
        let frame = &frame.in_version(self.version);
        if frame.is_unreliable() {
            if let Some(session) = frame.session()
                && self.fits_datagram(payload)
            {
                self.send_datagram(session, frame, payload);
                return;
            }
            if self.session_stream.backlog_bytes() >= MAX_BACKLOG_BYTES {
                return;
            }
        }

        let stamp = self.stamper.stamp_stream_frame(frame.session());
        self.session_stream.push(&(stamp, frame), payload);
    }

    fn fits_datagram(&self, payload: &[u8]) -> bool {
        self.connection.max_datagram_size().is_some_and(|limit| MAX_HEADER_BYTES + payload.len() <= limit)
    }

    fn send_datagram(&mut self, session: u64, frame: &SessionFrame, payload: &[u8]) {
        if self.datagram_buffer.capacity() < MAX_HEADER_BYTES + payload.len() {
            self.datagram_buffer.reserve(DATAGRAM_BUFFER_BYTES);
        }
        let stamp = self.stamper.stamp_datagram(session);
        frames::encode(&(stamp, frame), payload, &mut self.datagram_buffer);

        // On a congested link, quinn drops the oldest datagrams. If the connection has failed, the link's task reports that.
        _ = self.connection.send_datagram(self.datagram_buffer.split().freeze());
    }

    /// Passes the queued frames of both streams to the link's task.
    pub fn flush(&mut self) {
        self.session_stream.flush();
        self.node_stream.flush();
    }

    /// Takes in an encoded session frame. [`next_session_frame`](Self::next_session_frame) returns it when its turn comes.
    pub fn receive_session_frame(&mut self, channel: Channel, encoded: &Bytes, now: Instant) {
        let Some(((stamp, frame), payload)) = frames::decode::<(Stamp, SessionFrame)>(encoded) else { return };
        let session = frame.session();

        if channel == Channel::SessionStream {
            self.merger.push_stream_frame(stamp, session, (frame, payload), now);
        } else if let Some(session) = session {
            self.merger.push_datagram(stamp, session, (frame, payload));
        }
    }

    /// Returns the next session frame whose turn has come, with its payload.
    pub fn next_session_frame(&mut self, now: Instant) -> Option<(SessionFrame, Bytes)> {
        self.merger.pop(now)
    }

    /// Returns the time at which [`next_session_frame`](Self::next_session_frame) will have a frame even if nothing more arrives.
    pub fn deadline(&self) -> Option<Instant> {
        self.merger.deadline()
    }

    pub fn status(&self) -> LinkStatus {
        let stats = self.connection.stats();
        LinkStatus {
            up_seconds: self.up_since.elapsed().as_secs(),
            round_trip_us: stats.path.rtt.as_micros() as u64,
            bytes_sent: stats.udp_tx.bytes,
            bytes_received: stats.udp_rx.bytes,
            packets_lost: stats.path.lost_packets,
        }
    }
}

impl Drop for HostLink {
    fn drop(&mut self) {
        self.connection.close(0_u8.into(), b"it has given the link up");
    }
}
