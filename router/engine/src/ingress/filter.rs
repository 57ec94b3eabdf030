//! The operator's lists and the [guard](net64_abi::guard)'s budgets, for the packets that come through the kernel.

use std::ops::RangeInclusive;
use std::sync::Arc;

use net64_abi::guard::Rule;
use net64_abi::packet::Datagram;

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
}

impl<'a> Filter<'a> {
    pub(super) fn new(guard: &'a Guard, policy: &Policy) -> Self {
        Self { guard, lengths: policy.lengths.clone(), rules: Arc::default() }
    }

    pub(super) fn set_lengths(&mut self, lengths: RangeInclusive<u16>) {
        self.lengths = lengths;
    }

    pub(super) fn replace_rules(&mut self, rules: Arc<Rules>) -> Arc<Rules> {
        std::mem::replace(&mut self.rules, rules)
    }

    /// Applies the part of the guard that needs no session, to a datagram from a kernel socket.
    #[inline]
    pub(super) fn check_datagram(&self, datagram: &Datagram) -> Result<(), DropReason> {
        // The kernel lets in an IPv6 packet from an IPv4-mapped address, which a node would take for the IPv4 client's.
        if datagram.flow.peer_ip.as_v4().is_some() != datagram.flow.local_ip.as_v4().is_some() {
            return Err(DropReason::BadSource);
        }
        if !self.lengths.contains(&(datagram.payload.len as u16)) {
            return Err(DropReason::Length);
        }
        if self.rules.rule_for(datagram.flow.peer_ip, datagram.flow.local_port) == Rule::Deny {
            return Err(DropReason::Denied);
        }
        Ok(())
    }

    /// Charges a packet that is not an accepted session's to its source's budget and to `total`, which is
    /// [`OPENINGS`](net64_abi::guard::OPENINGS) or [`HANDSHAKES`](net64_abi::guard::HANDSHAKES).
    pub(super) fn charge_budgets(&self, packet: &Packet, total: u32, now: Nanos) -> Result<(), DropReason> {
        let flow = packet.key.flow();
        if self.rules.rule_for(flow.peer_ip, flow.local_port) == Rule::Exempt {
            return Ok(());
        }
        Ok(self.guard.charge(&packet.key, total, now)?)
    }
}
