//! All that the router sets up in the kernel to get packets in and out: addresses, ports, and XDP.
//!
//! The *interface* is the device that `--iface` names: it has the served addresses, and the kernel routes replies to it. Its
//! *wires* are the devices whose queues carry the frames, and they have the XDP program and the AF_XDP sockets. A NIC is its
//! own wire. A VLAN's is its parent, and a bond's are its members.

mod addresses;
mod fallback;
mod host_monitor;
mod port_history;
mod port_table;
mod self_check;
mod send_room;
mod xdp_path;
mod xdp_program;
mod xdp_queues;

use std::num::NonZeroU16;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use addresses::ServedAddresses;
use anyhow::Result;
use host_monitor::HostMonitor;
use net64_abi::guard::Refusal;
use net64_abi::xdp::EVERY_PORT;
use net64_engine::{Affected, Counters, Engine, Rules};
pub(crate) use port_history::PortHistory;
pub(crate) use port_table::PortTable;
use send_room::SendRoom;
use tracing::{info, warn};
pub(crate) use xdp_path::XdpPath;
pub(crate) use xdp_program::{LinkOffer, RuleChange, SharedLink, StartedProgram, XdpProgram};
pub(crate) use xdp_queues::QueueSetup;

use crate::config::{Cidr, Config, Footprint, Listing};
use crate::port::Port;
use crate::protocol::status::Backend;
use crate::sys::PollSet;
use crate::threads::Threads;

/// What carries packets, and why.
#[derive(Clone)]
pub(crate) struct BackendInUse {
    pub(crate) backend: Backend,
    pub(crate) reason: String,
}

pub(crate) struct Datapath<'a> {
    /// The fast path, if the router has one. It is dropped first, so that traffic is the kernel's again before the ports'
    /// sockets close.
    xdp: Option<XdpPath<'a>>,
    /// What carries packets if there is no `xdp`.
    kernel_backend: BackendInUse,
    addresses: ServedAddresses,
    /// There is a monitor only if an interface was named.
    monitor: Option<HostMonitor>,
    ports: PortTable<'a>,
    history: PortHistory,
    send_room: SendRoom,
    engine: &'a Engine,
    threads: &'a Threads,
}

/// Starting, and what can be asked.
impl<'a> Datapath<'a> {
    pub(crate) fn new(
        addresses: ServedAddresses,
        xdp: Option<XdpPath<'a>>,
        kernel_backend: BackendInUse,
        engine: &'a Engine,
        threads: &'a Threads,
    ) -> Self {
        let ports =
            PortTable::new(addresses.socket_plan(xdp.as_ref().map(|xdp| xdp.spread(addresses.stack()))), threads);
        Self {
            xdp,
            kernel_backend,
            addresses,
            monitor: None,
            ports,
            history: PortHistory::default(),
            send_room: SendRoom::new(),
            engine,
            threads,
        }
    }

    /// Binds the queues if the router has XDP, and starts following the host. An error means that this backend cannot be
    /// had.
    pub(crate) fn start(&mut self, config: &Config) -> Result<()> {
        if let Some(xdp) = &mut self.xdp {
            xdp.start(self.addresses.stack())?;
        }
        self.monitor = config.iface.clone().map(|name| HostMonitor::new(name, self.has_xdp())).transpose()?;
        Ok(())
    }

    pub(crate) fn addresses(&self) -> &ServedAddresses {
        &self.addresses
    }

    fn has_xdp(&self) -> bool {
        self.xdp.is_some()
    }

    /// Returns what carries packets at this moment.
    pub(crate) fn backend(&self) -> BackendInUse {
        match &self.xdp {
            Some(xdp) => xdp.backend(),
            None => self.kernel_backend.clone(),
        }
    }

    /// Returns what the router's check of its fast path has found wrong.
    pub(crate) fn fast_path_fault(&self) -> Option<&str> {
        self.xdp.as_ref()?.fault()
    }

