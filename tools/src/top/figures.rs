//! What happened between two readings.

use std::time::{Duration, SystemTime};

use net64_router::status::{Node, NodeState, Port, PortState, Queue, Status, Waits};

use super::Reading;
use crate::text;

/// All that one screen shows. Rates are for a second, and are `None` until there are two readings of one router.
pub(super) struct Figures {
    pub(super) title: String,
    pub(super) is_ready: bool,
    pub(super) received: Option<f64>,
    pub(super) sent: Option<f64>,
    pub(super) dropped: Option<f64>,
    pub(super) sessions: String,
    pub(super) queues: Vec<QueueRow>,
    /// The reasons for which anything has been dropped, the worst first.
    pub(super) drops: Vec<DropRow>,
    pub(super) nodes: Vec<NodeRow>,
    pub(super) max_nodes: u16,
    /// The ports that serve no newcomer come first.
    pub(super) ports: Vec<PortRow>,
}

pub(super) struct PortRow {
    pub(super) number: u16,
    pub(super) state: PortState,
    pub(super) name: String,
    /// Packets in, bytes in, packets out, bytes out, and packets dropped.
    pub(super) rates: [Option<f64>; 5],
}

pub(super) struct DropRow {
    pub(super) reason: String,
    pub(super) rate: Option<f64>,
    pub(super) total: u64,
}

pub(super) struct QueueRow {
    pub(super) number: u32,
    pub(super) received: Option<f64>,
    pub(super) waiting: u32,
    pub(super) empty_frames: u32,
}

pub(super) struct NodeRow {
    pub(super) slot: u16,
    pub(super) address: String,
    pub(super) name: String,
    pub(super) pid: u32,
    pub(super) port: u16,
    pub(super) state: NodeState,
    pub(super) sessions: u32,
    pub(super) received: Option<f64>,
    /// The share of its quota of frames that the node holds.
    pub(super) inbox: f64,
    pub(super) outbox: u32,
    /// The time, in seconds, within which the node took 99 packets in 100.
    pub(super) wait: Option<f64>,
}

impl Figures {
    pub(super) fn new(earlier: Option<&Reading>, latest: &Reading) -> Self {
        let interval = Interval::new(earlier, latest);
        let now = &latest.status;
        Self {
            title: interval.title(),
            is_ready: now.ready,
            received: interval.rate_of(|status| status.packets.received),
            sent: interval.rate_of(|status| status.packets.sent),
            dropped: interval.rate_of(|status| status.drops.values().sum()),
            sessions: interval.sessions(),
            queues: now.queues.iter().map(|queue| interval.queue_row(queue)).collect(),
            drops: interval.drop_rows(),
            nodes: now.nodes.iter().map(|node| interval.node_row(node)).collect(),
            max_nodes: now.max_nodes,
            ports: interval.port_rows(),
        }
    }
}

/// A router's status at the two ends of some time.
struct Interval<'a> {
    /// The earlier status, if there is one of the same router.
    before: Option<&'a Status>,
    now: &'a Status,
    seconds: Option<f64>,
}

impl<'a> Interval<'a> {
    fn new(earlier: Option<&'a Reading>, latest: &'a Reading) -> Self {
        let earlier = earlier.filter(|earlier| earlier.status.started == latest.status.started);
        Self {
            before: earlier.map(|earlier| &earlier.status),
            now: &latest.status,
            seconds: earlier.map(|earlier| latest.when.duration_since(earlier.when).as_secs_f64()),
        }
    }

    /// Returns by how much a counter grew in a second.
    fn rate(&self, now: u64, before: Option<u64>) -> Option<f64> {
        Some(now.saturating_sub(before?) as f64 / self.seconds?)
    }

    fn rate_of(&self, counter: impl Fn(&Status) -> u64) -> Option<f64> {
        self.rate(counter(self.now), self.before.map(&counter))
    }

