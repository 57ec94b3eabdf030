//! A node's life as the router sees it: awaited, attached, leaving, gone.
//!
//! Its sessions end once its connection has, and its last replies are out. Its frames and its slot come back only once no process has them
//! mapped and the NIC has finished with them, however long that takes. An isolated node never has them mapped.

mod leaving;
mod memories;
mod memory_watch;
mod node;
mod wake_threads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use leaving::{DRAIN_TIMEOUT, LeavingNode};
pub(crate) use memories::Leftover;
use memories::Memories;
use net64_abi::address::Address;
use net64_abi::lane::RestoredSession;
use net64_abi::roster::State;
use net64_abi::routing::Routing;
use net64_attach::handshake::{Claim, NodeRequest};
use net64_attach::own_memory::{NodeMemory, OwnMemory};
use net64_attach::umem::Umem;
use net64_engine::succession::{self, Build};
use net64_engine::{Engine, LaneConfig, Lanes, Layout, NodeSlot, PoolPolicy, Roster, Tenant, seed_of};
pub(crate) use node::{Node, log_node};
use node::{PendingWelcome, SharedByPool};
use rustix::event::PollFlags;
use shm_ring::Segment;
use wake_threads::WakeThreads;

use crate::port::Port;
use crate::state::{Bindings, NodeRecord, PresenceFiles};
use crate::sys::{Caller, PollSet, random};
use crate::threads::{Doorbells, NodeLanes, Threads};
use crate::users::{Access, Users};

/// A slot's first generation is below this, which keeps its nodes' addresses short enough to type.
const FIRST_GENERATIONS: u32 = 1_000_000;

/// How long a node's send waits for room in its outbox. With less, a router that has only lost its core for a while would
/// cost packets. With more, a router that has stopped would hold up its nodes' ticks for longer, though only once.
const SEND_TIMEOUT: Duration = Duration::from_millis(250);

/// The shortest and the longest pause between two checks of a leaving node, whose progress nothing announces.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// How often the router asks whether a node that has yet to come back still lives.
const PRESENCE_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Every node slot, and what is in it.
pub(crate) struct NodeRegistry<'a> {
    nodes: BTreeMap<NodeSlot, Node>,
    leaving: Vec<LeavingNode>,
    /// For each slot, the generation of its last node. They start at random, so that a node's peers from before a clean
    /// exit are not mistaken for those after it.
    generations: Vec<u32>,
    roster: Roster,
    memories: Memories,
    wake_threads: WakeThreads,
    /// How many nodes have ended or been detached.
    nodes_left: u64,
    engine: &'a Engine,
    layout: &'a Layout,
    umem: &'a Umem,
    presence: &'a PresenceFiles,
    threads: &'a Threads,
}

/// What can be asked.
impl<'a> NodeRegistry<'a> {
    pub(crate) fn new(
        engine: &'a Engine,
        umem: &'a Umem,
        presence: &'a PresenceFiles,
        threads: &'a Threads,
    ) -> Result<Self> {
        let layout = engine.layout();
        let first_generation = random::<u32>()? % FIRST_GENERATIONS;
        Ok(Self {
            nodes: BTreeMap::new(),
            leaving: Vec::new(),
            generations: vec![first_generation; layout.max_nodes.into()],
            roster: Roster::default(),
            memories: Memories::default(),
            wake_threads: WakeThreads::default(),
            nodes_left: 0,
            engine,
            layout,
            umem,
            presence,
            threads,
        })
    }

    /// Returns the nodes that are served or awaited, in the order of their slots.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub(crate) fn slots(&self) -> Vec<NodeSlot> {
        self.nodes.keys().copied().collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn get(&self, slot: NodeSlot) -> Option<&Node> {
        self.nodes.get(&slot)
    }

