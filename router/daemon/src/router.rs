//! The changes that span nodes, ports, lists and the state files.
//!
//! Each part guards its own state. This module keeps them in step: a port is served for exactly as long as a node has it,
//! and every change that the next router must know of is saved.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_abi::address::Address;
use net64_abi::lane::RestoredSession;
use net64_abi::packet::Ip;
use net64_abi::preload::Served;
use net64_abi::routing::Routing;
use net64_attach::handshake::{self, Claim, NodeRequest};
use net64_attach::umem::Umem;
use net64_engine::{Engine, NodeSlot};
use rustix::event::PollFlags;
use tracing::warn;

use crate::claims::PortClaim;
use crate::config::{Config, LiveConfig};
use crate::datapath::Datapath;
use crate::lists::{AccessLists, Adoption, StateFolder};
use crate::node_requests::{NodeRequests, Round};
use crate::nodes::{Leftover, Node, NodeRegistry, log_node};
use crate::port::Port;
use crate::protocol::lists::{Change, ChangeRequest, Changed};
use crate::state::{Bindings, NodeRecord, OwnedKey, SavedState, StateFiles};
use crate::sys::{Caller, PollSet, user_of_process};
use crate::threads::Threads;
use crate::users::Users;

/// How often a router that has been taken over checks whether its nodes have moved to the new one.
const MOVE_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How long a new node waits for the slot, the port or the memory of one that has just ended. A dying process closes its
/// connection a moment before its last mapping goes.
const ROOM_TIMEOUT: Duration = Duration::from_millis(250);

/// How often the router looks for room for a node that waits.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// A new node that has said hello, and has yet to be answered.
struct Applicant {
    caller: Caller,
    request: NodeRequest,
    /// Until when it may wait for room.
    deadline: Instant,
}

/// What start-up has made, and what lasts as long as the router.
#[derive(Clone, Copy)]
pub(crate) struct Resources<'a> {
    /// When the router started, since 1970.
    pub(crate) started: Duration,
    pub(crate) engine: &'a Engine,
    pub(crate) umem: &'a Umem,
    pub(crate) threads: &'a Threads,
    pub(crate) files: &'a StateFiles,
    pub(crate) hash_key: [u64; 7],
}

pub(crate) struct Router<'a> {
    /// Dropped first, so that traffic is the kernel's again before the nodes find their router gone.
    datapath: Datapath<'a>,
    nodes: NodeRegistry<'a>,
    requests: NodeRequests,
    lists: AccessLists,
    config: LiveConfig,
    users: Users,
    /// The new nodes that wait for room, oldest first.
    applicants: Vec<Applicant>,
    resources: Resources<'a>,
}

/// The parts.
impl<'a> Router<'a> {
    pub(crate) fn new(
        config: &Config,
        users: Users,
        state_folder: StateFolder,
        mut datapath: Datapath<'a>,
        resources: Resources<'a>,
    ) -> Result<Self> {
        let Resources { engine, umem, threads, files, .. } = resources;
        let nodes = NodeRegistry::new(engine, umem, files.presence(), threads)?;
        let lists = AccessLists::new(&config.lists, state_folder, &mut datapath)?;
        let config = LiveConfig::new(config);
        Ok(Self {
            datapath,
            nodes,
            requests: NodeRequests::new(),
            lists,
            config,
            users,
            applicants: Vec::new(),
            resources,
        })
    }