    /// Returns the memory that the router takes with the queues that it has now.
    pub(crate) fn footprint(&self) -> Footprint {
        Footprint::of(self.engine.layout(), self.xdp.as_ref().and_then(XdpPath::bound_queues))
    }

    /// Returns how many packets the XDP program has dropped for this reason.
    pub(crate) fn dropped_by_xdp(&self, reason: Refusal) -> u64 {
        self.xdp.as_ref().map_or(0, |xdp| xdp.program().drops(reason))
    }

    /// Returns how many of a port's packets the XDP program and the kernel's sockets have dropped.
    pub(crate) fn dropped_before_loops(&self, port: u16) -> u64 {
        self.history.drops_at(port) + self.dropped_since_served(port)
    }

    fn dropped_since_served(&self, number: u16) -> u64 {
        let at_sockets: u64 =
            self.ports.get(number).map_or(0, |port| port.sockets().map(|socket| socket.drops()).sum());
        at_sockets + self.xdp.as_ref().map_or(0, |xdp| xdp.program().drops_at(number))
    }

    pub(crate) fn history(&self) -> &PortHistory {
        &self.history
    }

    pub(crate) fn history_mut(&mut self) -> &mut PortHistory {
        &mut self.history
    }
}

/// Which packets are taken.
impl<'a> Datapath<'a> {
    pub(crate) fn ports(&self) -> &PortTable<'a> {
        &self.ports
    }

    pub(crate) fn ports_mut(&mut self) -> &mut PortTable<'a> {
        &mut self.ports
    }

    /// Starts taking a port's packets, or changes the sockets by which they are taken. Even after an error,
    /// [`release_port`](Self::release_port) undoes it.
    pub(crate) fn serve_port(&mut self, port: Arc<Port>) -> Result<()> {
        let number = port.number();
        if self.ports.is_served(number) {
            self.ports.replace(port);
            return Ok(());
        }

        self.ports.add(port)?;
        if let Some(xdp) = &mut self.xdp {
            xdp.program_mut().set_port(number, true)?;
        }
        Ok(())
    }

    /// Gives a port back to the kernel, if it is served.
    pub(crate) fn release_port(&mut self, number: u16) {
        if !self.ports.is_served(number) {
            return;
        }

        self.history.add_drops(number, self.dropped_since_served(number));
        if let Some(xdp) = &mut self.xdp
            && let Err(error) = xdp.program_mut().set_port(number, false)
        {
            warn!("XDP still takes the packets of port {number}: {error}");
        }
        self.ports.remove(number);
    }

    /// Changes the deny and allow lists, in the XDP program and in the loops alike. `all` are the rules after the
    /// changes. After an error, the old lists are still in force.
    pub(crate) fn change_rules(
        &mut self,
        changes: Vec<RuleChange>,
        all: impl Iterator<Item = (Cidr, Option<NonZeroU16>, Listing)>,
    ) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        if let Some(xdp) = &mut self.xdp {
            xdp.program_mut().change_rules(changes)?;
        }

        let mut all = all.peekable();
        self.engine.set_has_rules(all.peek().is_some());
        self.threads.set_rules(Rules::new(all.map(|(range, port, listing)| {
            (range.prefix(), range.prefix_bits(), port.map_or(EVERY_PORT, u16::from), listing.into())
        })));
        Ok(())
    }
}