    /// Returns the one node with this address, name or pid.
    pub(crate) fn find(&self, wanted: &str) -> Result<&Node> {
        match self.find_in_one_process(wanted)?[..] {
            [node] => Ok(node),
            _ => bail!("several nodes match {wanted:?}: give an address from `net64 status`"),
        }
    }

    /// Returns the nodes with this address, name or pid, if there are any and they are all of one process.
    pub(crate) fn find_in_one_process(&self, wanted: &str) -> Result<Vec<&Node>> {
        let matches: Vec<_> = self.iter().filter(|node| node.is_known_as(wanted)).collect();
        let Some(first) = matches.first() else {
            bail!("no node has the address, name or pid {wanted:?}: `net64 status` lists them")
        };
        // A process in a PID namespace that the router cannot see into has the pid zero.
        let is_alike = |node: &&Node| node.record().pid == first.record().pid && node.record().pid != 0;
        ensure!(
            matches[1..].iter().all(is_alike),
            "several nodes match {wanted:?}: give an address from `net64 status`"
        );
        Ok(matches)
    }

    /// Returns the node that has this very address.
    pub(crate) fn at(&self, address: Address) -> Option<&Node> {
        self.get(address.index() as NodeSlot).filter(|node| node.address() == address)
    }

    /// Returns any node that serves this port.
    pub(crate) fn any_on_port(&self, port: u16) -> Option<&Node> {
        self.iter().find(|node| node.record().ports().contains(&port))
    }

    /// Returns whether the router has to take a port's packets for any node, or to send its last replies from there.
    pub(crate) fn need_port(&self, port: u16) -> bool {
        self.iter().any(|node| node.record().active_ports().contains(&port)) || self.is_draining_on(port)
    }

    /// Returns the preloaded node of `user` that has this ticket.
    pub(crate) fn preloaded_with(&self, ticket: [u8; 16], user: u32) -> Option<&Node> {
        let is_it = |record: &NodeRecord| record.is_preloaded() && record.ticket == ticket && record.user == Some(user);
        self.iter().find(|node| is_it(node.record()))
    }

    /// Returns the preloaded nodes that have stopped reading a socket which another one reads, as a parent may have.
    pub(crate) fn superseded(&self, is_stalled: impl Fn(NodeSlot) -> bool) -> Vec<NodeSlot> {
        let records = || self.iter().map(Node::record).filter(|record| record.is_preloaded());
        let has_successor = |stalled: &NodeRecord| {
            records().any(|other| !is_stalled(other.slot()) && other.bindings.share_a_socket_with(&stalled.bindings))
        };
        records().filter(|record| is_stalled(record.slot()) && has_successor(record)).map(NodeRecord::slot).collect()
    }

    /// Returns any node that serves this port, and is not just a trial.
    pub(crate) fn game_on_port(&self, port: u16) -> Option<&Node> {
        let is_game = |record: &NodeRecord| record.port == port && !record.is_trial;
        self.iter().find(|node| is_game(node.record()))
    }

    /// Returns whether a node that has left is still sending its last replies from this port.
    pub(crate) fn is_draining_on(&self, port: u16) -> bool {
        self.leaving.iter().any(|leaving| leaving.is_draining_on(port))
    }

    /// Returns whether a slot, a port or some of this user's memory is on its way back.
    pub(crate) fn expects_room_for(&self, user: u32) -> bool {
        !self.leaving.is_empty() || self.memories.leftovers_of(user) > 0
    }

    /// Fails if a user's earlier nodes hold on to so much memory that the user may be given no more.
    pub(crate) fn check_leftovers(&self, user: u32, users: &Users) -> Result<()> {
        users.check_leftovers(user, self.memories.leftovers_of(user), self.layout.max_nodes)
    }

    /// Returns the isolated nodes' memory, for a router that takes over.
    pub(crate) fn memory_to_pass_on(&self) -> Vec<Leftover> {
        self.memories.to_pass_on()
    }

