//! Keeping the fast path up, whatever becomes of the devices.
//!
//! When a device or its queues change, its sockets are closed and new ones bound. Nodes and sessions do not notice:
//! meanwhile the XDP program passes their packets to the companion sockets, and replies leave through those too.

use anyhow::{Result, anyhow};
use net64_abi::xdp::{MAX_WIRES, Wiring};
use net64_engine::{Affected, Counters, Ethernet, LastFrame};
use net64_userspace::interface::{Interface, Stack};
use net64_userspace::query::filters;
use net64_userspace::udp::Spread;
use tracing::{info, warn};

use super::BackendInUse;
use super::fallback::Fallback;
use super::self_check::Reading;
use super::xdp_program::{StartedProgram, XdpProgram};
use super::xdp_queues::{QueueSetup, SETTLING_TIME, Wire, XdpQueues};
use crate::config::{BackendChoice, Queues};
use crate::protocol::status::Backend;
use crate::threads::Threads;

/// The XDP program and its queues.
pub(crate) struct XdpPath<'a> {
    program: XdpProgram,
    queues: XdpQueues<'a>,
    fallback: Fallback,
    /// The interface as `--iface` has it.
    name: String,
    /// The interface as the queues were last made to match it.
    stack: Option<Stack>,
    /// What the packet threads have been told of the interface.
    described: Option<Ethernet>,
    /// What keeps some or all queues from being bound.
    obstacle: Option<String>,
    /// Whether the queues have been left to a router that is taking over.
    is_released: bool,
    threads: &'a Threads,
}

