//! The operator's lists and the [guard](net64_abi::guard)'s budgets, for packets that the XDP program has not judged.

use std::ops::RangeInclusive;
use std::sync::Arc;

use net64_abi::guard::Rule;
use net64_abi::packet::{Datagram, Ip};

use crate::counters::DropReason;
use crate::guard::Guard;
use crate::policy::Policy;
use crate::rules::Rules;
use crate::time::Nanos;
use crate::wire::Packet;

pub(super) struct Filter<'a> {
    guard: &'a Guard,
    lengths: RangeInclusive<u16>,
    rules: Arc<Rules>,
    /// This host's addresses, sorted.
    own_addresses: Vec<u128>,
}

impl<'a> Filter<'a> {
    pub(super) fn new(guard: &'a Guard, policy: &Policy) -> Self {
        Self { guard, lengths: policy.lengths.clone(), rules: Arc::default(), own_addresses: Vec::new() }
    }

    pub(super) fn set_lengths(&mut self, lengths: RangeInclusive<u16>) {
        self.lengths = lengths;
    }

    pub(super) fn replace_rules(&mut self, rules: Arc<Rules>) -> Arc<Rules> {
        std::mem::replace(&mut self.rules, rules)
    }

    pub(super) fn set_own_addresses(&mut self, addresses: impl Iterator<Item = Ip>) {
        self.own_addresses = addresses.map(Ip::to_bits).collect();
        self.own_addresses.sort_unstable();
    }

    /// Applies the part of the guard that needs no session, to a datagram from a kernel socket.
    #[inline]
    pub(super) fn check_datagram(&self, datagram: &Datagram) -> Result<(), DropReason> {
        if !self.lengths.contains(&(datagram.payload.len as u16)) {
            return Err(DropReason::Length);
        }
        if self.rules.rule_for(datagram.flow.peer_ip) == Rule::Deny {
            return Err(DropReason::Denied);
        }
        Ok(())
    }

    /// Refuses a frame that claims to come from this host. Only a forger sends one, to have a node answer itself for ever.
    pub(super) fn check_not_our_own(&self, packet: &Packet) -> Result<(), DropReason> {
        let source = packet.key.flow().peer_ip.to_bits();
        if packet.origin.is_ethernet() && self.own_addresses.binary_search(&source).is_ok() {
            return Err(DropReason::BadSource);
        }
        Ok(())
    }

    /// Charges a packet that is not an accepted session's to its source's budget and to `total`, which is
    /// [`OPENINGS`](net64_abi::guard::OPENINGS) or [`HANDSHAKES`](net64_abi::guard::HANDSHAKES).
    pub(super) fn charge_budgets(&self, packet: &Packet, total: u32, now: Nanos) -> Result<(), DropReason> {
        let was_charged_by_xdp = packet.origin.is_ethernet();
        if was_charged_by_xdp || self.rules.rule_for(packet.key.flow().peer_ip) == Rule::Exempt {
            return Ok(());
        }
        Ok(self.guard.charge(&packet.key, total, now)?)
    }
}
