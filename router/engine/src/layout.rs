//! How many frames there are, and where.
//!
//! ```text
//! | receive area                                                  | send area of node 0    | of node 1 | ...
//! | queue frames | frames of loop 0 | .. | large buffers | copies | frames | large buffers |
//! ```
//!
//! Each loop has enough frames for every node to hold its whole quota. The NIC's queues have [frames of their
//! own](QueueFrames) besides. Stalled nodes therefore cannot starve the NIC, or each other.

use net64_abi::address::Address;
use net64_abi::control::MAX_LANES;
use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES, SOCKET_PACKETS, Span};

/// A node's place among the router's `max_nodes`, which decides its send area.
pub type NodeSlot = u16;

/// The most nodes that a router can be sized for.
pub const MAX_NODES: u16 = 256;

/// This many session indices are always free, even with the table full. An index is thus used at most once in this
/// many openings, and an address comes round again only after 2^40: 30 hours at ten million new sessions a second.
pub(crate) const SPARE_INDICES: u32 = 1024;
const MAX_CLOSING_INDICES: u32 = 16_384;

/// The large buffers that a node may hold, and that it has for sending.
const NODE_LARGE_BUFFERS: u32 = 32;

/// The frames that a loop may have out with other loops.
pub(crate) const FORWARDED_FRAMES: u32 = 1024;
/// The large buffers that a loop may have out with other loops. A NIC spreads fragments without regard to their ports, so
/// a whole burst of large datagrams may be forwarded. A kernel socket holds fewer than this.
pub(crate) const FORWARDED_LARGE_BUFFERS: u32 = 104;

/// The frames that a loop has in hand: a batch being read from sockets, or from a queue that was just refilled.
const WORKING_FRAMES: u32 = 512;
const WORKING_LARGE_BUFFERS: u32 = 64;

/// The frames in which one TX worker copies the payloads of isolated nodes, and those with several destinations.
pub(crate) const COPY_FRAMES: u32 = 1024;

/// Areas are whole pages for any page size up to this.
const AREA_ALIGN: u64 = 64 << 10;

/// What the operator and the host decide.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// How many nodes can be attached at once.
    pub max_nodes: u16,
    /// How many packets a node may leave unread, or `None` for a share that suits `max_nodes`.
    pub node_frames: Option<u32>,
    /// How many sessions there can be.
    pub max_sessions: u32,
    /// How many receive loops there are.
    pub loops: u32,
    /// The most frames that io_uring holds for any one loop.
    pub kernel_frames: u32,
}

/// The frames that are set apart for AF_XDP to receive into. Each queue has a *bank* of them.
///
/// The kernel keeps a record for each frame that a queue could be given. If all queues shared all frames, that would take
/// memory by the square of their number.
#[derive(Clone, Copy, Debug)]
pub struct QueueFrames {
    /// How many each loop has, for all of its queues together.
    pub per_loop: u32,
    /// The distance from one to the next.
    pub chunk_bytes: u32,
}

/// Why a router cannot have these [`Sizes`].
#[derive(Debug, thiserror::Error)]
pub enum LayoutError {
    /// One setting is out of range.
    #[error("{setting} is {value}, and must be from {min} to {max}")]
    #[allow(missing_docs)]
    Range { setting: &'static str, value: u32, min: u32, max: u32 },
    /// The areas would not fit the 32 bits of a descriptor.
    #[error(
        "the frame areas would take {0} MiB, and must stay under 4096: lower --max-nodes, --node-frames or --loops"
    )]
    TooLarge(u64),
}

/// All sizes that follow from [`Sizes`].
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// How many nodes can be attached at once.
    pub max_nodes: u16,
    /// How many receive loops there are.
    pub loops: u32,
    /// The size of the receive area.
    pub receive_bytes: u32,
    /// The size of each send area.
    pub send_bytes: u32,
    /// The frames of the NIC's queues.
    pub queue_frames: QueueFrames,
    /// How many sessions there can be.
    pub max_sessions: u32,
    /// The packets that a node may hold from one loop.
    pub(crate) lane_packets: u32,
    /// How many of a node's `lane_packets` are open to sessions that are not established, while its players have room.
    pub(crate) lane_pending_packets: u32,
    /// How many of a node's `lane_packets` may be in large buffers.
    pub(crate) lane_large_buffers: u32,
    /// The notices of closed sessions that a node may hold besides, so that a flood of packets cannot keep them out.
    pub(crate) lane_notices: u32,
    /// Each loop's share of the receive area.
    pub(crate) loop_frames: u32,
    pub(crate) loop_large_buffers: u32,
    /// What each send area is divided into.
    pub(crate) send_frames: u32,
    pub(crate) send_large_buffers: u32,
}