    /// Returns the slot of the awaited node that has this ticket, if `user` may be given that node's memory.
    pub(crate) fn awaited_with(&self, ticket: [u8; 16], user: u32, users: &Users) -> Option<NodeSlot> {
        let node = self.iter().find(|node| node.is_awaited() && node.record().ticket == ticket)?;
        let is_own = node.record().user.is_none_or(|owner| owner == user);
        (is_own && (node.is_isolated() || users.is_trusted(user))).then(|| node.record().slot())
    }

    pub(crate) fn generations(&self) -> &[u32] {
        &self.generations
    }

    /// Returns how many slots wait for their frames to come back.
    pub(crate) fn leaving_count(&self) -> usize {
        self.leaving.len()
    }

    /// Returns how many nodes have ended or been detached.
    pub(crate) fn left_count(&self) -> u64 {
        self.nodes_left
    }

    /// Returns whether some process may still have this slot's send area mapped.
    pub(crate) fn is_mapped(&self, slot: NodeSlot) -> bool {
        match self.get(slot).and_then(Node::own_memory) {
            Some(memory) => memory.is_leased(),
            None => self.umem.is_leased(slot.into()),
        }
    }
}

/// A node's way in, and its settings.
impl NodeRegistry<'_> {
    /// Goes on from an earlier router's generations, as far as it had these slots.
    pub(crate) fn restore_generations(&mut self, generations: &[u32]) {
        for (ours, &theirs) in self.generations.iter_mut().zip(generations) {
            *ours = theirs;
        }
    }

    /// Goes on counting the memory that an earlier router's nodes still hold.
    pub(crate) fn adopt_leftovers(&mut self, leftovers: &[Leftover]) {
        for leftover in leftovers {
            self.memories.adopt(leftover);
        }
    }

    /// Stops holding memory against a user if the router could never tell when it is freed.
    pub(crate) fn forget_lost_memory(&mut self) {
        self.memories.forget_lost();
    }

    /// Finds a slot that `user` may take. The slot is not taken until [`prepare`](Self::prepare).
    pub(crate) fn find_slot(&self, user: u32, users: &Users) -> Result<NodeSlot> {
        self.check_leftovers(user, users)?;
        let max_nodes = self.layout.max_nodes;
        let Some(slot) = (0..max_nodes).find(|&slot| self.is_free(slot)) else {
            bail!("all {max_nodes} of the router's nodes are taken: start it with a higher --max-nodes");
        };
        let attached = self.iter().map(|node| node.record().user);
        let holders: Vec<_> = attached.chain(self.leaving.iter().map(LeavingNode::user)).collect();
        users.check_slot(user, &holders, usize::from(max_nodes) - holders.len())?;
        Ok(slot)
    }

    /// Chooses the address, ticket and seed of a new node in a free slot.
    pub(crate) fn new_record(
        &mut self,
        slot: NodeSlot,
        request: NodeRequest,
        host: u16,
        port: u16,
        caller: &Caller,
        tenant: Tenant,
    ) -> Result<NodeRecord> {
        let generation = &mut self.generations[usize::from(slot)];
        *generation = generation.wrapping_add(1);
        let address = Address::node(host, slot.into(), *generation).to_bits();

        let NodeRequest {
            name,
            listed_name,
            claim,
            bindings,
            other_ports,
            wants_cookies,
            takes_over,
            draining,
            keeps_while_sending,
            is_trial,
            only_with_trials,
            ..
        } = request;
        let seed = self.free_seed(&name, port);
        let user = Some(caller.user);
        let record = NodeRecord {
            address,
            ticket: random()?,
            name,
            listed_name,
            seed,
            pid: caller.pid,
            user,
            port,
            other_ports,
            wants_cookies,
            bindings: Bindings::new(&bindings),
            pool: claim == Claim::Pool,
            draining,
            rank: 0,
            keeps_while_sending,
            is_trial,
            only_with_trials,
        };
        let rank = succession::next_rank(&self.builds(), record.line(tenant), takes_over);
        Ok(NodeRecord { rank, ..record })
    }

    fn is_free(&self, slot: NodeSlot) -> bool {
        !self.nodes.contains_key(&slot) && self.leaving.iter().all(|leaving| leaving.slot() != slot)
    }

    /// Returns the first of a name's seeds that no node on the port has.
    fn free_seed(&self, name: &str, port: u16) -> u64 {
        let is_taken = |seed| self.iter().map(Node::record).any(|other| other.port == port && other.seed == seed);
        (0..).map(|same_name| seed_of(name, same_name)).find(|&seed| !is_taken(seed)).unwrap_or_default()
    }

    /// Gives a node its slot and its lanes, and leaves it awaited. Even after an error, [`remove`](Self::remove) undoes it.
    pub(crate) fn prepare(
        &mut self,
        record: NodeRecord,
        ports: Vec<Arc<Port>>,
        pool: PoolPolicy,
        access: Access,
        restored: Vec<RestoredSession>,
    ) -> Result<()> {
        let slot = record.slot();
        let draining = record.draining;
        let shared = match self.any_on_port(record.port) {
            Some(other) if !record.is_preloaded() => other.pool().clone(),
            _ => SharedByPool { id: record.address, vouch_budget: Arc::default() },
        };
        let mut lane_config = LaneConfig {
            address: record.address(),
            port: record.port,
            other_ports: record.other_ports.clone(),
            wants_cookies: record.wants_cookies,
            is_preloaded: record.is_preloaded(),
            pool_id: shared.id,
            name: record.listed_name.clone(),
            seed: record.seed,
            pool,
            keeps_while_sending: record.keeps_while_sending,
            vouch_budget: shared.vouch_budget.clone(),
            restored,
            tenant: access.tenant,
            own_area: None,
            send_timeout: SEND_TIMEOUT,
        };

        let lanes_bytes = Lanes::segment_bytes(self.layout, &lane_config);
        let own_memory = access.is_isolated.then(|| self.make_own_memory(lanes_bytes)).transpose()?;
        lane_config.own_area = own_memory.as_ref().map(|own| Segment::from_fd(&own.receive_area)).transpose()?;
        let (segment, memory) = self
            .open_memory(slot, own_memory.as_deref(), lanes_bytes)
            .context("cannot open a node's memory; is /proc mounted?")?;

        let Lanes { ingress: inboxes, egress: outboxes, waker, welcome } =
            Lanes::new(&segment, self.layout, &lane_config)?;
        let doorbells = Doorbells::new(self.threads.loop_count())?;
        if access.is_isolated {
            waker.charge_to(&self.wake_threads.of(record.user)?);
        }

        let user = record.user;
        let pending = PendingWelcome { welcome, memory, tenant: access.tenant };
        let node =
            Node::new(record, pending, segment.clone(), own_memory.clone(), waker.clone(), doorbells.clone(), shared);
        self.nodes.insert(slot, node);
        if let Some(own) = &own_memory {
            self.memories.add(slot, user, own);
            self.umem.replace_send_area(slot.into(), &own.send_area)?;
        }
        self.threads.attach_node(slot, NodeLanes { inboxes, outboxes, doorbells, ports: ports.clone() }, draining)?;
        if lane_config.is_preloaded {
            self.threads.set_ports(slot, &ports);
        }
        self.roster.add(&lane_config, segment, welcome.roster_offset, waker, State::of(draining, false, true));
        self.update_standings();
        Ok(())
    }

    fn make_own_memory(&self, lanes_bytes: usize) -> Result<Arc<OwnMemory>> {
        let memory = OwnMemory::new(self.layout.own_area_bytes(), self.umem.send_bytes() as usize, lanes_bytes);
        Ok(Arc::new(memory.context("cannot allocate an isolated node's memory")?))
    }

    /// Maps a node's lanes, and opens the files that the node is to be given: its own, or else the shared frames.
    fn open_memory(
        &self,
        slot: NodeSlot,
        own: Option<&OwnMemory>,
        lanes_bytes: usize,
    ) -> Result<(Segment, NodeMemory)> {
        if let Some(own) = own {
            return Ok((Segment::from_fd(&own.lanes)?, own.open_for_node()?));
        }
        let (segment, lanes) = Segment::anonymous("net64-lanes", lanes_bytes)?;
        let receive_area = self.umem.receive_area().try_clone_to_owned()?;
        let send_area = self.umem.lease_send_area(slot.into())?;
        Ok((segment, NodeMemory { receive_area, send_area, lanes }))
    }

    /// Says whose an awaited node has turned out to be, if its record does not name its user.
    pub(crate) fn settle_tenant(&mut self, slot: NodeSlot, tenant: Tenant) {
        if let Some(node) = self.nodes.get_mut(&slot).filter(|node| node.record().user.is_none()) {
            node.set_tenant(tenant);
            self.threads.set_tenant(slot, tenant);
            self.roster.set_tenant(slot, tenant);
        }
    }

    /// Gives the node in `slot`, if it is awaited, what has been prepared for it.
    pub(crate) fn welcome(&mut self, slot: NodeSlot, caller: &Caller, routing: Routing) -> Result<&Node> {
        let node = self.nodes.get_mut(&slot).context("it has no slot")?;
        self.memories.set_user(slot, caller.user);
        node.set_routing(routing);
        node.welcome(caller, self.presence, || self.threads.note_welcomed(slot))?;
        Ok(node)
    }

    /// Notes that a node is to get no new sessions, or some again. [`update_standings`](Self::update_standings) acts on it.
    pub(crate) fn set_draining(&mut self, slot: NodeSlot, draining: bool) {
        if let Some(node) = self.nodes.get_mut(&slot) {
            node.set_draining(draining);
        }
    }

    fn builds(&self) -> Vec<Build<'_>> {
        self.nodes.iter().map(|(&slot, node)| node.as_build(self.engine.is_stalled(slot))).collect()
    }

    /// Works out which nodes get new sessions, and tells the loops and the nodes. Call it about once a second, because a
    /// node may have stalled or recovered.
    pub(crate) fn update_standings(&mut self) {
        let builds = self.builds();
        let judge = |build: &Build<'_>| (build.address.index() as NodeSlot, succession::judge(build, &builds));
        let mut verdicts = Vec::from_iter(builds.iter().map(judge));

        // A port's next node gets sessions before its last one stops, so that no newcomer finds none.
        verdicts.sort_by_key(|(_, verdict)| !verdict.gets_sessions);
        for (slot, verdict) in &verdicts {
            if self.nodes.get_mut(slot).is_some_and(|node| node.set_gets_sessions(verdict.gets_sessions)) {
                self.threads.set_draining(*slot, !verdict.gets_sessions);
            }
            let is_ready = self.get(*slot).is_some_and(Node::is_ready);
            let state = State::of(verdict.standing != 0, self.engine.is_stalled(*slot), is_ready);
            self.roster.set_state(*slot, state, self.engine.sessions_of(*slot));
        }
        for (slot, verdict) in verdicts {
            self.nodes.entry(slot).and_modify(|node| node.set_standing(verdict.standing));
        }
    }

    /// Changes a preloaded node's bindings. `ports` are the active ones, and `pool` has the limits of the lowest.
    pub(crate) fn rebind(&mut self, slot: NodeSlot, bindings: Bindings, ports: &[Arc<Port>], pool: PoolPolicy) {
        if let Some(node) = self.nodes.get_mut(&slot) {
            node.set_bindings(bindings);
            node.set_stale_after(&pool);
            self.threads.set_pool(slot, pool);
            self.threads.set_ports(slot, ports);
        }
    }

    /// Gives every node the limits that `pool_on` returns for its port.
    pub(crate) fn set_pools(&self, pool_on: impl Fn(u16) -> PoolPolicy) {
        for (&slot, node) in &self.nodes {
            let pool = pool_on(node.record().port);
            node.set_stale_after(&pool);
            self.threads.set_pool(slot, pool);
        }
    }
}

