//! Makes losses known. Once a second, it tells nodes of the drops that no packet thread sees, and names each new kind
//! of loss in the log.

mod advice;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use advice::advice_on;
use net64_abi::drops::{DropReason, Loss};
use net64_abi::guard::Refusal;
use net64_engine::Counters;
use tracing::{info, warn};

use crate::nodes::log_node;
use crate::router::Router;
use crate::sys::PollSet;

/// Each review wakes every packet thread, and makes a system call for each socket.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// A kind of loss is named again only if it comes back after so long without.
const QUIET_TIME: Duration = Duration::from_secs(3600);

/// The reasons for which a packet thread drops a frame without having read its port.
const UNREAD_FRAMES: [DropReason; 3] = [DropReason::QueueFull, DropReason::Malformed, DropReason::BadChecksum];

pub(crate) struct LossWatch {
    next_review: Instant,
    /// The counts as of the last review.
    last: Totals,
    /// Each node's count of refused sends, as of the last review, by the bits of its address.
    last_refused: BTreeMap<u64, u64>,
    /// By drop reason.
    drops_seen: [LastSeen; DropReason::ALL.len()],
    refusals_seen: LastSeen,
}

/// The drops since the router started, but for those at UDP sockets.
#[derive(Default)]
struct Totals {
    all: Counters,
    /// The part of `all` that no port can be charged with.
    of_no_port: Counters,
}

impl Totals {
    fn read(router: &Router<'_>) -> Self {
        let mut all = router.resources().threads.counters();
        let mut of_no_port = Counters::default();
        of_no_port.count_drops(DropReason::SendFailed, all.failed_xdp);
        for reason in UNREAD_FRAMES {
            of_no_port.count_drops(reason, all.drops(reason));
        }
        for refusal in Refusal::ALL {
            let packets = router.datapath().dropped_by_xdp(refusal);
            let reason = DropReason::from(refusal);
            all.count_drops(reason, packets);
            // A socket does not hear of what a firewall drops either.
            if reason != DropReason::Denied {
                of_no_port.count_drops(reason, packets);
            }
        }
        Self { all, of_no_port }
    }
}

/// When a review last found one kind of loss.
#[derive(Clone, Copy, Default)]
struct LastSeen(Option<Instant>);

impl LastSeen {
    /// Notes that the loss has been found again, and returns whether the log should say so.
    fn is_news(&mut self, now: Instant) -> bool {
        self.0.replace(now).is_none_or(|last| now.duration_since(last) >= QUIET_TIME)
    }
}

impl LossWatch {
    pub(crate) fn new(router: &Router<'_>) -> Self {
        // The sockets may be an earlier router's, which has told of their drops.
        take_socket_drops(router);
        Self {
            next_review: Instant::now() + REVIEW_INTERVAL,
            last: Totals::default(),
            last_refused: BTreeMap::new(),
            drops_seen: [LastSeen::default(); _],
            refusals_seen: LastSeen::default(),
        }
    }

    /// Has the control thread woken for the next review. A router without nodes serves no port, and so may sleep.
    pub(crate) fn watch<T>(&self, router: &Router<'_>, set: &mut PollSet<'_, T>) {
        if !router.nodes().is_empty() {
            set.wake_by(self.next_review);
        }
    }

    /// Reviews the losses if it is time, and then returns the router's counts.
    pub(crate) fn review_if_due(&mut self, router: &Router<'_>) -> Option<&Counters> {
        let now = Instant::now();
        if now < self.next_review {
            return None;
        }
        self.next_review = now + REVIEW_INTERVAL;

        let totals = Totals::read(router);
        let at_sockets = take_socket_drops(router);
        self.tell_nodes(router, &totals, &at_sockets);
        for &reason in DropReason::ALL {
            let packets = match reason {
                DropReason::SocketFull => at_sockets.values().sum(),
                _ => totals.all.drops(reason).saturating_sub(self.last.all.drops(reason)),
            };
            if packets > 0 && self.drops_seen[reason as usize].is_news(now) {
                log_drops(reason, packets);
            }
        }
        self.last = totals;
        self.log_refusals(router, now);
        Some(&self.last.all)
    }

    fn tell_nodes(&self, router: &Router<'_>, totals: &Totals, at_sockets: &BTreeMap<u16, u64>) {
        for node in router.nodes().iter() {
            for &packets in node.record().active_ports().iter().filter_map(|port| at_sockets.get(port)) {
                node.losses().add(Loss::Port, DropReason::SocketFull, packets);
            }
            if node.is_isolated() {
                continue;
            }
            for &reason in DropReason::ALL {
                let packets = totals.of_no_port.drops(reason).saturating_sub(self.last.of_no_port.drops(reason));
                node.losses().add(Loss::Router, reason, packets);
            }
        }
    }

    fn log_refusals(&mut self, router: &Router<'_>, now: Instant) {
        let last_refused = std::mem::take(&mut self.last_refused);
        for node in router.nodes().iter() {
            let id = node.address().to_bits();
            let refused = node.refused_sends();
            let new = refused.saturating_sub(last_refused.get(&id).copied().unwrap_or(0));
            self.last_refused.insert(id, refused);
            if new > 0 && self.refusals_seen.is_news(now) {
                log_node!(
                    warn,
                    "sends_refused",
                    node,
                    "found no room in its outbox for {}: the router was not running, or the link was full. Give the \
                     router cores of its own with `--pin`, or send less. Further ones are only counted, by the node",
                    packets_in_words(new)
                );
            }
        }
    }
}

/// Returns how many datagrams the kernel has dropped at each port's sockets since the last call.
fn take_socket_drops(router: &Router<'_>) -> BTreeMap<u16, u64> {
    let ports = router.datapath().ports().served();
    ports.map(|port| (port.number(), port.sockets().map(|socket| socket.take_new_drops()).sum())).collect()
}

fn log_drops(reason: DropReason, packets: u64) {
    let is_routine = matches!(
        reason,
        DropReason::Denied
            | DropReason::Length
            | DropReason::NoCookie
            | DropReason::NodeLeft
            | DropReason::SessionClosed
    );
    let message = format!(
        "dropped {} as {}: {}. Further ones are only counted, in `net64 status`",
        packets_in_words(packets),
        reason.name(),
        advice_on(reason)
    );
    if is_routine {
        info!(event = "dropping", reason = reason.name(), packets, "{message}");
    } else {
        warn!(event = "dropping", reason = reason.name(), packets, "{message}");
    }
}

fn packets_in_words(packets: u64) -> String {
    if packets == 1 { "a packet".to_owned() } else { format!("{packets} packets") }
}