    pub(crate) fn resources(&self) -> Resources<'a> {
        self.resources
    }

    pub(crate) fn config(&self) -> &LiveConfig {
        &self.config
    }

    pub(crate) fn users(&self) -> &Users {
        &self.users
    }

    pub(crate) fn nodes(&self) -> &NodeRegistry<'a> {
        &self.nodes
    }

    pub(crate) fn lists(&self) -> &AccessLists {
        &self.lists
    }

    pub(crate) fn datapath(&self) -> &Datapath<'a> {
        &self.datapath
    }

    pub(crate) fn datapath_mut(&mut self) -> &mut Datapath<'a> {
        &mut self.datapath
    }

    /// Has the control thread woken when [`catch_up`](Self::catch_up) has work.
    pub(crate) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        set.wake_on(self.resources.threads.control_bell().as_fd(), PollFlags::IN);
        self.nodes.watch(set);
        self.datapath.watch(set);
        self.lists.watch(set);
        if !self.applicants.is_empty() {
            set.wake_by(Instant::now() + ROOM_POLL_INTERVAL);
        }
    }

    /// Has the control thread woken when [`serve_requests`](Self::serve_requests) has work.
    pub(crate) fn watch_requests<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        self.requests.watch(&self.nodes, set);
    }

    /// Does what attached nodes ask for. Not to be called during a takeover, or the next router might miss a change.
    pub(crate) fn serve_requests(&mut self) -> Result<()> {
        let start = Instant::now();
        let Round { mut drains, faulty, has_changed_keys } = self.requests.read(&self.nodes)?;
        drains.retain(|&(slot, draining)| self.nodes.get(slot).is_some_and(|node| node.record().draining != draining));
        if !drains.is_empty() {
            self.drain(drains);
        } else if has_changed_keys {
            self.save();
        }
        self.requests.finish(&self.nodes, start);
        self.detach(faulty, "it sent what no correct node sends");
        Ok(())
    }

    /// Looks how the nodes are doing. Call it about once a second.
    pub(crate) fn review_nodes(&mut self) {
        self.nodes.iter().for_each(Node::count_silence);
        self.nodes.update_standings();
    }

    /// Deals with all that has happened to the network, the lists and the nodes.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        self.datapath.follow_host();
        if self.datapath.ports_mut().take_change_of_plan() {
            self.ask_for_rebinds();
        }
        self.lists.expire(&mut self.datapath);
        self.detach_faulty_nodes();
        self.detach_superseded_nodes();
        self.bind_wanted_addresses();
        self.datapath.adjust_send_room();
        self.remove_ended_nodes()?;
        self.nodes.reclaim_slots();
        for applicant in std::mem::take(&mut self.applicants) {
            self.consider(applicant);
        }
        Ok(())
    }
}

/// Nodes come and go.
impl<'a> Router<'a> {
    /// Reads a node's hello, and either welcomes the node or tells it why not.
    pub(crate) fn answer_node(&mut self, caller: Caller) {
        let request = match handshake::read_request(caller.socket.as_fd()) {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(error) => return refuse(&caller, &error),
        };
        match self.nodes.awaited_with(request.ticket, caller.user, &self.users) {
            Some(slot) => self.welcome_back(slot, &caller).unwrap_or_else(|error| refuse(&caller, &error)),
            None => self.consider(Applicant { caller, request, deadline: Instant::now() + ROOM_TIMEOUT }),
        }
    }

    fn welcome_back(&mut self, slot: NodeSlot, caller: &Caller) -> Result<()> {
        self.nodes.settle_tenant(slot, self.users.tenant_of(caller.user));
        let node = self.nodes.welcome(slot, caller, self.routing_for(caller))?;
        log_node!(info, "node_back", node, "is back");
        self.save();
        Ok(())
    }

    /// Does what a caller asks, refuses it, or has it wait for what a node that has left is about to give back.
    fn consider(&mut self, applicant: Applicant) {
        let Applicant { caller, request, deadline } = &applicant;
        let may_wait = Instant::now() < *deadline;
        let bindings = Bindings::new(&request.bindings);
        if may_wait && bindings.ports().into_iter().any(|port| self.nodes.is_draining_on(port)) {
            return self.applicants.push(applicant);
        }

        let outcome = match request.claim {
            Claim::Ask => return self.answer_question(caller, request, &bindings),
            Claim::Rebind => {
                let mut claim = self.claim(caller.user, request);
                let ports = claim.grant();
                let is_whole = ports.as_ref().is_ok_and(|ports| ports.iter().all(|port| claim.ports.is_whole(port)));
                // The port's other processes may be about to let the router bind it too.
                if !is_whole && may_wait && claim.is_shared() {
                    return self.applicants.push(applicant);
                }
                ports.and_then(|ports| self.rebind(caller, request, bindings, ports))
            }
            Claim::Pool | Claim::Own | Claim::Preloaded => match self.room_for(caller.user, request) {
                Err(_) if may_wait && self.nodes.expects_room_for(caller.user) => {
                    return self.applicants.push(applicant);
                }
                room => room.and_then(|(slot, ports)| self.attach(caller, request.clone(), slot, ports)),
            },
        };
        outcome.unwrap_or_else(|error| refuse(caller, &error));
    }

