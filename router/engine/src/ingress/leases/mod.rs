//! The kernel decides, and the fast path remembers.
//!
//! The router knows nothing of the host's firewall, NAT or routes. A session's packets go through the kernel until the
//! kernel has been seen to let one pass, and then they bypass it for the length of a *lease*.
//! When that ends they go through the kernel again, so a flow that the host has come to refuse is never renewed.
//!
//! # Order
//!
//! When a flow changes ways, packets that came the old way must be delivered before any that come the new way. As a rule
//! a loop empties its queues before it delivers what it has read from a socket, which is right for a lease that ends.
//!
//! A lease that begins needs the reverse, and so begins only in a *step*. The loop calls [`Leases::begin`], and reads only
//! its sockets until they are empty. Then it calls [`Leases::end_due`], so no verdict that is still unread outlives a change.

mod affected;
mod schedule;

use std::collections::VecDeque;
use std::net::IpAddr;

use net64_abi::address::Address;
use net64_abi::packet::{Datagram, Flow, SentFrame};

pub use self::affected::Affected;
use self::schedule::Schedule;
use super::flows::FlowTable;
use crate::ethernet::{Ethernet, LastFrame};
use crate::sessions::{Forget, Session, SessionTable};
use crate::time::{Nanos, SECOND};
use crate::wire::SentReply;

/// How long an admission waits for its step. Packets come in bursts, and the kernel may still be carrying the rest of
/// this one towards the socket, where no step would find them.
const ADMISSION_DELAY: Nanos = SECOND / 1000;

/// The most admissions that wait for one step. A session that finds no room is admitted by a later packet.
const MAX_ADMISSIONS: usize = 16_384;

/// The longest that a reply may have waited in the device's queue, and still earn a lease. Later replies are waiting behind
/// it, and frames would overtake them.
const MAX_QUEUE_TIME: Nanos = SECOND / 1000;

/// Sessions share this many times in [`Leases::queued_at`], by their index. A time that is overwritten only looks later.
const QUEUE_TIMES: usize = 1024;

/// The index that the loopback device has in every network namespace.
const LOOPBACK: u32 = 1;

pub(super) struct Leases<'a> {
    sessions: &'a SessionTable,
    loop_index: u8,
    /// Without a device, no lease is ever given.
    ethernet: Option<Ethernet>,
    /// The sessions that a step will have XDP steer, oldest first. It never grows.
    admitted: VecDeque<Admission>,
    /// When the next step is due. It is `Nanos::MAX` if nothing calls for one.
    step_due: Nanos,
    schedule: Schedule,
    /// When the loop learnt that a session's reply had joined the device's queue.
    queued_at: Box<[Nanos; QUEUE_TIMES]>,
}

struct Admission {
    session: Address,
    due: Nanos,
}

impl<'a> Leases<'a> {
    pub(super) fn new(sessions: &'a SessionTable, loop_index: u8) -> Self {
        Self {
            sessions,
            loop_index,
            ethernet: None,
            admitted: VecDeque::with_capacity(MAX_ADMISSIONS),
            step_due: Nanos::MAX,
            schedule: Schedule::default(),
            queued_at: bytemuck::zeroed_box(),
        }
    }

    pub(super) fn set_ethernet(&mut self, ethernet: Option<Ethernet>) {
        self.ethernet = ethernet;
    }

    /// Notes that a socket has received a datagram, and returns whether it came by the device that has the XDP program.
    /// If so, the program guards that address and port from now on.
    #[inline]
    pub(super) fn note_datagram(&self, datagram: &Datagram, now: Nanos) -> bool {
        let is_from_device = self.ethernet.is_some_and(|ethernet| ethernet.interface == datagram.interface);
        // The kernel names the device that has our address even if the sender is on this host too.
        let Flow { peer_ip, local_ip, .. } = datagram.flow;
        if !is_from_device || peer_ip == local_ip || IpAddr::from(peer_ip).is_loopback() {
            return false;
        }
        self.sessions.guard().note_destination(&datagram.flow, now);
        true
    }

