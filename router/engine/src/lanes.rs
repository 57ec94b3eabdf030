//! Lays a node's rings out in a segment, as [`net64_abi::lane`] describes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::address::Address;
use net64_abi::control::Welcome;
use net64_abi::lane::{self, RestoredSession};
use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES, MAX_PAYLOAD};
use net64_abi::roster::ENTRY_WORDS;
use shm_ring::{Options, Ring, Segment, Signal};

use crate::ingress::{Commands, Mail};
use crate::policy::nanos;
use crate::wire::SEND_HEADROOM;
use crate::{InboxWriter, Layout, NodeSlot, OutboxReader, PoolPolicy, VouchBudget, Waker};

/// The node that lanes are made for.
#[derive(Clone)]
pub struct LaneConfig {
    /// Its index is the node's slot.
    pub address: Address,
    /// The port that it serves.
    pub port: u16,
    /// Its name in the roster, unless it is unlisted.
    pub name: Option<String>,
    /// Its place in its pool's consistent hash.
    pub seed: u64,
    /// That port's limits.
    pub pool: PoolPolicy,
    /// That port's budget.
    pub vouch_budget: Arc<VouchBudget>,
    /// The sessions that it had with an earlier router.
    pub restored: Vec<RestoredSession>,
}

impl LaneConfig {
    /// A new node, alone on a port that has the default limits.
    pub fn new(address: Address, port: u16) -> Self {
        let (name, seed) = (Some(String::new()), address.index().into());
        Self {
            address,
            port,
            name,
            seed,
            pool: PoolPolicy::default(),
            vouch_budget: Arc::default(),
            restored: Vec::new(),
        }
    }

    pub(crate) fn slot(&self) -> NodeSlot {
        self.address.index() as NodeSlot
    }
}

/// The router's ends of one node's lanes, one for each loop.
pub struct Lanes {
    /// For each loop's [`Ingress`](crate::Ingress).
    pub inboxes: Vec<InboxWriter>,
    /// For each loop's [`Egress`](crate::Egress).
    pub outboxes: Vec<OutboxReader>,
    /// For whoever else has news for the node.
    pub waker: Waker,
    /// What the node needs to find its ends. The ticket and the clocks are for the caller to fill in.
    pub welcome: Welcome,
}

impl Lanes {
    /// The size of the segment that [`new`](Self::new) needs.
    pub fn segment_bytes(layout: &Layout, lane_config: &LaneConfig) -> usize {
        Shape::new(layout).kept_offset + size_of_val(&lane_config.restored[..])
    }

    /// Makes the rings in a fresh segment.
    pub fn new(segment: &Segment, layout: &Layout, lane_config: &LaneConfig) -> std::io::Result<Self> {
        Self::with_waker(segment, layout, lane_config, Waker::new(segment)?).map_err(std::io::Error::other)
    }

    /// Tells the node with this segment how long its packets may wait.
    pub fn set_stale_after(segment: &Segment, pool: &PoolPolicy) {
        _ = segment.atomic_u64(lane::STALE_AFTER).map(|word| word.store(nanos(pool.stale_after), Ordering::Relaxed));
    }