    /// Finds a slot for a new node, and the ports that are to be served for it.
    fn room_for(&mut self, user: u32, request: &NodeRequest) -> Result<(NodeSlot, Vec<Arc<Port>>)> {
        let ports = self.claim(user, request).grant()?;
        Ok((self.nodes.find_slot(user, &self.users)?, ports))
    }

    fn attach(&mut self, caller: &Caller, request: NodeRequest, slot: NodeSlot, ports: Vec<Arc<Port>>) -> Result<()> {
        let lowest_bound = request.bindings.iter().map(|binding| binding.port).min();
        let port = lowest_bound.or(ports.first().map(|port| port.number())).context("it has no port")?;
        let tenant = self.users.tenant_of(caller.user);
        let record = self.nodes.new_record(slot, request, self.config.initial().policy.host, port, caller, tenant)?;
        let outcome = self.start_serving(record, ports, caller);
        if outcome.is_err() {
            self.remove_nodes(&[slot]);
        }
        outcome
    }

    fn claim<'r>(&'r mut self, user: u32, request: &'r NodeRequest) -> PortClaim<'r, 'a> {
        let Self { config, users, nodes, datapath, .. } = self;
        PortClaim { request, user, config, users, nodes, ports: datapath.ports_mut() }
    }

    /// Returns what a node is told of the router's addresses.
    fn routing_for(&self, caller: &Caller) -> Routing {
        let addresses = self.datapath.addresses();
        Routing {
            ipv4: addresses.sources(true),
            ipv6: addresses.sources(false),
            shares_network: caller.shares_network(),
        }
    }

    /// Serves a new node. The node is told last: when its `attach` returns, it is served, and would outlive a crash.
    fn start_serving(&mut self, record: NodeRecord, ports: Vec<Arc<Port>>, caller: &Caller) -> Result<()> {
        let NodeRecord { port, is_trial, .. } = record;
        let slot = record.slot();
        self.prepare_node(record, ports.clone(), Vec::new())?;
        if !is_trial {
            self.drain_trials_on(port);
        }
        self.save();
        for port in ports {
            self.serve_port(port)?;
        }
        let node = self.nodes.welcome(slot, caller, self.routing_for(caller))?;

        let verb = match node.record() {
            record if record.is_preloaded() => "has bound",
            record if record.pool && record.rank > 0 => "has taken over from its namesakes in the pool on",
            record if record.pool => "joined the pool on",
            record if record.rank > 0 => "has taken over",
            _ => "owns",
        };
        let isolated = if node.is_isolated() { ", and is isolated" } else { "" };
        log_node!(info, "node_attached", node, "{verb} port {}{isolated}", node.record().port);
        Ok(())
    }

    fn serve_port(&mut self, port: Arc<Port>) -> Result<()> {
        self.resources.threads.set_port_rate(port.number(), self.config.pool_on(port.number()).session_rate);
        self.datapath.serve_port(port)
    }

    /// Leaves a port's new players to the game that has just joined its pool.
    fn drain_trials_on(&mut self, port: u16) {
        let makes_way =
            |record: &NodeRecord| record.port == port && record.pool && record.only_with_trials && !record.draining;
        let mut slots = Vec::new();
        for node in self.nodes.iter().filter(|node| makes_way(node.record())) {
            log_node!(info, "node_draining", node, "is draining, because a game has joined its pool");
            slots.push(node.record().slot());
        }
        for slot in slots {
            self.nodes.set_draining(slot, true);
            self.nodes.update_standings();
        }
    }

    /// Binds ports to the addresses from which their nodes want to send first. Returns whether any gained an address.
    fn bind_wanted_addresses(&mut self) -> bool {
        let mut has_bound = false;
        for address in self.resources.threads.take_wanted_addresses() {
            has_bound |= self.datapath.ports_mut().reach_out_from(address);
        }
        if has_bound {
            self.save();
        }
        has_bound
    }

    fn remove_ended_nodes(&mut self) -> Result<()> {
        let ended = self.nodes.ended()?;
        // A node's last datagrams may need addresses that its port does not have yet.
        while !ended.is_empty() {
            self.resources.threads.run_commands(&ended);
            if !self.bind_wanted_addresses() {
                break;
            }
        }
        for node in ended.iter().filter_map(|&slot| self.nodes.get(slot)) {
            log_node!(info, "node_left", node, "left");
        }
        self.remove_nodes(&ended);
        Ok(())
    }

    /// Detaches the running nodes that have harmed the router.
    fn detach_faulty_nodes(&mut self) {
        let tampering = self.nodes.take_tampering();
        self.detach(tampering, "it freed or overwrote pages of the memory that it shares with the router");
        self.detach(self.resources.threads.take_corrupt_nodes(), "it wrote to its rings what no correct node writes");
    }

    /// Stops serving these nodes, and tells each why.
    fn detach(&mut self, slots: impl IntoIterator<Item = NodeSlot>, reason: &str) {
        let slots = Vec::from_iter(slots);
        for node in slots.iter().filter_map(|&slot| self.nodes.get(slot)) {
            log_node!(warn, "node_detached", node, "was detached: {reason}");
            if let Some(connection) = node.connection() {
                handshake::refuse(connection, reason);
            }
        }
        self.remove_nodes(&slots);
    }

    /// Stops serving these nodes, and gives back the ports of all nodes that have left and have drained.
    fn remove_nodes(&mut self, slots: &[NodeSlot]) {
        for record in slots.iter().filter_map(|&slot| self.nodes.get(slot)).map(Node::record) {
            for port in record.ports() {
                self.datapath.history_mut().note_vacancy(port, &record.name);
            }
        }
        let is_changed = self.nodes.remove(slots);
        let ports = self.nodes.finish_draining();
        self.release_unused(ports);
        if is_changed {
            self.save();
        }
    }

    fn release_unused(&mut self, ports: BTreeSet<u16>) {
        for port in ports {
            if !self.nodes.need_port(port) {
                self.datapath.release_port(port);
            }
        }
    }
}

