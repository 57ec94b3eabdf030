//! The part of the frame memory that the kernel is shown for one socket.

use net64_abi::packet::{FRAME_BYTES, Span};

/// The length of a sending socket's TX ring and completion ring.
pub const RING_ENTRIES: u32 = 4096;

/// The length of those rings in a socket that only receives, which the kernel wants all the same.
const UNUSED_RING_ENTRIES: u32 = 64;

/// The kernel's record of a chunk, and the pointer to it in a free list.
const KERNEL_BYTES_PER_CHUNK: u64 = 136;

/// The kernel's pointer to a page of 4 KiB, its entry in a page table, and its address for DMA.
const KERNEL_BYTES_PER_PAGE: u64 = 24;

/// The frames that one socket may receive into and send from.
///
/// The kernel keeps a record of each chunk for each socket, so every socket registers only what it needs. To the kernel,
/// [`frames`](Self::frames) start at zero, and the part for sending follows them.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// The frames to receive into, which are whole pages of the receive area.
    pub frames: Span,
    /// The distance between those frames. The kernel may write anywhere in that many bytes.
    pub chunk_bytes: u32,
    /// How many of those frames the kernel is kept supplied with.
    pub fill_frames: u32,
    /// The page of the receive area from which on, up to the end of the last send area, frames may be sent.
    pub sends_from: Option<u32>,
}

impl Window {
    /// The window of a socket that sends from anywhere, and receives nothing.
    pub const ONLY_SENDING: Self =
        Self { frames: Span { offset: 0, len: 0 }, chunk_bytes: FRAME_BYTES, fill_frames: 1, sends_from: Some(0) };

    /// Returns how many bytes the kernel pins, if the whole frame memory has `memory_bytes`.
    pub fn locked_bytes(&self, memory_bytes: u32) -> u32 {
        self.frames.len + self.sends_from.map_or(0, |start| memory_bytes - start)
    }

    /// Returns about how much memory the kernel takes for the socket, besides the frames. No cgroup is charged for most of it.
    pub fn kernel_bytes(&self, memory_bytes: u32) -> u64 {
        let locked = u64::from(self.locked_bytes(memory_bytes));
        let records = locked / u64::from(self.chunk_bytes) * KERNEL_BYTES_PER_CHUNK;
        // An entry of the fill or the completion ring has 8 bytes, and one of the others 16. The kernel copies the TX ring.
        let rings = u64::from(self.receive_entries()) * (8 + 16) + u64::from(self.send_entries()) * (8 + 16 + 16);
        records + locked / 4096 * KERNEL_BYTES_PER_PAGE + rings
    }

    /// The length of the fill ring and of the RX ring.
    pub(super) fn receive_entries(&self) -> u32 {
        self.fill_frames.next_power_of_two()
    }

    /// The length of the TX ring and of the completion ring.
    pub(super) fn send_entries(&self) -> u32 {
        if self.sends_from.is_some() { RING_ENTRIES } else { UNUSED_RING_ENTRIES }
    }

    /// What to add to the offset of a frame that is sent, modulo 2^32, to get its address in the kernel.
    pub(super) fn send_shift(&self) -> u32 {
        self.frames.len.wrapping_sub(self.sends_from.unwrap_or(0))
    }
}
