//! Notices when the fast path does not do its job, from counts that do not depend on the driver's honesty.

use net64_engine::Counters;

/// So many steered packets must have gone missing, and at least one in [`MISSING_SHARE`], to make a fault. A driver may lose
/// the odd one as its link changes.
const MIN_MISSING: u64 = 16;
const MISSING_SHARE: u64 = 1000;

/// For how many readings in a row nothing must have been sent, to make a fault.
const UNSENT_READINGS: u32 = 3;

/// For how many readings in a row all packets must have taken the kernel's way, to make a fault. A lease takes a moment.
const SLOW_READINGS: u32 = 5;

/// A reading with fewer packets than this says nothing about all of them.
const MIN_PACKETS: u64 = 10;

/// The state of the fast path at one moment, about a second after the last.
#[derive(Clone, Default)]
pub(super) struct Reading {
    pub(super) counters: Counters,
    /// How many frames the XDP program has been unable to read in all.
    pub(super) unreadable: u64,
    /// How many steered packets have gone missing since the last reading.
    pub(super) missing: u64,
    /// Whether a queue has had frames to send since the last reading, and the kernel has taken none.
    pub(super) is_stuck: bool,
    /// Whether the program steers only frames that have a VLAN's tag.
    pub(super) needs_tags: bool,
    /// Whether the interface has a carrier. Without one, no way of sending works.
    pub(super) has_carrier: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Missing,
    Unsent,
    Unreadable,
    Untagged,
    SlowIn,
    SlowOut,
}

impl Fault {
    /// Whether another mode of XDP may help. The other faults come of the host's rules, and lose nothing.
    pub(super) fn is_the_modes(self) -> bool {
        matches!(self, Self::Missing | Self::Unsent | Self::Unreadable | Self::Untagged)
    }

    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Missing => "packets that XDP steered never reached the router",
            Self::Unsent => "the device sent none of the replies that AF_XDP gave it",
            Self::Unreadable => "the driver shows XDP frames without their headers, as mlx5 does at a jumbo MTU",
            Self::Untagged => "XDP steered none of the VLAN's packets, as when a NIC strips their tags",
            Self::SlowIn => {
                "all players' packets take the kernel's slower way, as when the host translates their flows"
            }
            Self::SlowOut => "all replies take the kernel's slower way, as when they leave by another interface",
        }
    }
}

/// Judges readings that were all taken in one mode.
pub(super) struct SelfCheck {
    last: Reading,
    /// The packets that have gone missing, and those that have arrived, since a reading last had none missing.
    missing: u64,
    arrived: u64,
    /// For how many readings in a row each of these has held.
    unsent: u32,
    slow_in: u32,
    slow_out: u32,
}

impl SelfCheck {
    pub(super) fn new(first: Reading) -> Self {
        Self { last: first, missing: 0, arrived: 0, unsent: 0, slow_in: 0, slow_out: 0 }
    }

    /// Takes the next reading, and returns what is wrong now.
    pub(super) fn judge(&mut self, now: Reading) -> Option<Fault> {
        let last = std::mem::replace(&mut self.last, now.clone());
        let new = |count: fn(&Counters) -> u64| count(&now.counters).saturating_sub(count(&last.counters));
        let (steered, framed) = (new(|counters| counters.received_xdp), new(|counters| counters.sent_xdp));

        (self.missing, self.arrived) =
            if now.missing == 0 { (0, 0) } else { (self.missing + now.missing, self.arrived + steered) };
        let are_all_refused = framed == 0 && new(|counters| counters.failed_xdp) >= MIN_PACKETS;
        let count = |readings: u32, holds: bool| if holds { readings.saturating_add(1) } else { 0 };
        self.unsent = count(self.unsent, now.has_carrier && (now.is_stuck || are_all_refused));
        self.slow_in = count(self.slow_in, steered == 0 && new(|counters| counters.awaited_lease) >= MIN_PACKETS);
        let are_replies_slow = steered > 0 && framed == 0 && new(|counters| counters.sent_socket) >= MIN_PACKETS;
        self.slow_out = count(self.slow_out, are_replies_slow);

        if self.missing >= MIN_MISSING.max(self.arrived / MISSING_SHARE) {
            Some(Fault::Missing)
        } else if self.unsent >= UNSENT_READINGS {
            Some(Fault::Unsent)
        } else if self.slow_in >= SLOW_READINGS {
            let otherwise = if now.needs_tags { Fault::Untagged } else { Fault::SlowIn };
            Some(if now.unreadable > last.unreadable { Fault::Unreadable } else { otherwise })
        } else {
            (self.slow_out >= SLOW_READINGS).then_some(Fault::SlowOut)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns after how many readings the first fault is found, if each differs from the last by `change`.
    fn first_fault(change: impl Fn(&mut Reading)) -> Option<(u32, Fault)> {
        let mut reading = Reading { has_carrier: true, ..Reading::default() };
        let mut check = SelfCheck::new(reading.clone());
        (1..=100).find_map(|number| {
            change(&mut reading);
            Some((number, check.judge(reading.clone())?))
        })
    }

    #[test]
    fn few_missing_packets_add_up_unless_far_more_arrive() {
        assert_eq!(first_fault(|reading| reading.missing = 5), Some((4, Fault::Missing)));
        let among_many = |reading: &mut Reading| {
            reading.missing = 5;
            reading.counters.received_xdp += 100_000;
        };
        assert_eq!(first_fault(among_many), None);
    }

    #[test]
    fn a_stuck_queue_is_a_fault_only_with_a_carrier() {
        assert_eq!(first_fault(|reading| reading.is_stuck = true), Some((3, Fault::Unsent)));
        assert_eq!(first_fault(|reading| (reading.is_stuck, reading.has_carrier) = (true, false)), None);
    }

    #[test]
    fn the_mode_is_blamed_for_the_slow_way_only_if_the_program_may_not_see_the_packets() {
        let slow = |unreadable, needs_tags| {
            first_fault(|reading| {
                reading.counters.awaited_lease += 60;
                reading.unreadable += unreadable;
                reading.needs_tags = needs_tags;
            })
        };
        let faults = [Fault::SlowIn, Fault::Unreadable, Fault::Untagged];
        assert_eq!([slow(0, false), slow(60, false), slow(0, true)], faults.map(|fault| Some((5, fault))));
    }

    #[test]
    fn an_idle_router_and_one_that_renews_leases_are_sound() {
        assert_eq!(first_fault(|_| {}), None);
        let busy = |Reading { counters, .. }: &mut Reading| {
            (counters.received_xdp, counters.sent_xdp) = (counters.received_xdp + 6000, counters.sent_xdp + 6000);
            (counters.awaited_lease, counters.sent_socket) = (counters.awaited_lease + 10, counters.sent_socket + 10);
        };
        assert_eq!(first_fault(busy), None);
    }
}