    fn with_waker(
        segment: &Segment,
        layout: &Layout,
        lane_config: &LaneConfig,
        waker: Waker,
    ) -> Result<Self, shm_ring::Error> {
        let shape = Shape::new(layout);
        let (mut inboxes, mut outboxes) = (Vec::new(), Vec::new());
        for start in (0..layout.loops as usize).map(|n| lane::FIRST_LANE + n * shape.lane_bytes) {
            let barriers = Arc::new(AtomicU64::new(0));
            let commands = Commands::new(
                Ring::create_in(segment, start + shape.commands_offset, shape.commands)?.consumer()?,
                Signal::at(segment, start + lane::COMMAND_BELL)?,
                SharedCount::at(segment, start + lane::COMMANDS_COMPLETED)?,
                barriers.clone(),
            );
            inboxes.push(InboxWriter::new(
                layout,
                lane_config,
                Ring::create_in(segment, start + lane::INBOX, shape.inbox)?.producer()?,
                [SharedCount::at(segment, start + lane::RELEASED)?, SharedCount::at(segment, start + lane::STALE)?],
                (waker.clone(), SharedCount::at(segment, lane::MAX_BATCH_DELAY)?),
                (commands, Mail::new(layout, segment.clone(), shape.roster_offset)),
            ));
            outboxes.push(OutboxReader::new(
                layout,
                lane_config,
                Ring::create_in(segment, start + shape.outbox_offset, shape.outbox)?.consumer()?,
                SharedCount::at(segment, start + lane::COMPLETED)?,
                Signal::at(segment, start + lane::DOORBELL)?,
                barriers,
            ));
        }
        Self::set_stale_after(segment, &lane_config.pool);
        let kept: &[u64] = bytemuck::cast_slice(&lane_config.restored);
        for (number, &word) in kept.iter().enumerate() {
            segment.atomic_u64(shape.kept_offset + size_of_val(&kept[..number]))?.store(word, Ordering::Relaxed);
        }
        let welcome = Welcome {
            address: lane_config.address.to_bits(),
            ticket: [0; 16],
            clock: 0,
            clock_origin: 0,
            restored_sessions: lane_config.restored.len() as u64,
            session_indices: layout.session_indices(),
            lanes: layout.loops,
            lane_bytes: shape.lane_bytes as u32,
            outbox_offset: shape.outbox_offset as u32,
            commands_offset: shape.commands_offset as u32,
            roster_offset: shape.roster_offset as u32,
            roster_entries: layout.max_nodes.into(),
            // Half of a sender's quota may wait for peers, so it takes four stalled ones to hold up the rest.
            message_window: layout.lane_packets / 8,
            large_message_window: layout.lane_large_buffers.div_ceil(8),
            hand_offs: layout.lane_hand_offs(),
            token_bytes: lane_config.pool.placement.token().map_or(0, |place| place.bytes.into()),
            unused: 0,
            send_frames: layout.send_frames,
            frame_bytes: FRAME_BYTES,
            send_large_buffers: layout.send_large_buffers,
            large_bytes: LARGE_BYTES,
            send_headroom: SEND_HEADROOM,
            max_payload: MAX_PAYLOAD,
            port: lane_config.port,
        };
        Ok(Self { inboxes, outboxes, waker, welcome })
    }
}

struct Shape {
    inbox: Options,
    outbox: Options,
    commands: Options,
    outbox_offset: usize,
    commands_offset: usize,
    lane_bytes: usize,
    roster_offset: usize,
    kept_offset: usize,
}

impl Shape {
    fn new(layout: &Layout) -> Self {
        let ring = |entries: u32| Options::new(entries as usize).exclusive_producer().exclusive_consumer();
        let (inbox, outbox) = (ring(layout.inbox_entries()), ring(layout.outbox_entries()));
        let outbox_offset = lane::INBOX + inbox.segment_len();
        let (commands, commands_offset) = (ring(Commands::ENTRIES), outbox_offset + outbox.segment_len());
        let lane_bytes = commands_offset + commands.segment_len();
        let roster_offset = lane::FIRST_LANE + layout.loops as usize * lane_bytes;
        let kept_offset = roster_offset + usize::from(layout.max_nodes) * ENTRY_WORDS * size_of::<u64>();
        Self { inbox, outbox, commands, outbox_offset, commands_offset, lane_bytes, roster_offset, kept_offset }
    }
}

/// One of a lane's running counts. The node can write it, so whatever is loaded from it is input.
pub(crate) struct SharedCount {
    segment: Segment,
    offset: usize,
}

impl SharedCount {
    fn at(segment: &Segment, offset: usize) -> Result<Self, shm_ring::Error> {
        segment.atomic_u64(offset)?;
        Ok(Self { segment: segment.clone(), offset })
    }

    #[inline]
    fn word(&self) -> Option<&AtomicU64> {
        self.segment.atomic_u64(self.offset).ok()
    }

    /// Acquire, so that the other side has finished with every frame that the count covers.
    #[inline]
    pub(crate) fn load(&self) -> u64 {
        self.word().map_or(0, |word| word.load(Ordering::Acquire))
    }

    #[inline]
    pub(crate) fn store(&self, count: u64) {
        if let Some(word) = self.word() {
            word.store(count, Ordering::Release);
        }
    }
}
