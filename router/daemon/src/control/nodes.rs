//! A node's life as the router sees it: attached, leaving, gone.
//!
//! Its port and sessions end as soon as its connection does. Its frames and its slot come back only once no process has
//! them mapped and the NIC has finished with them, however long that takes.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_abi::address::Address;
use net64_engine::{Lanes, NodeSlot};
use rustix::event::{PollFd, PollFlags};
use shm_ring::Segment;
use tracing::{info, warn};

use super::listeners::Caller;
use super::protocol::{self, Request};
use super::{Control, poll};
use crate::threads::Bell;

/// How long a node's last replies get to leave. Only a link or socket that is stuck needs more than a moment.
const DRAIN_TIME: Duration = Duration::from_millis(50);

/// How long a new node waits for the slot of one that has just ended. A dying process closes its connection a moment
/// before its last mapping goes.
const SLOT_PATIENCE: Duration = Duration::from_millis(250);

/// The pause between two looks at something that nothing will tell us of.
const MOMENT: Duration = Duration::from_micros(500);

pub(super) struct Node {
    pub(super) address: Address,
    pub(super) name: String,
    pub(super) pid: u32,
    pub(super) port: u16,
    pub(super) pool: bool,
    connection: OwnedFd,
}

impl Node {
    /// Ready once the node has hung up. It has nothing more to say, so what it sends is never read.
    pub(super) fn watch(&self) -> PollFd<'_> {
        PollFd::new(&self.connection, PollFlags::RDHUP)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {} ({}, pid {})", self.address, self.name, self.pid)
    }
}

/// A slot whose node is no longer served, but may still reach its frames.
pub(super) struct Leaving {
    slot: NodeSlot,
    since: Instant,
}

impl Control<'_> {
    pub(super) fn answer_node(&mut self, caller: Caller) {
        let pid = caller.pid;
        let outcome = protocol::read_request(caller.socket.as_fd())
            .and_then(|request| request.map_or(Ok(()), |request| self.attach(&caller, request)));
        if let Err(error) = outcome {
            warn!("refused a node (pid {pid}): {error:#}");
            protocol::refuse(caller.socket.as_fd(), &format!("{error:#}"));
        }
    }

    fn attach(&mut self, caller: &Caller, request: Request) -> Result<()> {
        let (umem, layout) = (self.resources.umem, self.resources.engine.layout());
        let port = self.claim_port(&request)?;
        let slot = self.free_slot()?;
        self.resources.alarms.forget_corrupt(slot);
        let generation = &mut self.generations[usize::from(slot)];
        *generation = generation.wrapping_add(1);
        let address = Address::node(0, slot.into(), *generation);

        let send_area = umem.lease_send_area(slot.into()).context("cannot open a send area; is /proc mounted?")?;
        let (segment, rings) = Segment::anonymous("net64-lanes", Lanes::segment_bytes(layout))?;
        let Lanes { inboxes, outboxes, welcome } = Lanes::new(&segment, layout, address, port.number)?;
        let doorbells = (0..layout.loops).map(|_| Bell::new().map(Arc::new)).collect::<Result<Vec<_>, _>>()?;
        let Request { name, pool, .. } = request;
        let connection = caller.socket.try_clone()?;
        self.nodes.insert(slot, Node { address, name, pid: caller.pid, port: port.number, pool, connection });

        // The way out first, then the way in, and only then the node is told: when `attach` returns, it is served.
        let connect = || -> Result<()> {
            for (index, (outbox, doorbell)) in outboxes.into_iter().zip(&doorbells).enumerate() {
                let exits = (port.clone(), doorbell.clone());
                self.threads.on_tx_worker(index, move |worker, poller| worker.attach(slot, outbox, exits, poller))?;
            }
            for (index, inbox) in inboxes.into_iter().enumerate() {
                self.threads.on_loop(index, |receive, _| receive.ingress.attach(inbox));
            }
            self.serve_port(port)?;
            let mut descriptors = vec![umem.receive_area(), send_area.as_fd(), rings.as_fd()];
            descriptors.extend(doorbells.iter().map(|doorbell| doorbell.as_fd()));
            protocol::welcome(caller.socket.as_fd(), &welcome, &descriptors)
        };
        connect().inspect_err(|_| self.withdraw(slot))?;
        info!("{} {} port {}", self.nodes[&slot], if pool { "joined the pool on" } else { "owns" }, welcome.port);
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
        let ended = poll(self.nodes.values().map(Node::watch).collect(), Some(Duration::ZERO))?;
        let ended: Vec<_> = self.nodes.keys().zip(ended).filter_map(|(&slot, ended)| ended.then_some(slot)).collect();
        for slot in ended {
            info!("{} left", self.nodes[&slot]);
            self.withdraw(slot);
        }
        Ok(())
    }

    /// Detaches a node that is still running, and tells it why.
    pub(super) fn expel(&mut self, slot: NodeSlot, reason: &str) {
        if let Some(node) = self.nodes.get(&slot) {
            warn!("detached {node}: {reason}");
            protocol::refuse(node.connection.as_fd(), reason);
            self.withdraw(slot);
        }
    }

    /// Stops serving a node, after sending what it has flushed.
    fn withdraw(&mut self, slot: NodeSlot) {
        let Some(node) = self.nodes.remove(&slot) else { return };
        let since = Instant::now();
        self.threads.on_loops(move |receive| receive.ingress.withdraw(slot));
        while self.threads.on_tx_workers(move |worker, _| worker.egress.is_drained(slot)).contains(&false)
            && since.elapsed() < DRAIN_TIME
        {
            std::thread::sleep(MOMENT);
        }
        self.threads.on_tx_workers(move |worker, poller| worker.withdraw(slot, poller));
        self.threads.on_loops(move |receive| receive.ingress.close_sessions(slot));
        self.release_port(node.port);
        self.leaving.push(Leaving { slot, since });
    }

    /// Soon for a node that has just left, and ever less often for one that lingers.
    pub(super) fn next_look_at_leaving(&self) -> Option<Instant> {
        let youngest = self.leaving.iter().map(|node| node.since.elapsed()).min()?;
        Some(Instant::now() + (youngest / 2).clamp(MOMENT, Duration::from_secs(1)))
    }

    pub(super) fn reclaim_from_leaving(&mut self) {
        self.leaving.retain(|&Leaving { slot, .. }| {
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