/// [Preloaded nodes](net64_abi::preload), whose ports come and go while they are attached.
impl Router<'_> {
    /// A refusal is not logged, because the library asks again every few seconds.
    fn answer_question(&mut self, caller: &Caller, request: &NodeRequest, bindings: &Bindings) {
        match self.claim(caller.user, request).check_bindings() {
            Ok(()) => self.tell_served(caller, bindings.ports()),
            Err(error) => handshake::refuse(caller.socket.as_fd(), &format!("{error:#}")),
        }
    }

    fn tell_served(&self, caller: &Caller, ports: BTreeSet<u16>) {
        let mut served = Vec::new();
        for port in ports.into_iter().filter_map(|number| self.datapath.ports().get(number)) {
            served.extend(port.senders(0).iter().map(|socket| Served {
                ip: Ip::from(socket.address().ip()).0,
                interface: port.interface(),
                port: port.number(),
                hop_limit: socket.hop_limit().unwrap_or(0),
                unused: 0,
            }));
        }
        handshake::tell_served(caller.socket.as_fd(), &served);
    }

    /// Gives a node its new bindings. `ports` are those that are to be served for it.
    fn rebind(
        &mut self,
        caller: &Caller,
        request: &NodeRequest,
        bindings: Bindings,
        ports: Vec<Arc<Port>>,
    ) -> Result<()> {
        let node = self.nodes.preloaded_with(request.ticket, caller.user).context("the router has no such node")?;
        let before = node.record().clone();
        let all_ports = bindings.ports();
        for port in ports.iter().filter(|port| !before.active_ports().contains(&port.number())) {
            match port.senders(0) {
                [] => log_node!(warn, "port_unserved", node, "has port {} on no address that is served", port.number()),
                _ => log_node!(info, "port_taken", node, "gets the packets of port {} from the router", port.number()),
            }
        }
        for port in ports.iter().filter(|port| !self.datapath.ports().is_whole(port)) {
            log_node!(
                warn,
                "port_unserved",
                node,
                "keeps port {} on an address that the router cannot bind",
                port.number()
            );
        }
        for &port in before.ports().difference(&all_ports) {
            self.datapath.history_mut().note_vacancy(port, &before.name);
        }

        let pool = self.config.pool_on(all_ports.first().copied().unwrap_or(before.port));
        self.nodes.rebind(before.slot(), bindings, &ports, pool);
        self.release_unused(before.active_ports());
        let outcome = ports.into_iter().try_for_each(|port| self.serve_port(port));
        self.save();
        outcome.map(|()| self.tell_served(caller, all_ports))
    }

    /// Has each preloaded node let the router bind the addresses that its ports lack.
    fn ask_for_rebinds(&self) {
        let ports = self.datapath.ports();
        let lacks_address = |number| ports.get(number).is_some_and(|port| !ports.is_whole(port));
        for node in self.nodes.iter().filter(|node| node.record().is_preloaded()) {
            if node.record().active_ports().into_iter().any(lacks_address) {
                node.ask_for_rebind();
            }
        }
    }

    /// Detaches the nodes that keep packets from another process, which reads the same socket.
    fn detach_superseded_nodes(&mut self) {
        let slots = self.nodes.superseded(|slot| self.resources.engine.is_stalled(slot));
        for node in slots.iter().filter_map(|&slot| self.nodes.get(slot)) {
            log_node!(info, "node_left", node, "left, because another process now reads its socket");
        }
        self.remove_nodes(&slots);
    }
}

