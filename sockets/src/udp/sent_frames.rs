//! Reading back the frames that the kernel has made of datagrams that [asked for it](Datagram::wants_frame).
//!
//! The kernel puts a copy of a packet on its socket's error queue to say when it was sent. Only the copy matters here.
//!
//! [`Datagram::wants_frame`]: net64_abi::packet::Datagram::wants_frame

use net64_abi::memory::Memory;
use net64_abi::packet::{SENT_FRAME_BYTES, SentFrame};

use super::message::Messages;
use super::{BATCH, Socket};

/// Reads the error queues of any number of sockets.
pub struct SentFrames {
    messages: Messages<'static>,
    headers: Box<[[u8; SENT_FRAME_BYTES]; BATCH]>,
}

impl Default for SentFrames {
    fn default() -> Self {
        let mut messages = Messages::new();
        for _ in 0..BATCH {
            // Nothing goes to the frame memory, so all of each message is overflow.
            messages.push(Memory::from_words(&mut []));
        }
        Self { messages, headers: bytemuck::zeroed_box() }
    }
}

impl SentFrames {
    /// Makes one system call, and passes up to [`BATCH`] frames to `take`. Returns whether more may be waiting.
    pub fn read(&mut self, socket: &Socket, mut take: impl FnMut(&SentFrame<'_>)) -> bool {
        let count = self.messages.receive(socket, self.headers.as_flattened_mut(), libc::MSG_ERRQUEUE).unwrap_or(0);
        for (n, headers) in self.headers.iter().enumerate().take(count) {
            let received = self.messages.received(n);
            let len = self.messages.received_len(n).map_or(headers.len(), |len| len as usize);
            take(&SentFrame {
                start: &headers[..len],
                interface: received.interface,
                was_with_driver: received.was_with_driver,
            });
        }
        count == BATCH
    }
}