/// Following the host.
impl Datapath<'_> {
    /// Has the control thread woken when [`follow_host`](Self::follow_host) or
    /// [`adjust_send_room`](Self::adjust_send_room) has work.
    pub(crate) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        self.send_room.watch(set);
        if let Some(monitor) = &self.monitor {
            monitor.watch(set);
        }
    }

    /// Gives the sockets more room if replies to absent neighbours have filled one, and takes it back afterwards. Call this
    /// after the control thread's bell was silenced.
    pub(crate) fn adjust_send_room(&mut self) {
        self.send_room.adjust(self.threads, &self.ports);
    }

    /// Hears of changes to the host's network, ends the leases that they concern, and checks the interface if that is due.
    pub(crate) fn follow_host(&mut self) {
        let Some(monitor) = &mut self.monitor else { return };
        let changes = monitor.take_changes(self.engine.session_counts().accepted);
        if self.xdp.is_some() {
            if changes.firewall {
                self.threads.hurry_leases();
            }
            let affected = Affected::new(changes.addresses, changes.next_hops).with_clients(&changes.clients);
            if !affected.is_empty() {
                self.threads.end_leases_of(affected);
            }
        }

        if monitor.is_check_due() {
            let name = monitor.name().to_owned();
            let start = Instant::now();
            let found = self.addresses.look_up_again(&name);
            monitor.note_check(start.elapsed());
            match found {
                Ok(addresses) => self.follow_interface(addresses),
                Err(error) => warn!("{error:#}"),
            }
        }
    }

    /// Checks that the fast path does its job, and falls back to a slower mode if that may help. Call it about once a
    /// second, with the packet threads' `counters`.
    pub(crate) fn review_fast_path(&mut self, counters: &Counters) {
        if self.xdp.as_mut().is_some_and(|xdp| xdp.review(counters)) {
            self.follow_interface(self.addresses.clone());
        }
    }

    /// Makes the router match the interface, which now has these addresses.
    fn follow_interface(&mut self, addresses: ServedAddresses) {
        let before = std::mem::replace(&mut self.addresses, addresses);
        if let Some(xdp) = &mut self.xdp {
            xdp.follow(self.addresses.stack());
        }
        self.follow_addresses();
        if before.ips() != self.addresses.ips() {
            info!("the addresses are now {:?}", self.addresses.ips());
        }

        if self.has_xdp() && before.are_reachable() != self.addresses.are_reachable() {
            // The kernel may now route replies by another device.
            self.threads.end_leases_of(Affected::all());
        }
    }

    fn follow_addresses(&mut self) {
        let plan = self.addresses.socket_plan(self.xdp.as_ref().map(|xdp| xdp.spread(self.addresses.stack())));
        if plan != *self.ports.plan() {
            for error in self.ports.move_to(plan) {
                warn!("{error}");
            }
        } else if !self.ports.served().all(|port| self.ports.is_whole(port)) {
            // Try again for the addresses that could not be bound. Their errors have been logged once already.
            self.ports.move_to(plan);
        }
    }
}

/// The steps of a takeover.
impl Datapath<'_> {
    /// Returns the XDP links for a router that takes over.
    pub(crate) fn offer_links(&self) -> Vec<(LinkOffer, BorrowedFd<'_>)> {
        self.xdp.as_ref().map(|xdp| xdp.program().offer_links()).unwrap_or_default()
    }

    /// Moves all traffic to the companion sockets, and leaves the queues to another router. Nothing is lost.
    pub(crate) fn release_queues(&mut self) {
        if let Some(xdp) = &mut self.xdp {
            xdp.release_queues();
        }
    }

    /// Binds the queues again soon, because the other router has failed.
    pub(crate) fn reclaim_queues(&mut self) {
        if let Some(xdp) = &mut self.xdp {
            xdp.reclaim_queues();
        }
        if let Some(monitor) = &mut self.monitor {
            monitor.request_check();
        }
    }

    /// Puts this router's XDP program in the links that it has taken over.
    pub(crate) fn replace_program(&mut self) {
        if let Some(xdp) = &mut self.xdp {
            xdp.program_mut().replace_program();
        }
    }

    /// Lets go of the XDP program. It stays attached only if the router that has taken over holds the links.
    pub(crate) fn leave_links(&mut self) {
        if let Some(mut xdp) = self.xdp.take() {
            xdp.program_mut().share_links();
        }
    }
}
