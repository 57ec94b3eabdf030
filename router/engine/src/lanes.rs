//! Lays a node's rings out in a segment, as [`net64_abi::lane`] describes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::control::Welcome;
use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES, MAX_PAYLOAD};
use net64_abi::roster::ENTRY_WORDS;
use net64_abi::{drops, lane};
use shm_ring::{Options, Ring, Segment, Signal};

use crate::egress::{OutboxParts, OutboxReader};
use crate::ingress::{CommandReader, InboxParts, IngressLane, OwnArea, Receipts};
use crate::lane_config::LaneConfig;
use crate::layout::Layout;
use crate::loss_table::LossTable;
use crate::policy::{Limit, PoolPolicy};
use crate::shared_words::LaneWord;
use crate::time::timeout_ns;
use crate::waker::Waker;
use crate::wire::SEND_HEADROOM;

/// The router's ends of one node's lanes. The node has one lane to each loop.
pub struct Lanes {
    /// The ends to attach to each loop's [`Ingress`](crate::Ingress).
    pub ingress: Vec<IngressLane>,
    /// The ends to attach to each loop's [`Egress`](crate::Egress).
    pub egress: Vec<OutboxReader>,
    /// Wakes the node, for whoever else has news for it.
    pub waker: Waker,
    /// What the node needs to find its own ends. The caller fills in the ticket and the clocks.
    pub welcome: Welcome,
}

impl Lanes {
    /// The size of the segment that [`new`](Self::new) needs.
    pub fn segment_bytes(layout: &Layout, config: &LaneConfig) -> usize {
        SegmentLayout::new(layout).restored_offset + size_of_val(&config.restored[..])
    }

    /// Makes the rings in a fresh segment.
    pub fn new(segment: &Segment, layout: &Layout, config: &LaneConfig) -> std::io::Result<Self> {
        let waker = Waker::new(segment)?;
        #[cfg(target_os = "linux")]
        let waker = if config.is_isolated() { waker.isolated()? } else { waker };
        Self::with_waker(segment, layout, config, waker).map_err(std::io::Error::other)
    }

    /// Tells the node that has this segment how long its packets may wait before they are stale.
    pub fn set_stale_after(segment: &Segment, pool: &PoolPolicy) {
        let hard = pool.stale_after.filter(Limit::is_hard);
        let soft = pool.stale_after.filter(|limit| !limit.is_hard());
        for (offset, limit) in [(lane::STALE_AFTER, hard), (lane::STALE_IN_OVERLOAD, soft)] {
            if let Ok(word) = segment.atomic_u64(offset) {
                word.store(timeout_ns(limit.map(Limit::value)), Ordering::Relaxed);
            }
        }
    }

    fn with_waker(
        segment: &Segment,
        layout: &Layout,
        config: &LaneConfig,
        waker: Waker,
    ) -> Result<Self, shm_ring::Error> {
        let offsets = SegmentLayout::new(layout);
        let mut ingress = Vec::new();
        let mut egress = Vec::new();
        for loop_index in 0..layout.loops as usize {
            let start = lane::FIRST_LANE + loop_index * offsets.lane_bytes;
            let barriers_passed = Arc::new(AtomicU64::new(0));
            let losses = LossTable::new(segment, offsets.lane_bytes, loop_index);
            let inbox = InboxParts {
                ring: Ring::create_in(segment, start + lane::INBOX, offsets.inbox)?.producer()?,
                released: LaneWord::at(segment, start + lane::RELEASED)?,
                stale: LaneWord::at(segment, start + lane::STALE)?,
                max_batch_delay: LaneWord::at(segment, lane::MAX_BATCH_DELAY)?,
                joins_parts: LaneWord::at(segment, lane::JOINS_PARTS)?,
                losses: losses.clone(),
                waker: waker.clone(),
                own_area: config.own_area.as_ref().map(|area| Box::new(OwnArea::new(area, layout, loop_index as u32))),
            };
            let commands = CommandReader::new(
                Ring::create_in(segment, start + offsets.commands_offset, offsets.commands)?.consumer()?,
                Signal::at(segment, start + lane::COMMAND_BELL)?,
                LaneWord::at(segment, start + lane::COMMANDS_COMPLETED)?,
                barriers_passed.clone(),
                layout.send_span(config.slot()),
            );
            let receipts = Receipts::new(segment.clone(), offsets.roster_offset);
            ingress.push(IngressLane::new(layout, config, inbox, commands, receipts));

            let outbox = OutboxParts {
                ring: Ring::create_in(segment, start + offsets.outbox_offset, offsets.outbox)?.consumer()?,
                completed: LaneWord::at(segment, start + lane::COMPLETED)?,
                doorbell: Signal::at(segment, start + lane::DOORBELL)?,
                barriers_passed,
                losses,
            };
            egress.push(OutboxReader::new(layout, config, outbox));
        }

        Self::set_stale_after(segment, &config.pool);
        segment.atomic_u64(lane::SEND_TIMEOUT)?.store(timeout_ns(Some(config.send_timeout)), Ordering::Relaxed);
        let restored: &[u64] = bytemuck::cast_slice(&config.restored);
        for (number, &word) in restored.iter().enumerate() {
            segment.atomic_u64(offsets.restored_offset + number * size_of::<u64>())?.store(word, Ordering::Relaxed);
        }
        Ok(Self { ingress, egress, waker, welcome: welcome(layout, &offsets, config) })
    }
}

