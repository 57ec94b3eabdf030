//! A TX worker's outboxes, and which of them it *watches*.
//!
//! On a host of many matches, few nodes send at any moment. An empty outbox whose doorbell is armed need not be watched,
//! because its node will ring when it sends. So a turn costs the same however many such nodes there are.

use super::outbox::OutboxReader;
use crate::layout::NodeSlot;

pub(super) struct Outboxes {
    /// By node slot.
    slots: Box<[Option<Slot>]>,
    /// The nodes that are watched, in the order in which they are served. It never grows.
    watched: Vec<NodeSlot>,
    attached: usize,
}

struct Slot {
    outbox: OutboxReader,
    is_watched: bool,
}

impl Outboxes {
    pub(super) fn new(max_nodes: u16) -> Self {
        let slots = (0..max_nodes).map(|_| None).collect();
        Self { slots, watched: Vec::with_capacity(max_nodes.into()), attached: 0 }
    }

    pub(super) fn insert(&mut self, outbox: OutboxReader) {
        let node = outbox.node();
        self.remove(node);
        self.slots[usize::from(node)] = Some(Slot { outbox, is_watched: false });
        self.attached += 1;
        self.watch(node);
    }

    pub(super) fn remove(&mut self, node: NodeSlot) -> Option<OutboxReader> {
        let Slot { outbox, .. } = self.slots[usize::from(node)].take()?;
        self.watched.retain(|&watched| watched != node);
        self.attached -= 1;
        Some(outbox)
    }

    #[inline]
    pub(super) fn get(&self, node: NodeSlot) -> Option<&OutboxReader> {
        Some(&self.slots.get(usize::from(node))?.as_ref()?.outbox)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, node: NodeSlot) -> Option<&mut OutboxReader> {
        Some(&mut self.slots.get_mut(usize::from(node))?.as_mut()?.outbox)
    }

    /// Watches a node's outbox, if it has one, and returns that.
    #[inline]
    pub(super) fn watch(&mut self, node: NodeSlot) -> Option<&mut OutboxReader> {
        let slot = self.slots.get_mut(usize::from(node))?.as_mut()?;
        if !std::mem::replace(&mut slot.is_watched, true) {
            self.watched.push(node);
        }
        Some(&mut slot.outbox)
    }

    #[inline]
    pub(super) fn watch_all(&mut self) {
        if self.watched.len() < self.attached {
            for node in 0..self.slots.len() as NodeSlot {
                self.watch(node);
            }
        }
    }

    #[inline]
    pub(super) fn watched(&self) -> impl Iterator<Item = &OutboxReader> {
        self.watched.iter().filter_map(|&node| self.get(node))
    }

    /// Passes each watched outbox to `visit`, in their order.
    #[inline]
    pub(super) fn visit_watched(&mut self, mut visit: impl FnMut(&mut OutboxReader)) {
        for &node in &self.watched {
            if let Some(slot) = &mut self.slots[usize::from(node)] {
                visit(&mut slot.outbox);
            }
        }
    }

    /// Goes on watching only the outboxes for which `keeps` returns true.
    #[inline]
    pub(super) fn retain_watched(&mut self, mut keeps: impl FnMut(&OutboxReader) -> bool) {
        self.watched.retain(|&node| {
            self.slots[usize::from(node)].as_mut().is_some_and(|slot| {
                slot.is_watched = keeps(&slot.outbox);
                slot.is_watched
            })
        });
    }

    /// Has a watched node served first from now on, and those that were before it last.
    pub(super) fn start_at(&mut self, node: NodeSlot) {
        let place = self.watched.iter().position(|&watched| watched == node);
        self.watched.rotate_left(place.unwrap_or(0));
    }
}
