//! Keeping the fast path up, whatever becomes of the device.
//!
//! When the device or its queues change, all sockets are closed and new ones bound. Nodes and sessions do not notice:
//! meanwhile the XDP program passes their packets to the companion sockets, and replies leave through those too.

use anyhow::Result;
use net64_engine::{Affected, Ethernet};
use net64_userspace::query::filters;
use net64_userspace::udp::Spread;
use tracing::{info, warn};

use super::addresses::ServedAddresses;
use super::wire::WireDevice;
use super::xdp_program::XdpProgram;
use super::xdp_queues::{QueueSetup, XdpQueues};
use crate::protocol::status::Backend;
use crate::threads::Threads;

/// The XDP program and its queues.
pub(crate) struct XdpPath<'a> {
    program: XdpProgram,
    queues: XdpQueues<'a>,
    /// What the packet threads have been told of the device since its queues were last bound.
    described: Option<Ethernet>,
    checksum_offload: bool,
    /// Why the queues are in their mode, or why none is bound.
    reason: String,
    /// Whether the queues have been left to a router that is taking over.
    is_released: bool,
    threads: &'a Threads,
}

impl<'a> XdpPath<'a> {
    pub(crate) fn new(program: XdpProgram, setup: QueueSetup<'a>, threads: &'a Threads) -> Self {
        Self {
            program,
            queues: XdpQueues::new(setup, threads),
            described: None,
            checksum_offload: setup.checksum_offload,
            reason: String::new(),
            is_released: false,
            threads,
        }
    }

    pub(super) fn program(&self) -> &XdpProgram {
        &self.program
    }

    pub(super) fn program_mut(&mut self) -> &mut XdpProgram {
        &mut self.program
    }

    pub(super) fn backend(&self) -> Backend {
        self.queues.backend()
    }

    /// Returns the reason for the backend.
    pub(super) fn reason(&self) -> &str {
        &self.reason
    }

    /// Returns how a port's sockets must divide its packets for each to reach the loop of its queue.
    pub(super) fn spread(&self, addresses: &ServedAddresses) -> Spread {
        let is_native = self.program.why_not_native().is_none();
        let hashed_queues = WireDevice::of(addresses).and_then(|wire| wire.hashed_queues(is_native));
        Spread { sockets: self.threads.loop_count() as u32, hashed_queues }
    }

    /// Binds the queues at start-up, when a failure means that XDP cannot be had. A device that is down is no failure.
    pub(super) fn start(&mut self, addresses: &ServedAddresses) -> Result<()> {
        match WireDevice::of(addresses) {
            Some(wire) if wire.is_up() => self.bind(wire)?,
            Some(wire) => self.reason = waiting_for(wire.name(), "is down"),
            None => {}
        }
        self.follow_device(addresses);
        Ok(())
    }

    /// Binds the queues again if the device or its queues have changed. `name` is the interface as `--iface` has it.
    pub(super) fn follow_queues(&mut self, name: &str, addresses: &ServedAddresses) {
        if self.is_released {
            return;
        }
        let wire = WireDevice::of(addresses);

        let has_lost_device = self.threads.has_lost_device();
        if has_lost_device || wire.is_none() || !self.program.is_attached() {
            self.program.forget_device();
        } else if wire.is_some_and(|wire| wire.is_up() && self.queues.is_bound_to(wire)) {
            return;
        }

        self.queues.unbind();
        // A device that is down or gone reads and writes nothing. One that was only renamed cannot be told from one
        // that is gone, so then the frames wait for the next binding.
        if has_lost_device || wire.is_some_and(|wire| !wire.is_up() && self.queues.is_quarantined_for(wire)) {
            self.queues.end_quarantine();
        }

        self.bind_and_log(name, wire);
    }

    /// Binds the queues if that can be done. The same trouble is logged only once in a row.
    fn bind_and_log(&mut self, name: &str, wire: Option<WireDevice<'_>>) {
        let trouble = match wire {
            None => "is gone".to_owned(),
            Some(wire) if !wire.is_up() => "is down".to_owned(),
            Some(wire) => match self.bind(wire) {
                Err(error) => format!("refuses XDP ({error:#})"),
                Ok(()) => {
                    let backend = self.backend();
                    info!(event = "backend", %backend, "backend {backend}: {}", self.reason);
                    return;
                }
            },
        };

        let reason = waiting_for(name, &trouble);
        if reason != self.reason {
            let backend = self.backend();
            warn!(event = "backend", %backend, "backend {backend}: {reason}");
            self.reason = reason;
        }
    }

    fn bind(&mut self, wire: WireDevice<'_>) -> Result<()> {
        self.program.attach(wire)?;
        self.described = None;
        self.reason = self.queues.bind(&mut self.program, wire)?;
        Ok(())
    }

    /// Describes the device to the packet threads, if it has changed or has just had its queues bound.
    pub(super) fn follow_device(&mut self, addresses: &ServedAddresses) {
        // The kernel refuses the question if it has no IPsec.
        let has_ipsec = filters::ipsec_policies().is_ok_and(|count| count > 0);
        let ethernet = WireDevice::of(addresses).and_then(|wire| wire.ethernet(self.checksum_offload, has_ipsec));
        if ethernet != self.described {
            self.described = ethernet;
            self.threads.set_ethernet(ethernet);
            // Leases may have been given or refused on what the threads knew before.
            self.threads.end_leases_of(Affected::all());
        }
    }

    /// Frees the queues with no loss of packets, and binds none until [`reclaim_queues`](Self::reclaim_queues).
    pub(super) fn release_queues(&mut self) {
        self.is_released = true;
        if self.queues.is_bound() {
            self.queues.drain_and_unbind(&mut self.program);
            self.reason = "another router is taking over".to_owned();
        }
    }

    /// Lets the next [`follow_queues`](Self::follow_queues) bind the queues again.
    pub(super) fn reclaim_queues(&mut self) {
        self.is_released = false;
    }
}

fn waiting_for(name: &str, trouble: &str) -> String {
    format!("{name} {trouble}, and XDP resumes by itself when it can")
}
