//! What a node can find out about the packets that it has lost.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use net64_abi::drops::{DropReason, Loss, ROW_WORDS};
use net64_abi::lane;

use crate::attachment::Attachment;

/// The name of every reason that the router has and this SDK does not know.
const OTHER: &str = "other";

/// The packets that were lost on this host since the node attached. Get it from
/// [`Outbox::losses`](crate::Outbox::losses).
///
/// No packet is in two fields. The counts go on across a restart or an upgrade of the router, and never go down.
///
/// ```no_run
/// # let (_, out) = net64_node::Node::builder().attach()?;
/// let losses = out.losses();
/// for (reason, packets) in losses.received.iter() {
///     eprintln!("{packets} packets of our players were dropped as {reason}");
/// }
/// # Ok::<(), net64_node::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Losses {
    /// The packets of this node's sessions that it never saw.
    pub received: Drops,
    /// The datagrams and messages that the outbox took, and that the router then dropped.
    pub sent: Drops,
    /// How many datagrams the outbox had no room for: those of calls that returned
    /// [`SendError::Full`](crate::SendError::Full), and those that a [broadcast](crate::Outbox::broadcast) left out for
    /// that reason. It also counts those that a [`Socket`](crate::Socket) was given while there was no router.
    pub refused: u64,
    /// The packets for this node's port that were dropped before they were known to be any node's, such as first
    /// packets. Every node of a pool counts them. The count of `socket_full` can be a second old.
    pub port: Drops,
    /// The packets that XDP or the device dropped, whose port is not known. They may be other nodes', so an isolated
    /// node is not told of them. These counts can be a second old.
    pub router: Drops,
}

impl Losses {
    /// Adds what one router has counted for the node, and what the node has counted under that router.
    pub(crate) fn add_those_of(&mut self, attachment: &Attachment) {
        let load = |offset| attachment.word(offset).map_or(0, |word| word.load(Relaxed));
        self.refused = self.refused.saturating_add(load(lane::REFUSED_SENDS));
        for lane_start in attachment.lane_starts() {
            self.received.add(DropReason::Stale as usize, load(lane_start + lane::STALE));

            let lane_end = lane_start + attachment.welcome().lane_bytes as usize;
            let rows = [
                (Loss::Received, &mut self.received),
                (Loss::Sent, &mut self.sent),
                (Loss::Port, &mut self.port),
                (Loss::Router, &mut self.router),
            ];
            for (loss, drops) in rows {
                for reason in 0..ROW_WORDS {
                    drops.add(reason, load(loss.row_start(lane_end) + reason * size_of::<u64>()));
                }
            }
        }
    }
}

/// How many packets the node has lost under this router because it had too many waiting.
pub(crate) fn lost_to_backlog(attachment: &Attachment) -> u64 {
    let mut losses = Losses::default();
    losses.add_those_of(attachment);
    let reasons = [DropReason::NodeFull, DropReason::OverShare, DropReason::Stale];
    let counts =
        reasons.iter().flat_map(|&reason| [&losses.received, &losses.port].map(|drops| drops.known[reason as usize]));
    counts.fold(0, u64::saturating_add)
}

/// Counts of dropped packets, by reason.
///
/// The reasons have the names that `net64 status` shows, such as `node_full`. Those of a later router than this SDK are
/// counted as `other`.
#[derive(Clone, PartialEq, Eq)]
pub struct Drops {
    known: [u64; DropReason::ALL.len()],
    other: u64,
}

impl Default for Drops {
    fn default() -> Self {
        Self { known: [0; _], other: 0 }
    }
}

impl Drops {
    /// How many packets were dropped, for all reasons together.
    pub fn total(&self) -> u64 {
        self.iter().map(|(_, packets)| packets).fold(0, u64::saturating_add)
    }

    /// Iterates over the reasons for which any packet was dropped, with their counts.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let known = DropReason::ALL.iter().map(|reason| reason.name()).zip(self.known);
        known.chain([(OTHER, self.other)]).filter(|&(_, packets)| packets > 0)
    }

    fn add(&mut self, reason: usize, packets: u64) {
        let count = self.known.get_mut(reason).unwrap_or(&mut self.other);
        *count = count.saturating_add(packets);
    }
}

impl fmt::Debug for Drops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