/// What can be asked.
impl<'a> XdpPath<'a> {
    pub(crate) fn new(
        StartedProgram { program, queues }: StartedProgram,
        setup: QueueSetup<'a>,
        name: String,
        choice: BackendChoice,
        threads: &'a Threads,
    ) -> Self {
        Self {
            fallback: Fallback::new(choice, program.native_fault()),
            program,
            queues: XdpQueues::new(setup, queues, threads),
            name,
            stack: None,
            described: None,
            obstacle: None,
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

    /// Returns the queues that have sockets, unless there are none.
    pub(super) fn bound_queues(&self) -> Option<Queues> {
        self.queues.slowest().map(|_| self.queues.shape())
    }

    /// Returns what carries packets. While no queues are bound, the companion sockets do.
    pub(super) fn backend(&self) -> BackendInUse {
        let waiting =
            self.obstacle.as_ref().map(|obstacle| format!("{obstacle}, and XDP resumes by itself when it can"));
        let (backend, reason) = match (self.queues.slowest(), waiting) {
            (Some(binding), None) => (binding.backend, binding.reason.clone()),
            (Some(binding), Some(waiting)) => (binding.backend, format!("{}; {waiting}", binding.reason)),
            (None, _) if self.is_released => (Backend::Socket, "another router is taking over".to_owned()),
            (None, waiting) => (Backend::Socket, waiting.or(self.fault().map(str::to_owned)).unwrap_or_default()),
        };
        BackendInUse { backend, reason }
    }

    /// Returns what the router's check of itself has found wrong.
    pub(super) fn fault(&self) -> Option<&str> {
        self.fallback.fault()
    }

    /// Returns how a port's sockets must divide its packets for each to reach the loop of its queue.
    ///
    /// veth records no queue in a packet, and in native mode receives on the one that the sender's kernel picked by the
    /// packet's hash.
    pub(super) fn spread(&self, stack: Option<&Stack>) -> Spread {
        let wire = stack.filter(|_| self.program.why_not_native().is_none()).and_then(|stack| stack.wires.first());
        let hashed_queues = wire.filter(|wire| wire.kind.as_deref() == Some("veth")).map(Interface::rx_queues);
        Spread { sockets: self.threads.loop_count() as u32, hashed_queues }
    }
}

/// Following the devices.
impl XdpPath<'_> {
    /// Binds the queues at start-up, when a failure means that XDP cannot be had. A device that is down, or that has another
    /// program, is no failure.
    pub(super) fn start(&mut self, stack: Option<&Stack>) -> Result<()> {
        self.stack = stack.cloned();
        // The program may be a running router's, whose links must stay as they are.
        let attached = if self.program.is_attached() { Ok(()) } else { self.attach() };
        self.match_queues()?;
        self.note_obstacle(attached);
        Ok(())
    }

    /// Makes the program and the queues match the interface as it is now, and logs any change of the backend.
    pub(super) fn follow(&mut self, stack: Option<&Stack>) {
        if self.is_released {
            return;
        }
        let before = self.backend();
        let old = std::mem::replace(&mut self.stack, stack.cloned());
        if let Some((old, new)) = old.as_ref().zip(stack) {
            self.retry_faster_modes(old, new);
        }
        // By now a device that left the stack at an earlier check has long been closed.
        let device_in =
            |stack: Option<&Stack>, ifindex| stack?.wires.iter().find(|wire| wire.index == ifindex).cloned();
        self.queues.release_quarantine(|ifindex| device_in(old.as_ref(), ifindex).is_none());

        let attached = self.attach();
        let matched = self.match_queues();
        self.queues.release_quarantine(|ifindex| device_in(stack, ifindex).is_some_and(|device| !device.up));
        self.note_obstacle(attached.and(matched));

        let BackendInUse { backend, reason } = self.backend();
        match (backend, &reason) == (before.backend, &before.reason) {
            true => {}
            false if self.obstacle.is_some() => warn!(event = "backend", %backend, "backend {backend}: {reason}"),
            false => info!(event = "backend", %backend, "backend {backend}: {reason}"),
        }
    }

    /// Starts again from the fastest mode if the interface has come up, has been replaced, or has a smaller MTU. Trying at
    /// other times would take the link down for nothing.
    fn retry_faster_modes(&mut self, old: &Stack, new: &Stack) {
        let has_changed = new.top.mtu < old.top.mtu || new.top.index != old.top.index || (new.top.up && !old.top.up);
        let is_fastest = self.queues.slowest().is_some_and(|binding| binding.backend == Backend::XdpZerocopy);
        if (has_changed && !is_fastest) || (old.why_not_native.is_some() && new.why_not_native.is_none()) {
            self.fallback.lift();
            self.unbind_except(&[]);
            if self.program.why_not_native().is_some() && new.why_not_native.is_none() {
                self.program.detach();
            }
        }
    }

    fn attach(&mut self) -> Result<()> {
        let Some(stack) = &self.stack else {
            self.program.detach();
            return Ok(());
        };
        self.program.attach(stack, self.fallback.against(Backend::XdpCopy))
    }

    /// Returns the devices that should have sockets.
    fn devices(&self) -> Vec<Interface> {
        self.stack.as_ref().map_or(&[][..], |stack| self.program.wires_of(stack)).to_vec()
    }

    /// Closes the sockets that no longer suit their devices, and binds those that are missing.
    fn match_queues(&mut self) -> Result<()> {
        let devices = self.devices();
        let device_of = |wire: &Wire| devices.iter().find(|device| device.index == wire.ifindex);
        let queues = if devices.is_empty() { self.queues.shape() } else { Queues::of(&devices) };
        self.describe();

        let has_room = self.queues.has_room_for(queues);
        let suits = |(number, wire): &(u8, &Wire)| {
            let device = device_of(wire).filter(|_| has_room && !self.threads.has_lost_device(*number));
            device.zip(wire.binding.as_ref()).is_some_and(|(device, binding)| {
                binding.suits(device, &self.program) && !(device.is_idle_member && self.holds_up_replies(*number))
            })
        };
        let kept: Vec<_> = self.queues.wires().filter(suits).map(|(number, _)| number).collect();
        self.unbind_except(&kept);
        self.queues.number(&devices, queues)?;
        self.describe();

        let mut outcome = Ok(());
        let unbound = self.queues.wires().filter(|(_, wire)| wire.binding.is_none());
        for (number, device) in Vec::from_iter(unbound.filter_map(|(number, wire)| Some((number, device_of(wire)?)))) {
            // Binding can take a link down, so a bond's member waits until it has one, and is not bound over and over.
            let is_ready = if device.is_idle_member { device.running } else { device.up };
            if is_ready && self.program.is_on(device) && self.fallback.against(Backend::XdpGeneric).is_none() {
                let why_copy = self.fallback.against(Backend::XdpZerocopy);
                outcome = outcome.and(self.queues.bind(number, device, &mut self.program, why_copy));
                self.fallback.restart_check();
            }
        }
        self.describe();
        outcome
    }

    /// Returns whether a wire that is no longer sent on still has frames. Nodes get their frames back in order, so those
    /// would hold up the replies on every wire.
    fn holds_up_replies(&self, wire: u8) -> bool {
        self.threads.has_frames_on(wire) && {
            std::thread::sleep(SETTLING_TIME);
            self.threads.has_frames_on(wire)
        }
    }

    /// Moves the traffic of all wires but the `kept` to the companion sockets, and frees their queues. Nothing is lost.
    fn unbind_except(&mut self, kept: &[u8]) {
        let chosen = (0..MAX_WIRES as u8).filter(|number| !kept.contains(number));
        let withdrawn: Vec<_> = chosen.filter_map(|number| self.queues.withdraw(number, &mut self.program)).collect();
        if !withdrawn.is_empty() {
            self.describe();
            self.queues.close(withdrawn);
            self.fallback.restart_check();
        }
    }

    /// Records why not every device is served. `outcome` is that of attaching and binding.
    fn note_obstacle(&mut self, outcome: Result<()>) {
        let trouble = match (&self.stack, outcome) {
            (None, _) => Err(anyhow!("is gone")),
            (Some(stack), _) if !stack.top.up && self.queues.slowest().is_none() => Err(anyhow!("is down")),
            (_, Err(error)) => Err(anyhow!("refuses XDP ({error:#})")),
            _ if self.queues.slowest().is_none() && self.fault().is_none() => Err(anyhow!("has no device that is up")),
            _ => Ok(()),
        };
        self.obstacle = trouble.err().map(|trouble| format!("{} {trouble}", self.name));
    }

    /// Tells the program and the packet threads which devices carry the interface's frames now.
    fn describe(&mut self) {
        let devices = self.devices();
        let is_native = self.program.why_not_native().is_none();
        let vlan = self.stack.as_ref().filter(|_| is_native).map_or(0, |stack| stack.vlan);
        let mut wiring = Wiring { vlan: vlan.into(), ..Wiring::default() };
        let mut wires = wiring.devices;
        for (number, wire) in self.queues.wires() {
            if devices.iter().any(|device| device.index == wire.ifindex && !device.is_idle_member) {
                wiring.devices[usize::from(number)] = wire.ifindex;
                wires[usize::from(number)] = if wire.binding.is_some() { wire.ifindex } else { 0 };
            }
        }
        if devices.iter().any(|device| device.controller.is_some()) {
            wiring.queues_per_wire = self.queues.shape().receiving;
        }
        if let Err(error) = self.program.set_wiring(wiring) {
            warn!("{error}");
        }

        let top = self.stack.as_ref().map(|stack| &stack.top).filter(|_| self.program.is_attached());
        let ethernet = top.and_then(|top| {
            // The kernel refuses the question if it has no IPsec.
            let has_ipsec = filters::ipsec_policies().is_ok_and(|count| count > 0);
            let last_frame = last_frame_on(&devices);
            Some(Ethernet { interface: top.index, wires, vlan, mac: top.mac?, mtu: top.mtu, last_frame, has_ipsec })
        });
        if ethernet != self.described {
            self.described = ethernet;
            self.threads.set_ethernet(ethernet);
            // Leases may have been given or refused on what the threads knew before.
            self.threads.end_leases_of(Affected::all());
        }
    }
}

/// Returns which of a reply's frames is the last that the kernel shows on these wires.
fn last_frame_on(wires: &[Interface]) -> LastFrame {
    let last_frame = |wire: &Interface| match wire.kind.as_deref() {
        Some("bridge" | "bond" | "team" | "vlan" | "macvlan") => LastFrame::AtLowerDevice,
        None | Some("veth") if wire.stamps_sent_frames() => LastFrame::AtDriver,
        _ => LastFrame::AtDevice,
    };
    let mut all = wires.iter().map(last_frame);
    all.next().filter(|&first| all.all(|other| other == first)).unwrap_or(LastFrame::AtDevice)
}

/// The check of itself, and takeovers.
impl XdpPath<'_> {
    /// Checks that the fast path does its job, and returns whether it must [follow](Self::follow) the devices again, in a
    /// slower mode. Call it about once a second, with the packet threads' `counters`.
    pub(super) fn review(&mut self, counters: &Counters) -> bool {
        let Some(backend) = self.queues.slowest().map(|binding| binding.backend) else { return false };
        let reading = Reading {
            counters: counters.clone(),
            unreadable: self.program.unreadable_frames(),
            missing: self.threads.audit_receiving(),
            is_stuck: self.threads.audit_sending(),
            needs_tags: self.described.is_some_and(|ethernet| ethernet.vlan != 0),
            has_carrier: self.stack.as_ref().is_some_and(|stack| stack.top.running),
        };
        let is_ruled_out = self.fallback.review(backend, reading);
        if is_ruled_out {
            self.unbind_except(&[]);
        }
        is_ruled_out
    }

    /// Frees the queues with no loss of packets, and binds none until [`reclaim_queues`](Self::reclaim_queues).
    pub(super) fn release_queues(&mut self) {
        self.is_released = true;
        self.unbind_except(&[]);
    }

    /// Lets the next [`follow`](Self::follow) bind the queues again.
    pub(super) fn reclaim_queues(&mut self) {
        self.is_released = false;
    }
}