    /// Notes that the kernel has let in a packet of an accepted session, from the device that has the XDP program.
    pub(super) fn admit(&mut self, session: Session<'_>, now: Nanos) {
        let was_on_wire = self.sessions.guard().has_passed(&session.key());
        if was_on_wire && self.admitted.len() < MAX_ADMISSIONS && session.lease().admit() {
            let due = now + ADMISSION_DELAY;
            self.admitted.push_back(Admission { session: self.sessions.address(session), due });
            self.step_due = self.step_due.min(due);
        }
    }

    /// Learns from a frame that the kernel has made of a reply.
    ///
    /// The frame is matched to its session by the addresses in it. One that was translated thus finds none, and its
    /// session's replies stay with the kernel.
    pub(super) fn learn(&mut self, flows: &FlowTable<'_>, frame: &SentFrame<'_>, now: Nanos) {
        let Some(ethernet) = self.ethernet else { return };
        let Some(sent) = SentReply::parse(frame.start, ethernet.tag()) else { return };
        let Some(local) = flows.find(flows.hasher().hash(&sent.key), &sent.key) else { return };
        let lease = local.session.lease();
        if frame.interface != LOOPBACK {
            lease.clear_doubt();
        }

        // Each device on the way shows the frame, from the top down. One that another device passes down to ours may need
        // more than its bytes show. And the kernel also delivers a copy of a frame for a group to this host.
        let is_for_group = sent.headers.next_hop()[0] & 1 != 0;
        let is_beneath = frame.interface != ethernet.interface && lease.terms().was_shown();
        let is_ours = frame.interface == ethernet.interface || is_beneath;
        let queued_at = &mut self.queued_at[local.session.index() as usize % QUEUE_TIMES];
        match (ethernet.last_frame, ethernet.wire_of(frame.interface)) {
            (LastFrame::AtLowerDevice, _) if is_beneath => lease.grant(&sent, 0, ethernet.mtu),
            _ if !is_ours || sent.source_mac != ethernet.mac || is_for_group => lease.refuse(),
            (LastFrame::AtLowerDevice, _) | (_, None) => lease.note_shown(),
            (LastFrame::AtDriver, _) if !frame.was_with_driver => *queued_at = now,
            (LastFrame::AtDriver, _) if now.saturating_sub(*queued_at) > MAX_QUEUE_TIME => lease.ask_again(),
            (LastFrame::AtDriver | LastFrame::AtDevice, Some(wire)) => lease.grant(&sent, wire, ethernet.mtu),
        }
    }

    /// Ends every lease within two seconds, because a rule has changed that may concern any flow.
    pub(super) fn hurry(&mut self) {
        self.schedule.hurry();
    }

    /// Ends the leases of some flows as soon as can be.
    pub(super) fn end_affected(&mut self, affected: &Affected, now: Nanos) {
        self.schedule.add(affected);
        self.request_step(now);
    }

    /// Has a step taken at once. The loop's periodic work calls this, so that leases end on time.
    pub(super) fn request_step(&mut self, now: Nanos) {
        if self.ethernet.is_some() {
            self.step_due = self.step_due.min(now);
        }
    }

    #[inline]
    pub(super) fn step_due(&self) -> Nanos {
        self.step_due
    }

    /// Has XDP steer the sessions that were admitted long enough ago.
    pub(super) fn begin(&mut self, now: Nanos) {
        let has_ipsec = self.ethernet.is_some_and(|ethernet| ethernet.has_ipsec);
        while let Some(admission) = self.admitted.pop_front_if(|admission| admission.due <= now) {
            if let Some(session) = self.sessions.find(admission.session)
                && session.lease().steer(has_ipsec)
            {
                self.sessions.guard().begin_lease(&session.key());
            }
        }
        self.step_due = if self.admitted.is_empty() { Nanos::MAX } else { now + ADMISSION_DELAY };
    }

    /// Ends the leases whose time has come.
    pub(super) fn end_due(&mut self, now: Nanos) {
        let Self { sessions, loop_index, .. } = *self;
        let mut end = |session: Session<'_>, forget: Forget| {
            if session.lease().end(forget) {
                sessions.guard().end_lease(&session.key());
            }
        };
        let session_at = |index| {
            let session = sessions.entries().at_index(index)?;
            (session.home() == loop_index && session.state().is_open()).then_some(session)
        };

        if self.schedule.run(sessions.index_end(), now, session_at, &mut end) {
            self.request_step(now);
        }
    }
}