impl Layout {
    /// Checks the sizes and works out the rest.
    pub fn new(sizes: Sizes) -> Result<Self, LayoutError> {
        Self::with_queues(sizes, QueueFrames { per_loop: 0, chunk_bytes: FRAME_BYTES })
    }

    /// How many packets a node may hold, over all of its lanes.
    pub fn node_packets(&self) -> u32 {
        self.loops * self.lane_packets
    }

    /// Makes a layout that has frames for AF_XDP.
    pub fn with_queues(sizes: Sizes, queue_frames: QueueFrames) -> Result<Self, LayoutError> {
        let max_nodes = within("--max-nodes", sizes.max_nodes.into(), 1, MAX_NODES.into())?;
        let loops = within("--loops", sizes.loops, 1, MAX_LANES as u32)?;
        let max_sessions = within("--max-sessions", sizes.max_sessions, 1, Address::INDICES - SPARE_INDICES)?;
        // A few nodes are likely shards with thousands of players each, and many are likely matches with dozens.
        let node_frames = sizes.node_frames.unwrap_or((32_768 / max_nodes).clamp(1024, 4096));
        let node_frames = within("--node-frames", node_frames, 64, 1 << 18)?;

        // Flows do not spread evenly over many loops, so a lane's share has a floor.
        let lane_packets = node_frames.div_ceil(loops).max(node_frames.min(SOCKET_PACKETS));
        // A quarter is kept for players, unless dividing the quota among the loops would then leave less than a socket holds.
        let all_but_a_quarter = |packets: u32| packets - packets / 4;
        let lane_pending_packets =
            all_but_a_quarter(lane_packets).max(all_but_a_quarter(node_frames).min(SOCKET_PACKETS));
        let lane_notices = lane_packets / 8;
        let lane_large_buffers = NODE_LARGE_BUFFERS.div_ceil(loops).max(4);
        let forwarded_frames = if loops > 1 { FORWARDED_FRAMES } else { 0 };
        let forwarded_large_buffers = if loops > 1 { FORWARDED_LARGE_BUFFERS } else { 0 };
        let loop_frames = (max_nodes * (lane_packets + lane_notices) + WORKING_FRAMES + forwarded_frames)
            .saturating_add(sizes.kernel_frames)
            .min(u32::MAX / FRAME_BYTES)
            .next_multiple_of(LARGE_BYTES / FRAME_BYTES);
        let loop_large_buffers = max_nodes * lane_large_buffers + WORKING_LARGE_BUFFERS + forwarded_large_buffers;
        // Replies are packed several to a frame, and each lane has two frames open.
        let send_frames = (node_frames / 2 + 2 * loops).next_multiple_of(LARGE_BYTES / FRAME_BYTES);

        let area = |parts: u32, frames: u32, frame_bytes: u32, large: u32| {
            let bytes = u64::from(frames) * u64::from(frame_bytes) + u64::from(large) * u64::from(LARGE_BYTES);
            (u64::from(parts) * bytes).next_multiple_of(AREA_ALIGN)
        };
        let receive_bytes = u64::from(loops) * area(1, queue_frames.per_loop, queue_frames.chunk_bytes, 0)
            + area(loops, loop_frames, FRAME_BYTES, loop_large_buffers)
            + area(loops, COPY_FRAMES, FRAME_BYTES, 0);
        let send_bytes = area(1, send_frames, FRAME_BYTES, NODE_LARGE_BUFFERS);
        let all = receive_bytes + u64::from(max_nodes) * send_bytes;
        if all > u32::MAX.into() {
            return Err(LayoutError::TooLarge(all >> 20));
        }
        Ok(Self {
            max_nodes: sizes.max_nodes,
            loops,
            receive_bytes: receive_bytes as u32,
            send_bytes: send_bytes as u32,
            queue_frames,
            max_sessions,
            lane_packets,
            lane_pending_packets,
            lane_large_buffers,
            lane_notices,
            loop_frames,
            loop_large_buffers,
            send_frames,
            send_large_buffers: NODE_LARGE_BUFFERS,
        })
    }

    /// The size of all areas together.
    pub fn frame_memory_bytes(&self) -> u32 {
        self.receive_bytes + u32::from(self.max_nodes) * self.send_bytes
    }

