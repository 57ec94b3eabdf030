//! Opening a link's QUIC streams, and writing and reading the frames on them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail};
use bytes::{Buf, Bytes, BytesMut};
use quinn::{Connection, RecvStream, SendStream};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::frames;

/// Each frame on a stream comes after its length, which takes this many bytes.
const LENGTH_BYTES: usize = size_of::<u16>();

/// The streams of a connection that both hosts have accepted. Each stream goes one way.
pub(super) struct Streams {
    pub(super) node_out: SendStream,
    pub(super) session_out: SendStream,
    pub(super) node_in: StreamReader,
    pub(super) session_in: StreamReader,
}

impl Streams {
    /// Opens this host's two streams, and waits for the other host's. The node stream comes first.
    ///
    /// A TLS client finishes its handshake before the server has checked the client's key. So each host writes one byte to each
    /// stream, and counts as accepted only when it has read the other's.
    pub(super) async fn open(connection: &Connection) -> Result<Self> {
        let mut node_out = connection.open_uni().await?;
        let mut session_out = connection.open_uni().await?;
        // Players' packets wait for session frames, so those go before the nodes' messages.
        session_out.set_priority(1)?;
        node_out.write_u8(0).await?;
        session_out.write_u8(0).await?;

        let mut node_in = connection.accept_uni().await?;
        let mut session_in = connection.accept_uni().await?;
        node_in.read_u8().await?;
        session_in.read_u8().await?;

        Ok(Self {
            node_out,
            session_out,
            node_in: StreamReader::new(node_in),
            session_in: StreamReader::new(session_in),
        })
    }
}

/// Queues frames for an outgoing stream, and never waits. The nodes' windows bound how much can be queued.
pub(super) struct StreamWriter {
    unflushed: BytesMut,
    flushed: mpsc::UnboundedSender<Bytes>,
    /// How many bytes have been flushed that the stream has not yet taken.
    unwritten_bytes: Arc<AtomicUsize>,
}

impl StreamWriter {
    /// Returns a writer, and the future that writes what it flushes to `stream`. That future ends only with an error.
    pub(super) fn new(mut stream: SendStream) -> (Self, impl Future<Output = Result<()>>) {
        let (flushed, mut chunks) = mpsc::unbounded_channel();
        let unwritten_bytes = Arc::new(AtomicUsize::new(0));
        let writer = Self { unflushed: BytesMut::new(), flushed, unwritten_bytes: unwritten_bytes.clone() };

        let write_all = async move {
            while let Some(chunk) = chunks.recv().await {
                let len = chunk.len();
                stream.write_chunk(chunk).await?;
                unwritten_bytes.fetch_sub(len, Ordering::Relaxed);
            }
            bail!("this host has closed it")
        };
        (writer, write_all)
    }

    pub(super) fn push(&mut self, header: &impl Serialize, payload: &[u8]) {
        let start = self.unflushed.len();
        self.unflushed.extend_from_slice(&[0; LENGTH_BYTES]);

        let len = frames::encode(header, payload, &mut self.unflushed) as u16;
        self.unflushed[start..start + LENGTH_BYTES].copy_from_slice(&len.to_be_bytes());
    }

    /// Returns how many bytes have been pushed that the stream has not yet taken.
    pub(super) fn backlog_bytes(&self) -> usize {
        self.unflushed.len() + self.unwritten_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn flush(&mut self) {
        if !self.unflushed.is_empty() {
            self.unwritten_bytes.fetch_add(self.unflushed.len(), Ordering::Relaxed);
            // This fails only if the link's task has ended, and that task reports the link as down.
            _ = self.flushed.send(self.unflushed.split().freeze());
        }
    }
}

/// Cuts an incoming stream into frames.
pub(super) struct StreamReader {
    stream: RecvStream,
    buffer: BytesMut,
}

impl StreamReader {
    fn new(stream: RecvStream) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    /// Waits for the next frame, and returns it still encoded.
    pub(super) async fn next_frame(&mut self) -> Result<Bytes> {
        loop {
            if let Some(frame) = self.take_whole_frame() {
                return Ok(frame);
            }
            let chunk = self.stream.read_chunk(usize::MAX, true).await?.context("it has ended a stream")?;
            self.buffer.extend_from_slice(&chunk.bytes);
        }
    }

    fn take_whole_frame(&mut self) -> Option<Bytes> {
        let len = usize::from(u16::from_be_bytes(*self.buffer.first_chunk()?));
        if self.buffer.len() < LENGTH_BYTES + len {
            return None;
        }
        self.buffer.advance(LENGTH_BYTES);
        Some(self.buffer.split_to(len).freeze())
    }
}
