//! Which ports are served. A port is taken from the kernel when its first node comes, and given back with its last.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::{info, warn};

use crate::config::{Config, PortRange};
use crate::port::{Port, ProgramIps, SocketPlan};
use crate::threads::Threads;

/// For how long after its start a router tries a taken port again. A router that is killed while it uses io_uring keeps
/// its ports until the kernel has torn its rings down, some milliseconds after the process has gone.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// The ports whose kernel sockets the loops read. A port that is only bound is not in the table yet.
pub(crate) struct PortTable<'a> {
    served: BTreeMap<u16, Arc<Port>>,
    plan: SocketPlan,
    has_new_plan: bool,
    /// The addresses beyond the plan to which ports are bound, because their nodes have sent first from there.
    outbound: BTreeSet<SocketAddr>,
    /// The port last given to a node that asked for any.
    last_picked: u16,
    /// Until when a port that is taken may only be the last router's.
    retry_until: Instant,
    threads: &'a Threads,
}

impl<'a> PortTable<'a> {
    pub(super) fn new(plan: SocketPlan, threads: &'a Threads) -> Self {
        Self {
            served: BTreeMap::new(),
            plan,
            has_new_plan: false,
            outbound: BTreeSet::new(),
            last_picked: 0,
            retry_until: Instant::now() + PREDECESSOR_TIMEOUT,
            threads,
        }
    }

    pub(crate) fn served(&self) -> impl Iterator<Item = &Arc<Port>> {
        self.served.values()
    }

    pub(crate) fn is_served(&self, number: u16) -> bool {
        self.served.contains_key(&number)
    }

    pub(crate) fn get(&self, number: u16) -> Option<&Arc<Port>> {
        self.served.get(&number)
    }

    /// Returns a port with the sockets that a preloaded program on `ips` needs. It shares those that are served already.
    pub(crate) fn bind_over(&self, number: u16, ips: ProgramIps) -> Result<Arc<Port>> {
        let unbound = Port::unbound(number);
        let before = self.served.get(&number).map_or(&unbound, Arc::as_ref);
        let (port, mut errors) = before.for_program_on(ips).moved_to(&self.plan);
        // The program itself serves an address that came later, and could not be bound.
        match errors.pop() {
            Some(error) if !self.is_served(number) => Err(error),
            _ => Ok(Arc::new(port)),
        }
    }

    /// Gives a port that is served other sockets.
    pub(super) fn replace(&mut self, port: Arc<Port>) {
        if let Some(served) = self.served.get_mut(&port.number())
            && !served.sockets().map(Arc::as_ptr).eq(port.sockets().map(Arc::as_ptr))
        {
            replace(self.threads, served, port);
        }
    }

    /// Returns the port with this number if it is served, and otherwise binds it.
    pub(crate) fn get_or_bind(&self, number: u16) -> Result<Arc<Port>> {
        match self.served.get(&number) {
            Some(port) => Ok(port.clone()),
            None => self.with_retries(|| {
                // An address for sending first that has been taken meanwhile is no reason to go without the port.
                Ok(Port::bind(number, &self.plan)?.moved_to(&self.plan_of(number)).0)
            }),
        }
    }

    /// Binds any allowed port that is free, and that the node `may_have`. It goes round them, so that a new match does not
    /// get the late packets of the one just ended.
    pub(crate) fn bind_any(&mut self, config: &Config, may_have: impl Fn(u16) -> bool) -> Result<Arc<Port>> {
        let mut candidates: Vec<_> = config.allowed_ports().collect();
        if let Some(last) = candidates.iter().position(|&number| number == self.last_picked) {
            candidates.rotate_left(last + 1);
        }
        candidates.retain(|&number| may_have(number) && !self.is_served(number));

        let port = self.with_retries(|| {
            let first_free = candidates.iter().find_map(|&number| Port::bind(number, &self.plan).ok());
            first_free.with_context(|| {
                let allowed = PortRange::describe(&config.ports);
                format!("no port of {allowed} is free: start the router with a wider `--port` range")
            })
        })?;
        self.last_picked = port.number();
        Ok(port)
    }

    /// Binds a port that another router has handed over, and keeps its sockets as far as it has the addresses.
    pub(crate) fn bind_handed_over(&self, old: &Port, program_ips: ProgramIps) -> Result<Arc<Port>> {
        let (port, mut errors) = old.for_program_on(program_ips).moved_to(&self.plan_of(old.number()));
        // An address that the old router could not have either is no reason to stop.
        let keeps_all = old.sockets().all(|socket| socket.is_for_group() || port.is_bound_to(socket.address()));
        match errors.pop() {
            Some(error) if !keeps_all => Err(error),
            _ => Ok(Arc::new(port)),
        }
    }