fn welcome(layout: &Layout, offsets: &SegmentLayout, config: &LaneConfig) -> Welcome {
    Welcome {
        address: config.address.to_bits(),
        ticket: [0; 16],
        clock: 0,
        clock_origin: 0,
        restored_sessions: config.restored.len() as u64,
        session_indices: layout.session_indices(),
        lanes: layout.loops,
        lane_bytes: offsets.lane_bytes as u32,
        outbox_offset: offsets.outbox_offset as u32,
        commands_offset: offsets.commands_offset as u32,
        roster_offset: offsets.roster_offset as u32,
        roster_entries: layout.max_nodes.into(),
        // Waiting messages may use half of their sender's quota. With an eighth for each recipient, it takes four
        // stalled recipients to hold up messages to the rest.
        message_window: layout.lane_packets / 8,
        large_message_window: layout.lane_large_buffers.div_ceil(8),
        hand_offs: layout.lane_hand_offs(),
        token_bytes: config.pool.placement.token().map_or(0, |place| place.bytes.into()),
        revision: net64_abi::control::REVISION,
        send_frames: layout.send_frames,
        frame_bytes: FRAME_BYTES,
        send_large_buffers: layout.send_large_buffers,
        large_bytes: LARGE_BYTES,
        send_headroom: SEND_HEADROOM,
        max_payload: MAX_PAYLOAD,
        port: config.port,
    }
}

/// The sizes of a lane's three rings, and where each part of the segment starts.
struct SegmentLayout {
    inbox: Options,
    outbox: Options,
    commands: Options,
    /// From the start of a lane.
    outbox_offset: usize,
    /// From the start of a lane.
    commands_offset: usize,
    lane_bytes: usize,
    /// From the start of the segment.
    roster_offset: usize,
    /// From the start of the segment.
    restored_offset: usize,
}

impl SegmentLayout {
    fn new(layout: &Layout) -> Self {
        let ring = |entries: u32| Options::new(entries as usize).exclusive_producer().exclusive_consumer();
        let inbox = ring(layout.inbox_entries());
        let outbox = ring(layout.outbox_entries());
        let commands = ring(CommandReader::ENTRIES);

        let outbox_offset = lane::INBOX + inbox.segment_len();
        let commands_offset = outbox_offset + outbox.segment_len();
        let lane_bytes = commands_offset + commands.segment_len() + drops::TABLE_BYTES;
        let roster_offset = lane::FIRST_LANE + layout.loops as usize * lane_bytes;
        let restored_offset = roster_offset + usize::from(layout.max_nodes) * ENTRY_WORDS * size_of::<u64>();
        Self { inbox, outbox, commands, outbox_offset, commands_offset, lane_bytes, roster_offset, restored_offset }
    }
}