fn refuse(caller: &Caller, error: &anyhow::Error) {
    let pid = caller.pid;
    warn!(event = "node_refused", pid, "refused a node (pid {pid}): {error:#}");
    handshake::refuse(caller.socket.as_fd(), &format!("{error:#}"));
}

/// Operators' changes.
impl Router<'_> {
    /// Stops or resumes giving new sessions to one process's nodes with this address, name or pid. Returns their addresses.
    pub(crate) fn set_draining(&mut self, wanted: &str, draining: bool) -> Result<Vec<Address>> {
        let addresses = Vec::from_iter(self.nodes.find_in_one_process(wanted)?.into_iter().map(Node::address));
        self.drain(addresses.iter().map(|address| (address.index() as NodeSlot, draining)).collect());
        Ok(addresses)
    }

    /// Saves before any node is told, so that a crash cannot take back what a node has heard.
    fn drain(&mut self, changes: Vec<(NodeSlot, bool)>) {
        for (slot, draining) in changes {
            match self.nodes.get(slot) {
                Some(node) if draining => log_node!(info, "node_draining", node, "is draining"),
                Some(node) => log_node!(info, "node_serving", node, "takes new sessions again"),
                None => {}
            }
            self.nodes.set_draining(slot, draining);
        }
        self.save();
        self.nodes.update_standings();
    }

    /// Makes and saves a change of the deny and allow lists.
    pub(crate) fn change_lists(&mut self, request: ChangeRequest) -> Result<Changed> {
        if let Change::Add(groups) = &request.change {
            for port in groups.iter().filter_map(|group| group.terms.port) {
                self.config.check_allowed(port.get())?;
            }
        }
        self.lists.change(request, &mut self.datapath)
    }

    /// Takes the operator's word that the memory whose end the router cannot see has been freed.
    pub(crate) fn forget_lost_memory(&mut self) {
        self.nodes.forget_lost_memory();
    }

    /// Takes the ports, the users, the guard's terms, the lists and the pools' limits from new settings. After an error,
    /// nothing has changed.
    pub(crate) fn reload(&mut self, config: Config) -> Result<()> {
        let users = self.users.reload(&config)?;
        self.lists.reload(&config.lists, &mut self.datapath)?;
        self.config.reload(config);
        self.users = users;

        let config = self.config.current();
        self.resources.engine.set_limits(&config.policy);
        self.resources.threads.set_limits(&config.policy);
        self.nodes.set_pools(|port| self.config.pool_on(port));
        for port in self.datapath.ports().served() {
            self.resources.threads.set_port_rate(port.number(), self.config.pool_on(port.number()).session_rate);
        }

        for node in self.nodes.iter() {
            for port in node.record().ports().into_iter().filter(|&port| !config.allows(port)) {
                warn!("port {port} is no longer allowed: {node} keeps it, but the next router will not take it over");
            }
        }
        if let Some(port) = self.config.port_with_changed_placement() {
            warn!(event = "needs_takeover", "the placement of port {port} changes only with `--takeover` or a restart");
        }
        Ok(())
    }
}