    /// How many frames and large buffers the receive area has.
    pub fn receive_buffers(&self) -> u32 {
        self.loops * (self.queue_frames.per_loop + self.loop_frames + self.loop_large_buffers)
    }

    /// About how much memory the engine's tables take from the start. Those of sessions grow only as they are used.
    pub fn table_bytes(&self) -> u64 {
        let flow_table = 16 * u64::from(2 * self.max_sessions).next_power_of_two();
        let free_lists = 4 * u64::from(self.receive_buffers());
        u64::from(self.loops) * flow_table + free_lists + 64 * u64::from(crate::guard_lines(self.max_sessions))
    }

    /// The size of the receive area that an isolated node has to itself.
    pub fn own_area_bytes(&self) -> usize {
        self.loops as usize * self.own_area_blocks() as usize * LARGE_BYTES as usize
    }

    /// How many blocks of [`LARGE_BYTES`] each lane has in an isolated node's receive area, so that its whole quota fits.
    ///
    /// A block is filled by as many small events as it has frames, or less well if a large event is in it or comes next.
    /// The oldest and the newest block may each hold only one event.
    pub(crate) fn own_area_blocks(&self) -> u32 {
        (self.lane_packets + self.lane_notices).div_ceil(LARGE_BYTES / FRAME_BYTES) + 2 * self.lane_large_buffers + 2
    }

    /// Where a node's send area starts.
    pub fn send_area(&self, node: NodeSlot) -> u32 {
        self.receive_bytes + u32::from(node) * self.send_bytes
    }

    /// A node's whole send area.
    pub(crate) fn send_span(&self, node: NodeSlot) -> Span {
        Span { offset: self.send_area(node), len: self.send_bytes }
    }

    /// Where a loop's queue frames lie. They start a page.
    pub fn queue_area(&self, loop_index: u8) -> Span {
        let len = self.queue_frames.per_loop * self.queue_frames.chunk_bytes;
        Span { offset: u32::from(loop_index) * len.next_multiple_of(AREA_ALIGN as u32), len }
    }

    /// The size of each bank if a loop's queue frames are divided among so many queues. Banks are whole pages.
    pub fn bank_bytes(&self, banks: u32) -> u32 {
        self.queue_area(0).len / banks.max(1) / AREA_ALIGN as u32 * AREA_ALIGN as u32
    }

    /// Where the frames start that are no queue's.
    pub(crate) fn first_frame(&self) -> u32 {
        self.queue_area(self.loops as u8).offset
    }

    /// Where the receive area's large buffers start.
    pub(crate) fn first_large_buffer(&self) -> u32 {
        self.first_frame() + self.loops * self.loop_frames * FRAME_BYTES
    }

    /// Where the frames start into which a TX worker copies payloads. It sends nothing that lies before those.
    pub fn copy_frames(&self, loop_index: u8) -> u32 {
        self.receive_bytes - (u32::from(loop_index) + 1) * COPY_FRAMES * FRAME_BYTES
    }

    /// The hand-offs that a node may have under way on one lane. Their packets use its quota, so with more each could
    /// hold only a few. With fewer, emptying a node takes more ticks.
    pub(crate) fn lane_hand_offs(&self) -> u32 {
        (self.lane_packets / 32).clamp(2, 128)
    }

    pub(crate) fn session_indices(&self) -> u32 {
        self.max_sessions + self.closing_indices() + SPARE_INDICES
    }

    /// How many closed sessions may keep their indices, while their nodes have yet to hear of it, without counting against
    /// `max_sessions`. A session that is evicted thus makes room at once, however slowly some nodes read.
    pub(crate) fn closing_indices(&self) -> u32 {
        let notices = u32::from(self.max_nodes) * self.loops * self.lane_notices;
        notices.min(MAX_CLOSING_INDICES).min(Address::INDICES - SPARE_INDICES - self.max_sessions)
    }

    /// The size of an inbox's ring. It holds all that its node may be lent, so a push never finds it full.
    pub(crate) fn inbox_entries(&self) -> u32 {
        (self.lane_packets + self.lane_notices).next_power_of_two()
    }

    /// The size of an outbox's ring. It holds an accept and a reply for every packet that its node may hold.
    pub(crate) fn outbox_entries(&self) -> u32 {
        (2 * self.lane_packets).next_power_of_two()
    }
}

fn within(setting: &'static str, value: u32, min: u32, max: u32) -> Result<u32, LayoutError> {
    if (min..=max).contains(&value) { Ok(value) } else { Err(LayoutError::Range { setting, value, min, max }) }
}
