//! The descriptors that a packet thread holds for each node: its port's sockets, and a doorbell.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use net64_engine::NodeSlot;

use super::poller::Poller;
use super::wakers::Bell;
use crate::port::Port;

/// The bells by which one node wakes the packet threads: one for each outbox, and one for each ring of commands.
#[derive(Clone)]
pub(crate) struct Doorbells {
    outboxes: Vec<Arc<Bell>>,
    commands: Vec<Arc<Bell>>,
}

impl Doorbells {
    pub(crate) fn new(loops: usize) -> io::Result<Self> {
        let one_for_each_loop = || (0..loops).map(|_| Bell::new().map(Arc::new)).collect::<io::Result<_>>();
        Ok(Self { outboxes: one_for_each_loop()?, commands: one_for_each_loop()? })
    }

    /// Returns the descriptors in the order in which a welcome carries them.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.outboxes.iter().chain(&self.commands).map(|bell| bell.as_fd())
    }

    pub(super) fn of_outbox(&self, index: usize) -> Arc<Bell> {
        self.outboxes[index].clone()
    }

    pub(super) fn of_commands(&self, index: usize) -> Arc<Bell> {
        self.commands[index].clone()
    }
}

/// What one receive loop or TX worker holds for one node.
pub(super) struct NodePort {
    /// The ports that are served for the node.
    pub(super) ports: Vec<Arc<Port>>,
    /// The bell that the node rings when it has something for that thread.
    pub(super) bell: Arc<Bell>,
}

/// The [`NodePort`] of each node that a receive loop or TX worker sends for.
#[derive(Default)]
pub(super) struct NodePorts(BTreeMap<NodeSlot, NodePort>);

impl NodePorts {
    pub(super) fn insert(&mut self, node: NodeSlot, port: NodePort) {
        self.0.insert(node, port);
    }

    /// Lets go of a node's port, and stops watching its bell.
    pub(super) fn remove(&mut self, node: NodeSlot, poller: &Poller) {
        if let Some(NodePort { bell, .. }) = self.0.remove(&node) {
            poller.forget(bell);
        }
    }

    /// Returns the port with this number, if that is served for the node.
    #[inline]
    pub(super) fn find(&self, node: NodeSlot, number: u16) -> Option<&Arc<Port>> {
        self.0.get(&node)?.ports.iter().find(|port| port.number() == number)
    }

    /// Changes a node's ports, and returns those that it had.
    pub(super) fn replace_ports_of(&mut self, node: NodeSlot, ports: Vec<Arc<Port>>) -> Vec<Arc<Port>> {
        match self.0.get_mut(&node) {
            Some(entry) => std::mem::replace(&mut entry.ports, ports),
            None => ports,
        }
    }

    /// Puts `new` in the place of the port that has its number.
    pub(super) fn replace_port(&mut self, new: &Arc<Port>) {
        for port in self.0.values_mut().flat_map(|entry| &mut entry.ports) {
            if port.number() == new.number() {
                *port = new.clone();
            }
        }
    }
}