/// From one router to the next.
impl Router<'_> {
    /// Returns what the next router needs, besides the session file and the lists.
    pub(crate) fn saved_state(&self) -> SavedState {
        let generations = self.nodes.generations().to_vec();
        let nodes = self.nodes.iter().map(|node| node.record().clone()).collect();
        let mut state = SavedState::new(self.resources.hash_key, generations, nodes);
        state.outbound = self.datapath.ports().outbound().clone();
        state.keys = self.requests.owned_keys();
        state
    }

    fn save(&self) {
        if let Err(error) = self.resources.files.save(&self.saved_state()) {
            warn!("a crash would lose the last change of nodes: {error:#}");
        }
    }

    /// Goes on from the generations of an earlier router's slots.
    pub(crate) fn restore_generations(&mut self, generations: &[u32]) {
        self.nodes.restore_generations(generations);
    }

    /// Gives an earlier router's keys back to its nodes, once those have been [prepared](Self::prepare_node).
    pub(crate) fn restore_keys(&mut self, keys: &[OwnedKey]) {
        self.requests.restore(&self.nodes, keys);
    }

    /// Goes on counting the memory that an earlier router gave its isolated nodes.
    pub(crate) fn restore_leftovers(&mut self, leftovers: &[Leftover]) {
        self.nodes.adopt_leftovers(leftovers);
    }

    /// Puts what operators had listed with an earlier router on this one's lists.
    pub(crate) fn adopt_lists(&mut self, changes: &[Change], adoption: Adoption) -> Result<()> {
        self.lists.adopt(changes, adoption, &mut self.datapath)
    }

    /// Saves the entries that were [adopted](Self::adopt_lists), if the list file lacks any.
    pub(crate) fn save_adopted_lists(&mut self) {
        self.lists.save_adopted();
    }

    /// Gives a node its slot and its lanes, with the sessions that it had with an earlier router. It is then awaited.
    pub(crate) fn prepare_node(
        &mut self,
        record: NodeRecord,
        ports: Vec<Arc<Port>>,
        restored: Vec<RestoredSession>,
    ) -> Result<()> {
        let pool = self.config.pool_on(record.port);
        // The process only suggests whose the node is. The node's return settles that.
        let access = self.users.access_of(record.user.or_else(|| user_of_process(record.pid)));
        self.nodes.prepare(record, ports, pool, access, restored)
    }

    /// Makes this router's files the ones that count, and serves the `ports` of the nodes that were restored. Nothing can
    /// be taken back from here on, so trouble is logged and the router serves as best it can.
    pub(crate) fn go_live(&mut self, ports: Vec<Arc<Port>>) {
        if let Err(error) = self.resources.files.publish() {
            warn!("sessions will not outlive a crash: {error}");
        }
        self.save();

        for port in ports {
            let number = port.number();
            if let Err(error) = self.serve_port(port) {
                warn!("cannot serve port {number}: {error:#}");
            }
        }
        self.ask_for_rebinds();
    }

    /// Welcomes an awaited node on the connection that it had with the router before this one. A node whose user
    /// holds on to too much memory is refused.
    pub(crate) fn reconnect(&mut self, node: Address, caller: &Caller) -> Result<()> {
        let slot = node.index() as NodeSlot;
        if let Err(error) = self.nodes.check_leftovers(caller.user, &self.users) {
            refuse(caller, &error);
            self.remove_nodes(&[slot]);
            return Err(error);
        }
        self.nodes.welcome(slot, caller, self.routing_for(caller))?;
        Ok(())
    }

    /// Tells every node to move to the router that has taken over, and goes on sending for each until it has unmapped its
    /// frames, or until `timeout` has passed.
    pub(crate) fn hand_over_nodes(&mut self, timeout: Duration) {
        self.nodes.hand_over_all();

        let deadline = Instant::now() + timeout;
        while !self.nodes.is_empty() {
            std::thread::sleep(MOVE_POLL_INTERVAL);
            let mut moved = self.nodes.slots();
            moved.retain(|&slot| Instant::now() >= deadline || !self.nodes.is_mapped(slot));
            let ports = self.nodes.remove_handed_over(&moved);
            self.release_unused(ports);
        }
    }
}