/// A node's way out.
impl NodeRegistry<'_> {
    /// Has the control thread woken when a node may have ended, or a slot may have come free.
    pub(crate) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        let now = Instant::now();
        for node in self.iter() {
            match node.connection() {
                Some(connection) => set.wake_on(connection, PollFlags::RDHUP),
                None => set.wake_by(now + PRESENCE_POLL_INTERVAL),
            }
        }
        if let Some(descriptor) = self.memories.descriptor() {
            set.wake_on(descriptor, PollFlags::IN);
        }
        // Check soon on a node that has just left, and ever less often on one that lingers.
        for leaving in &self.leaving {
            set.wake_by(now + (leaving.since().elapsed() / 2).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
        }
    }

    /// Returns the isolated nodes that have freed pages of their memory since the last call.
    pub(crate) fn take_tampering(&mut self) -> BTreeSet<NodeSlot> {
        self.memories.update()
    }

    /// Returns the slots of the nodes that have hung up, or have died while they were awaited.
    pub(crate) fn ended(&self) -> Result<Vec<NodeSlot>> {
        let mut ended = Vec::new();
        let mut connections = PollSet::new();
        for (&slot, node) in &self.nodes {
            match node.connection() {
                Some(connection) => connections.watch(connection, PollFlags::RDHUP, slot),
                None if !self.presence.is_present(node.address()) => ended.push(slot),
                None => {}
            }
        }
        connections.wake_by(Instant::now());
        ended.extend(connections.wait()?);
        ended.sort_unstable();
        Ok(ended)
    }

    /// Stops giving these nodes anything, and returns whether there was any. They keep their ports and their sessions until
    /// they have [drained](Self::finish_draining).
    pub(crate) fn remove(&mut self, slots: &[NodeSlot]) -> bool {
        let removed = Vec::from_iter(slots.iter().filter_map(|slot| self.nodes.remove(slot)));
        if !removed.is_empty() {
            self.update_standings();
        }
        // All stop getting sessions first, so that none inherits from another.
        for node in &removed {
            self.nodes_left += 1;
            self.leaving.push(LeavingNode::new(node));
            self.threads.stop_delivering(node.record().slot());
        }
        !removed.is_empty()
    }

    /// Ends the sessions of the nodes that have left and whose last replies are out. Returns those nodes' ports.
    pub(crate) fn finish_draining(&mut self) -> BTreeSet<u16> {
        self.leaving.iter_mut().filter_map(|leaving| leaving.try_finish_draining(self.threads)).flatten().collect()
    }

    /// Tells every node to move to the router that has taken over.
    pub(crate) fn hand_over_all(&mut self) {
        for node in self.nodes.values_mut() {
            node.hand_over();
        }
    }

    /// Forgets nodes that the next router serves, after sending what they have flushed. Returns their ports.
    pub(crate) fn remove_handed_over(&mut self, slots: &[NodeSlot]) -> BTreeSet<u16> {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        let mut ports = BTreeSet::new();
        for &slot in slots {
            while !self.threads.is_drained(slot) && Instant::now() < deadline {
                std::thread::sleep(MIN_POLL_INTERVAL);
            }
            self.threads.stop_sending(slot);
            ports.extend(self.nodes.remove(&slot).into_iter().flat_map(|node| node.record().active_ports()));
        }
        ports
    }

    /// Frees the slots of the leaving nodes whose frames nothing can reach any more.
    pub(crate) fn reclaim_slots(&mut self) {
        self.leaving.retain_mut(|leaving| {
            let is_free = leaving.try_reclaim(self.threads, &mut self.roster, self.umem);
            if is_free {
                self.memories.leave(leaving.slot());
            }
            !is_free
        });
    }
}
