//! A node's life as the router sees it: awaited, attached, leaving, gone.
//!
//! Its port and sessions end as soon as its connection does. Its frames and its slot come back only once no process has
//! them mapped and the NIC has finished with them, however long that takes.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_abi::address::Address;
use net64_abi::control::Welcome;
use net64_abi::lane::{self, RestoredSession};
use net64_engine::{LaneConfig, Lanes, NodeSlot, VouchBudget, Waker, seed_of};
use rustix::event::{PollFd, PollFlags};
use shm_ring::Segment;
use tracing::warn;

use super::Control;
use super::listeners::Caller;
use crate::estate::Member;
use crate::ports::Port;
use crate::sys::poll;
use crate::threads::Bell;
use crate::threads::NodePort;
use net64_attach::clock::clock;
use net64_attach::handshake::{self, NodeRequest};

/// How long a node's last replies get to leave. Only a link or socket that is stuck needs more than a moment.
const DRAIN_TIME: Duration = Duration::from_millis(50);

/// How long a new node waits for the slot of one that has just ended. A dying process closes its connection a moment
/// before its last mapping goes.
const SLOT_PATIENCE: Duration = Duration::from_millis(250);

/// The pause between two looks at something that nothing will tell us of.
pub(super) const MOMENT: Duration = Duration::from_micros(500);

/// How often we ask whether a node that has yet to come back still lives.
const PRESENCE_CHECK: Duration = Duration::from_millis(20);

pub(super) struct Node {
    pub(super) member: Member,
    tie: Tie,
    pub(super) lanes: Segment,
    waker: Waker,
    vouch_budget: Arc<VouchBudget>,
}

enum Tie {
    /// Its lanes are ready, and it has yet to be given them.
    Awaited(Parcel),
    Connected(OwnedFd),
    /// The next router has its connection.
    HandedOver,
}

struct Parcel {
    welcome: Welcome,
    send_area: OwnedFd,
    lanes: OwnedFd,
    doorbells: Vec<Arc<Bell>>,
}

impl Node {
    pub(super) fn address(&self) -> Address {
        Address::from_bits(self.member.address)
    }

    pub(super) fn connection(&self) -> Option<BorrowedFd<'_>> {
        if let Tie::Connected(connection) = &self.tie { Some(connection.as_fd()) } else { None }
    }

    /// Ready once the node has hung up. It has nothing more to say, so what it sends is never read.
    pub(super) fn watch(&self) -> Option<PollFd<'_>> {
        self.connection().map(|connection| PollFd::from_borrowed_fd(connection, PollFlags::RDHUP))
    }

    /// Has it read the next router's welcome at once.
    pub(super) fn summon(&mut self) {
        self.tie = Tie::HandedOver;
        _ = self.lanes.atomic_u64(lane::CHECK_CONNECTION).map(|word| word.store(1, Ordering::Release));
        self.waker.notify();
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {} ({}, pid {})", self.address(), self.member.name, self.member.pid)
    }
}

/// Logs a sentence about a node, with its particulars as fields.
macro_rules! log_node {
    ($level:ident, $event:literal, $node:expr, $($rest:tt)*) => {{
        let (node, member) = (&$node, &$node.member);
        let (name, pid, port) = (member.name.as_str(), member.pid, member.port);
        tracing::$level!(event = $event, node = %node.address(), name, pid, port, "{node} {}", format_args!($($rest)*));
    }};
}
pub(super) use log_node;

/// A slot whose node is no longer served, but may still reach its frames.
pub(super) struct Leaving {
    slot: NodeSlot,
    since: Instant,
}