    fn title(&self) -> String {
        let Status { backend, iface, ports, started, .. } = self.now;
        let place = iface.as_ref().map(|name| format!(" on {}", text::inert(name))).unwrap_or_default();
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let age = text::span(since_1970.saturating_sub(Duration::try_from_secs_f64(*started).unwrap_or_default()));
        let cpu_micros = self.rate_of(|status| (status.cpu_seconds * 1e6) as u64);
        let cpu = cpu_micros.map(|micros| format!(", {:.0}% CPU", micros / 1e4)).unwrap_or_default();
        format!("{backend}{place}, port {}, up {age}{cpu}", ports.join(","))
    }

    fn sessions(&self) -> String {
        let opened = self.rate_of(|status| status.sessions.opened);
        let opened = opened.map(|rate| format!(", {} new/s", text::count(rate))).unwrap_or_default();
        format!("{} accepted, {} pending{opened}", self.now.sessions.accepted, self.now.sessions.pending)
    }

    fn drop_rows(&self) -> Vec<DropRow> {
        let mut rows = Vec::new();
        for (reason, &total) in self.now.drops.iter().filter(|(_, total)| **total > 0) {
            let rate = self.rate_of(|status| status.drops.get(reason).copied().unwrap_or(0));
            rows.push(DropRow { reason: reason.clone(), rate, total });
        }
        rows.sort_by(|a, b| b.rate.unwrap_or(0.0).total_cmp(&a.rate.unwrap_or(0.0)).then(b.total.cmp(&a.total)));
        rows
    }

    fn port_rows(&self) -> Vec<PortRow> {
        let counts = |port: &Port| {
            [port.packets_received, port.bytes_received, port.packets_sent, port.bytes_sent, port.packets_dropped]
        };
        let mut rows = Vec::new();
        for port in &self.now.by_port {
            let earlier = self.before.and_then(|status| status.by_port.iter().find(|other| other.port == port.port));
            let rates =
                std::array::from_fn(|index| self.rate(counts(port)[index], earlier.map(|it| counts(it)[index])));
            rows.push(PortRow { number: port.port, state: port.state, name: text::inert(&port.name), rates });
        }
        rows.sort_by_key(|row| row.state.is_ready());
        rows
    }

    fn queue_row(&self, queue: &Queue) -> QueueRow {
        let earlier = self.before.and_then(|status| status.queues.iter().find(|other| other.queue == queue.queue));
        QueueRow {
            number: queue.queue,
            received: self.rate(queue.received, earlier.map(|earlier| earlier.received)),
            waiting: queue.rx_ring_entries,
            empty_frames: queue.fill_ring_entries,
        }
    }

    fn node_row(&self, node: &Node) -> NodeRow {
        let earlier = self.before.and_then(|status| status.nodes.iter().find(|other| other.address == node.address));
        // A node that has attached since the earlier reading started from zero.
        let received_before = earlier.map_or(0, |earlier| earlier.packets_received);
        NodeRow {
            slot: node.slot,
            address: node.address.clone(),
            name: text::inert(&node.name),
            pid: node.pid,
            port: node.port,
            state: node.state,
            sessions: node.sessions,
            received: self.rate(node.packets_received, Some(received_before)),
            inbox: f64::from(node.inbox_frames) / f64::from(self.now.node_frames.max(1)),
            outbox: node.outbox_entries,
            wait: p99_wait(&node.waits, earlier.map(|earlier| &earlier.waits)),
        }
    }
}

/// Returns the 99th percentile of the waits since `before`, if there were any.
fn p99_wait(now: &Waits, before: Option<&Waits>) -> Option<f64> {
    let before = before.into_iter().flat_map(|waits| waits.counts.iter().copied()).chain(std::iter::repeat(0));
    let counts = now.counts.iter().zip(before).map(|(now, before)| now.saturating_sub(before)).collect();
    let recent = Waits { counts, seconds: 0.0 };

    let (_, all) = recent.cumulative().last()?;
    if all == 0 {
        return None;
    }
    recent.cumulative().find(|&(_, count)| count >= all - all / 100).map(|(bound, _)| bound)
}
