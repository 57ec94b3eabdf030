//! The flows that a change of the host concerns.

use std::ops::RangeInclusive;

use net64_abi::packet::{Flow, Ip};

/// With more ranges or next hops than this, every flow counts as affected.
const MAX_ENTRIES: usize = 4096;

/// A set of flows, given by their addresses and by the next hops of their replies.
#[derive(Clone, Debug, Default)]
pub struct Affected {
    /// They are in order, and do not overlap.
    addresses: Vec<RangeInclusive<u128>>,
    /// They are in order.
    clients: Vec<u128>,
    /// They are in order.
    next_hops: Vec<[u8; 6]>,
}

impl Affected {
    /// The flows that have either end in one of these ranges of [`Ip::to_bits`], and those whose replies go to one of
    /// these hardware addresses.
    pub fn new(mut addresses: Vec<RangeInclusive<u128>>, mut next_hops: Vec<[u8; 6]>) -> Self {
        addresses.sort_unstable_by_key(|range| *range.start());
        addresses.dedup_by(|later, earlier| {
            let overlaps = later.start() <= earlier.end();
            if overlaps {
                *earlier = *earlier.start()..=*earlier.end().max(later.end());
            }
            overlaps
        });
        next_hops.sort_unstable();
        next_hops.dedup();

        if addresses.len().max(next_hops.len()) > MAX_ENTRIES {
            return Self::all();
        }
        Self { addresses, clients: Vec::new(), next_hops }
    }

    /// Adds the flows whose clients have one of these addresses. Since anybody can name an address, too many of them do not
    /// stand for every flow: the rest are left out.
    #[must_use]
    pub fn with_clients(mut self, clients: &[u128]) -> Self {
        self.clients.extend(clients.iter().take(MAX_ENTRIES - self.clients.len()));
        self.clients.sort_unstable();
        self.clients.dedup();
        self
    }

    /// Every flow.
    pub fn all() -> Self {
        Self { addresses: vec![0..=u128::MAX], ..Self::default() }
    }

    /// Whether no flow is in the set.
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty() && self.clients.is_empty() && self.next_hops.is_empty()
    }

    pub(super) fn extend(&mut self, other: &Self) {
        let addresses = [&self.addresses[..], &other.addresses[..]].concat();
        let next_hops = [&self.next_hops[..], &other.next_hops[..]].concat();
        *self = Self::new(addresses, next_hops).with_clients(&self.clients).with_clients(&other.clients);
    }

    pub(super) fn includes(&self, flow: &Flow, next_hop: [u8; 6]) -> bool {
        self.has_address(flow.peer_ip)
            || self.has_address(flow.local_ip)
            || self.clients.binary_search(&flow.peer_ip.to_bits()).is_ok()
            || self.next_hops.binary_search(&next_hop).is_ok()
    }

    fn has_address(&self, ip: Ip) -> bool {
        let first_reaching = self.addresses.partition_point(|range| *range.end() < ip.to_bits());
        self.addresses.get(first_reaching).is_some_and(|range| range.contains(&ip.to_bits()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_ranges_hold_exactly_the_addresses_of_their_parts() {
        let mut random = fastrand::Rng::with_seed(16);
        for _ in 0..200 {
            let mut ranges = Vec::new();
            let mut affected = Affected::default();
            for _ in 0..random.usize(..8) {
                let start = random.u128(..60);
                let range = start..=start + random.u128(..12);
                affected.extend(&Affected::new(vec![range.clone()], Vec::new()));
                ranges.push(range);
            }
            for bits in 0..80 {
                let expected = ranges.iter().any(|range| range.contains(&bits));
                assert_eq!(affected.has_address(Ip::from_bits(bits)), expected, "{bits} in {ranges:?}");
            }
        }
    }
}