    /// Has taken ports tried again for a while, because a router that has just been taken over still holds its own.
    pub(crate) fn expect_predecessor(&mut self) {
        self.retry_until = Instant::now() + PREDECESSOR_TIMEOUT;
    }

    /// Repeats an attempt to bind for as long as the router before this one may be what stands in its way.
    fn with_retries(&self, bind: impl Fn() -> Result<Port>) -> Result<Arc<Port>> {
        loop {
            let is_last = Instant::now() >= self.retry_until;
            match bind() {
                Err(_) if !is_last => std::thread::sleep(RETRY_INTERVAL),
                outcome => return outcome.map(Arc::new),
            }
        }
    }

    /// Starts reading a port. It is in the table even after an error.
    pub(super) fn add(&mut self, port: Arc<Port>) -> io::Result<()> {
        self.served.insert(port.number(), port.clone());
        self.threads.read_port(&port)
    }

    pub(super) fn remove(&mut self, number: u16) {
        self.served.remove(&number);
        self.outbound.retain(|address| address.port() != number);
        self.threads.stop_reading_port(number);
    }

    /// Leaves all datagrams in their sockets, and all sessions as they are. What has been read reaches its node.
    pub(crate) fn pause(&self) {
        for &number in self.served.keys() {
            self.threads.stop_reading_port(number);
        }
        self.threads.pause();
    }

    pub(crate) fn resume(&self) {
        self.threads.resume();
        for port in self.served.values() {
            read_or_warn(self.threads, port);
        }
    }

    /// Gives every served port the sockets of `plan`, and no other. Returns the errors of those that could not be bound.
    pub(super) fn move_to(&mut self, plan: SocketPlan) -> Vec<anyhow::Error> {
        self.has_new_plan |= plan != self.plan;
        self.plan = plan;

        let mut all_errors = Vec::new();
        for port in self.served.values_mut() {
            let (moved, errors) = port.moved_to(&self.plan);
            // A preloaded program has yet to let the router bind a new address.
            all_errors.extend(errors.into_iter().filter(|_| !moved.is_over_program()));

            replace(self.threads, port, moved.into());
        }
        all_errors
    }

    /// Binds a served port to another address of the host, from which one of its nodes wants to send first. Returns whether
    /// the port has gained that address.
    pub(crate) fn reach_out_from(&mut self, address: SocketAddr) -> bool {
        let number = address.port();
        let Some(port) = self.served.get(&number).cloned() else { return false };
        if port.is_bound_to(address) || !port.may_reach_out_from(address.ip()) {
            return false;
        }

        self.outbound.insert(address);
        let (mut moved, errors) = port.moved_to(&self.plan_of(number));
        let is_bound = moved.is_bound_to(address);
        if is_bound {
            info!("a node sends first from {address}, where only its peers' answers are let in");
        } else {
            self.outbound.remove(&address);
            if moved.note_refusal(address.ip()) {
                errors.iter().for_each(|error| warn!("a node cannot send first to other hosts: {error}"));
            }
        }
        replace(self.threads, self.served.entry(number).or_insert(port), moved.into());
        is_bound
    }

    /// Returns the addresses to which ports are bound only for sending first.
    pub(crate) fn outbound(&self) -> &BTreeSet<SocketAddr> {
        &self.outbound
    }

    /// Has ports that are bound from now on get the addresses from which they sent first under an earlier router.
    pub(crate) fn restore_outbound(&mut self, addresses: BTreeSet<SocketAddr>) {
        if self.plan.reaches_out {
            self.outbound = addresses;
        }
    }

    /// Returns the plan with the addresses from which this port sends first.
    fn plan_of(&self, number: u16) -> SocketPlan {
        let mut plan = self.plan.clone();
        plan.addresses.extend(self.outbound.iter().filter(|address| address.port() == number));
        plan
    }

    pub(super) fn plan(&self) -> &SocketPlan {
        &self.plan
    }

    /// Returns whether the plan has changed since this was last called.
    pub(crate) fn take_change_of_plan(&mut self) -> bool {
        std::mem::take(&mut self.has_new_plan)
    }

    /// Returns whether a port has a socket on every address that it should. If not, another program has one of those.
    pub(crate) fn is_whole(&self, port: &Port) -> bool {
        port.is_fully_bound(&self.plan)
    }
}

/// Has the packet threads use a port's new sockets. The old port is dropped last, so that its sockets are closed on this thread.
fn replace(threads: &Threads, port: &mut Arc<Port>, moved: Arc<Port>) {
    threads.replace_sending_port(&moved);
    read_or_warn(threads, &moved);
    *port = moved;
}

fn read_or_warn(threads: &Threads, port: &Port) {
    if let Err(error) = threads.read_port(port) {
        warn!("cannot read the sockets of port {}: {error}", port.number());
    }
}