impl Control<'_> {
    pub(super) fn answer_node(&mut self, caller: Caller) {
        let pid = caller.pid;
        let outcome = handshake::read_request(caller.socket.as_fd())
            .and_then(|request| request.map_or(Ok(()), |request| self.attach(&caller, request)));
        if let Err(error) = outcome {
            warn!(event = "node_refused", pid, "refused a node (pid {pid}): {error:#}");
            handshake::refuse(caller.socket.as_fd(), &format!("{error:#}"));
        }
    }

    fn attach(&mut self, caller: &Caller, request: NodeRequest) -> Result<()> {
        let is_it = |node: &Node| node.connection().is_none() && node.member.ticket == request.ticket;
        if let Some(slot) = self.nodes.iter().find_map(|(&slot, node)| is_it(node).then_some(slot)) {
            self.welcome(slot, caller)?;
            log_node!(info, "node_back", self.nodes[&slot], "is back");
            return Ok(());
        }

        let port = self.claim_port(&request)?;
        let slot = self.free_slot()?;
        let generation = &mut self.generations[usize::from(slot)];
        *generation = generation.wrapping_add(1);
        let address = Address::node(self.resources.config.policy.host, slot.into(), *generation).to_bits();
        let (NodeRequest { name, listed_name, pool, draining, .. }, number, ticket) =
            (request, port.number, crate::sys::random()?);
        let is_free =
            |&seed: &u64| self.nodes.values().all(|node| (node.member.port, node.member.seed) != (number, seed));
        let seed = (0..).map(|namesakes| seed_of(&name, namesakes)).find(is_free).unwrap_or_default();
        let member = Member { address, ticket, name, listed_name, seed, pid: caller.pid, port: number, pool, draining };
        // The node is told last: when its `attach` returns, it is served, and would outlive a crash.
        let connect = || {
            self.prepare(member, port.clone(), Vec::new())?;
            self.save();
            self.serve_port(port)?;
            self.welcome(slot, caller)
        };
        connect().inspect_err(|_| self.withdraw(slot))?;
        let verb = if pool { "joined the pool on" } else { "owns" };
        log_node!(info, "node_attached", self.nodes[&slot], "{verb} port {number}");
        Ok(())
    }

    /// Gives a node its slot and its lanes: the way out first, and then the way in.
    pub(super) fn prepare(&mut self, member: Member, port: Arc<Port>, kept: Vec<RestoredSession>) -> Result<()> {
        let (umem, layout) = (self.resources.umem, self.resources.engine.layout());
        let (address, draining) = (Address::from_bits(member.address), member.draining);
        let slot = address.index() as NodeSlot;
        self.resources.alarms.forget_corrupt(slot);
        let sibling = self.nodes.values().find(|node| node.member.port == port.number);
        let vouch_budget = sibling.map_or_else(Arc::default, |node| node.vouch_budget.clone());
        let pool = self.pool_on(port.number);
        let (name, seed) = (member.listed_name.clone(), member.seed);
        let lane_config = LaneConfig { address, port: port.number, name, seed, pool, vouch_budget, restored: kept };

        let send_area = umem.lease_send_area(slot.into()).context("cannot open a send area; is /proc mounted?")?;
        let (segment, lanes) = Segment::anonymous("net64-lanes", Lanes::segment_bytes(layout, &lane_config))?;
        let Lanes { inboxes, outboxes, waker, welcome } = Lanes::new(&segment, layout, &lane_config)?;
        let doorbells = (0..2 * layout.loops).map(|_| Bell::new().map(Arc::new)).collect::<Result<Vec<_>, _>>()?;
        let tie = Tie::Awaited(Parcel { welcome, send_area, lanes, doorbells: doorbells.clone() });
        self.nodes.insert(
            slot,
            Node {
                member,
                tie,
                lanes: segment.clone(),
                waker: waker.clone(),
                vouch_budget: lane_config.vouch_budget.clone(),
            },
        );

        let mut doorbells = doorbells.into_iter();
        for (index, (outbox, bell)) in outboxes.into_iter().zip(&mut doorbells).enumerate() {
            let port = NodePort { port: port.clone(), bell };
            self.threads.on_tx_worker(index, move |worker, poller| worker.attach(slot, outbox, port, poller))?;
        }
        for (index, (inbox, bell)) in inboxes.into_iter().zip(doorbells).enumerate() {
            let port = NodePort { port: port.clone(), bell };
            self.threads.on_loop(index, move |receive, poller| {
                let attached = receive.attach(slot, inbox, port, poller);
                receive.ingress.set_draining(slot, draining);
                receive.ingress.set_awaited(slot, true);
                attached
            })?;
        }
        self.roster.add(&lane_config, segment, welcome.roster_offset, waker);
        Ok(())
    }

    /// Gives a node what has been prepared for it.
    pub(super) fn welcome(&mut self, slot: NodeSlot, caller: &Caller) -> Result<()> {
        let node = self.nodes.get_mut(&slot).context("it has no slot")?;
        let Tie::Awaited(Parcel { welcome, send_area, lanes, doorbells }) = &node.tie else { return Ok(()) };
        let (presence, connection) = (self.resources.estate.presence_of(node.address())?, caller.socket.try_clone()?);
        let mut descriptors = vec![
            self.resources.umem.receive_area(),
            send_area.as_fd(),
            lanes.as_fd(),
            presence.as_fd(),
            node.waker.eventfd.as_fd(),
        ];
        descriptors.extend(doorbells.iter().map(|doorbell| doorbell.as_fd()));
        let welcome = Welcome { ticket: node.member.ticket, ..*welcome };
        self.threads.on_loops(move |receive| receive.ingress.set_awaited(slot, false));
        handshake::welcome(connection.as_fd(), welcome, &descriptors)?;
        (node.tie, node.member.pid) = (Tie::Connected(connection), caller.pid);
        Ok(())
    }

    fn free_slot(&mut self) -> Result<NodeSlot> {
        let max_nodes = self.resources.config.max_nodes;
        let deadline = Instant::now() + SLOT_PATIENCE;
        loop {
            let is_taken = |slot| self.nodes.contains_key(&slot) || self.leaving.iter().any(|node| node.slot == slot);
            let free = (0..max_nodes).find(|&slot| !is_taken(slot));
            if free.is_some() || self.leaving.is_empty() || Instant::now() >= deadline {
                return free.with_context(|| {
                    format!("all {max_nodes} of the router's nodes are taken: start it with a higher --max-nodes")
                });
            }
            std::thread::sleep(MOMENT);
            self.reclaim_from_leaving();
        }
    }

    pub(super) fn see_off_ended_nodes(&mut self) -> Result<()> {
        let mut hung_up =
            poll(self.nodes.values().filter_map(Node::watch).collect(), Some(Duration::ZERO))?.into_iter();
        let mut has_ended = |node: &Node| match node.connection() {
            Some(_) => hung_up.next() == Some(true),
            None => !self.resources.estate.is_present(node.address()),
        };
        let ended: Vec<_> = self.nodes.iter().filter_map(|(&slot, node)| has_ended(node).then_some(slot)).collect();
        // So that none of them inherits from another.
        ended.iter().for_each(|&slot| _ = self.threads.on_loops(move |receive| receive.withdraw(slot)));
        for &slot in &ended {
            log_node!(info, "node_left", self.nodes[&slot], "left");
            self.withdraw(slot);
        }
        if !ended.is_empty() {
            self.save();
        }
        Ok(())
    }

    /// Detaches a node that is still running, and tells it why.
    pub(super) fn expel(&mut self, slot: NodeSlot, reason: &str) {
        if let Some(node) = self.nodes.get(&slot) {
            log_node!(warn, "node_detached", node, "was detached: {reason}");
            node.connection().into_iter().for_each(|connection| handshake::refuse(connection, reason));
            self.withdraw(slot);
            self.save();
        }
    }

    /// Stops serving a node, after sending what it has flushed.
    fn withdraw(&mut self, slot: NodeSlot) {
        let Some(port) = self.nodes.get(&slot).map(|node| node.member.port) else { return };
        self.nodes_left += 1;
        self.leaving.push(Leaving { slot, since: Instant::now() });
        self.threads.on_loops(move |receive| receive.withdraw(slot));
        self.stop_sending(slot);
        self.threads.on_loops(move |receive| receive.ingress.end_sessions(slot, clock()));
        self.release_port(port);
    }

    /// The same for a node that the next router serves.
    pub(super) fn let_go(&mut self, slot: NodeSlot) {
        let Some(port) = self.nodes.get(&slot).map(|node| node.member.port) else { return };
        self.stop_sending(slot);
        self.release_port(port);
    }

    fn stop_sending(&mut self, slot: NodeSlot) {
        let deadline = Instant::now() + DRAIN_TIME;
        while self.threads.on_tx_workers(move |worker, _| worker.egress.is_drained(slot)).contains(&false)
            && Instant::now() < deadline
        {
            std::thread::sleep(MOMENT);
        }
        self.threads.on_tx_workers(move |worker, poller| worker.withdraw(slot, poller));
        for index in 0..self.resources.engine.layout().loops as usize {
            self.threads.on_loop(index, move |receive, poller| receive.let_go(slot, poller));
        }
        self.nodes.remove(&slot);
    }

    /// Soon for a node that has just left, and ever less often for one that lingers.
    pub(super) fn next_look_at_nodes(&self) -> Option<Instant> {
        let leaving = self.leaving.iter().map(|node| (node.since.elapsed() / 2).clamp(MOMENT, Duration::from_secs(1)));
        let awaited = self.nodes.values().any(|node| node.connection().is_none()).then_some(PRESENCE_CHECK);
        leaving.chain(awaited).min().map(|pause| Instant::now() + pause)
    }

    pub(super) fn reclaim_from_leaving(&mut self) {
        self.leaving.retain(|&Leaving { slot, .. }| {
            if self.threads.on_loops(move |receive| receive.ingress.has_business(slot)).contains(&true) {
                return true;
            }
            self.roster.remove(slot);
            let in_use = self.resources.umem.is_leased(slot.into())
                || self.threads.on_tx_workers(move |worker, _| worker.egress.is_on_wire(slot)).contains(&true);
            if !in_use {
                // The lanes come back to this thread, so that unmapping them does not hold up the packet path.
                self.threads.on_tx_workers(move |worker, _| worker.egress.detach(slot));
                self.threads.on_loops(move |receive| receive.ingress.detach(slot));
            }
            in_use
        });
    }
}
