//! The queues of the devices that XDP serves, and how many frames each gets.

use net64_abi::packet::{FRAME_BYTES, NIC_CHUNK_BYTES, Span};
use net64_engine::{Layout, QueueFrames};
use net64_userspace::ethtool;
use net64_userspace::interface::Interface;
use net64_userspace::xdp::Window;

/// All queues together hold this many packets, within the two limits below. The more queues share the traffic, the less
/// each must hold while its loop is held up.
const ALL_FILL_FRAMES: u32 = 65_536;
/// The fewest packets that a queue holds: four times what a kernel socket does.
const MIN_FILL_FRAMES: u32 = 1024;
const MAX_FILL_FRAMES: u32 = 4096;

/// How many frames a queue has beyond those that its NIC's own ring takes.
const OVER_NIC_RING: u32 = 512;

/// All queues together can have this many of their frames with nodes, within the two limits below. Further packets are copied.
const ALL_SPARE_FRAMES: u32 = 8192;
const MIN_SPARE_FRAMES: u32 = 512;
const MAX_SPARE_FRAMES: u32 = 4352;

/// Banks are a multiple of this many frames, which makes them whole pages.
const BANK_STEP: u32 = 32;

/// The queues of the devices that carry an interface's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    /// How many devices there are.
    pub wires: u32,
    /// The most receive queues that one of them has.
    pub receiving: u32,
    /// The fewest send queues that one of them has.
    pub sending: u32,
    /// If any is hardware, the length of the longest receive ring, or zero if no driver says.
    pub nic_ring: Option<u32>,
}

/// Where one queue's socket belongs.
#[derive(Clone, Copy)]
pub(crate) struct QueuePlace {
    /// The number of the queue's device.
    pub(crate) wire: u8,
    /// The queue's number among those of all wires.
    pub(crate) number: u32,
    /// The loop that reads the queue. A port's sockets divide their packets in the same way.
    pub(crate) loop_index: u8,
    /// Which of that loop's banks of frames the queue has.
    pub(crate) bank: u32,
}

impl Queues {
    /// Describes one software device with so many queues each way.
    pub const fn of_count(queues: u32) -> Self {
        Self { wires: 1, receiving: queues, sending: queues, nic_ring: None }
    }

    /// Asks the drivers. With no device yet, it expects a NIC with one queue.
    pub fn of<'a>(devices: impl IntoIterator<Item = &'a Interface>) -> Self {
        let of_one = |device: &Interface| {
            let channels = device.channels();
            let nic_ring = device.kind.is_none().then(|| ethtool::rx_ring_entries(&device.name).unwrap_or(0));
            Self { wires: 1, receiving: channels.rx_queues(), sending: channels.tx_queues(), nic_ring }
        };
        devices.into_iter().map(of_one).reduce(Self::with).unwrap_or(Self { nic_ring: Some(0), ..Self::of_count(1) })
    }

    /// Describes these devices and some others together.
    #[must_use]
    pub fn with(self, others: Self) -> Self {
        Self {
            wires: self.wires + others.wires,
            receiving: self.receiving.max(others.receiving),
            sending: self.sending.min(others.sending),
            nic_ring: self.nic_ring.max(others.nic_ring),
        }
    }

    pub(crate) fn count(self) -> u32 {
        self.wires * self.receiving
    }

    /// How many banks each of so many loops needs.
    pub(crate) fn banks(self, loops: u32) -> u32 {
        self.wires * self.receiving.div_ceil(loops.max(1))
    }

    /// The frames that so many loops need.
    pub(super) fn frames(self, loops: u32) -> QueueFrames {
        let spare = (ALL_SPARE_FRAMES / self.count()).clamp(MIN_SPARE_FRAMES, MAX_SPARE_FRAMES);
        QueueFrames {
            per_loop: self.banks(loops).saturating_mul((self.fill_frames() + spare).next_multiple_of(BANK_STEP)),
            chunk_bytes: if self.nic_ring.is_some() { NIC_CHUNK_BYTES } else { FRAME_BYTES },
        }
    }

    /// How many frames each queue should have with the kernel.
    fn fill_frames(self) -> u32 {
        let by_count = (ALL_FILL_FRAMES / self.count()).clamp(MIN_FILL_FRAMES, MAX_FILL_FRAMES);
        by_count.max(self.nic_ring.unwrap_or(0).saturating_add(OVER_NIC_RING).min(1 << 16))
    }

    pub(crate) fn place(self, layout: &Layout, wire: u8, queue: u32) -> QueuePlace {
        QueuePlace {
            wire,
            number: u32::from(wire) * self.receiving + queue,
            loop_index: (queue % layout.loops) as u8,
            bank: u32::from(wire) * self.receiving.div_ceil(layout.loops) + queue / layout.loops,
        }
    }

    /// Returns the frames that the socket of a queue is shown. Each loop sends on its first queue of each wire.
    ///
    /// The layout may have been made for fewer queues than there are now, and then each gets fewer frames.
    pub(crate) fn window(self, layout: &Layout, wire: u8, queue: u32) -> Window {
        let QueuePlace { loop_index, bank, .. } = self.place(layout, wire, queue);
        let len = layout.bank_bytes(self.banks(layout.loops));
        let chunk_bytes = layout.queue_frames.chunk_bytes;
        let frames = len / chunk_bytes;
        Window {
            frames: Span { offset: layout.queue_area(loop_index).offset + bank * len, len },
            chunk_bytes,
            fill_frames: self.fill_frames().min(frames - (frames / 3).min(MIN_SPARE_FRAMES)),
            // The kernel takes frames for a queue that cannot send, and sends none.
            sends_from: (queue < layout.loops.min(self.sending)).then(|| layout.copy_frames(loop_index)),
        }
    }

    /// Returns the window of every queue.
    pub(super) fn windows(self, layout: &Layout) -> impl Iterator<Item = Window> {
        (0..self.wires as u8)
            .flat_map(move |wire| (0..self.receiving).map(move |queue| self.window(layout, wire, queue)))
    }
}
