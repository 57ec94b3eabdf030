//! What nodes ask for on their connections, once they are attached: to be drained, and [keys](net64_abi::keys).

use std::time::{Duration, Instant};

use net64_abi::address::Address;
use net64_abi::control::{Header, MAX_MESSAGE_BYTES};
use net64_attach::clock::real_time;
use net64_attach::handshake;
use net64_engine::{Keys, NodeSlot, Ownership};
use rustix::event::PollFlags;

use crate::nodes::NodeRegistry;
use crate::state::OwnedKey;
use crate::sys::PollSet;

/// How long one node's requests are read for at a time.
const TURN: Duration = Duration::from_micros(500);

/// After a round of requests, none is read for so many times as long. No node can thus keep the control thread from its work.
const REST: u32 = 3;

pub(crate) struct NodeRequests {
    keys: Keys,
    next_round: Instant,
}

/// What the router must do about a round of requests.
#[derive(Default)]
pub(crate) struct Round {
    /// The nodes that want no new sessions, or want them again.
    pub(crate) drains: Vec<(NodeSlot, bool)>,
    /// The nodes that have sent what no correct node sends.
    pub(crate) faulty: Vec<NodeSlot>,
    pub(crate) has_changed_keys: bool,
}

impl NodeRequests {
    pub(crate) fn new() -> Self {
        Self { keys: Keys::default(), next_round: Instant::now() }
    }

    /// Has the control thread woken when [`read`](Self::read) has work.
    pub(crate) fn watch<'fd, T>(&self, nodes: &'fd NodeRegistry<'_>, set: &mut PollSet<'fd, T>) {
        if Instant::now() < self.next_round {
            return set.wake_by(self.next_round);
        }
        for connection in nodes.iter().filter_map(|node| node.connection()) {
            set.wake_on(connection, PollFlags::IN);
        }
    }

    /// Passes on the keys of the nodes that have left, and reads a round of requests if that is due.
    pub(crate) fn read(&mut self, nodes: &NodeRegistry<'_>) -> anyhow::Result<Round> {
        self.keys.raise_fences_to(Duration::from_nanos(real_time()).as_micros() as u64);
        self.keys.retain_nodes(|address| nodes.at(address).is_some());

        let mut readable = PollSet::new();
        let now = Instant::now();
        readable.wake_by(now);
        for node in nodes.iter().filter(|_| now >= self.next_round) {
            if let Some(connection) = node.connection() {
                readable.watch(connection, PollFlags::IN, (node, connection));
            }
        }

        let mut round = Round::default();
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        for (node, connection) in readable.wait()? {
            let slot = node.record().slot();
            let end = Instant::now() + TURN;
            while let Some(message) = handshake::read_message(connection, &mut buffer).transpose() {
                match message.ok().and_then(Header::split) {
                    Some((Header { kind: kind @ (Header::DRAIN | Header::SERVE), .. }, _)) => {
                        round.drains.retain(|&(other, _)| other != slot);
                        round.drains.push((slot, kind == Header::DRAIN));
                    }
                    Some((Header { kind, .. }, key)) => self.keys.request(node.address(), node.tenant(), kind, key),
                    None => {
                        round.faulty.push(slot);
                        break;
                    }
                }
                if Instant::now() >= end {
                    break;
                }
            }
        }
        round.has_changed_keys = self.keys.take_change();
        Ok(round)
    }

    /// Ends a round that began at `start`, and tells the nodes of the keys' owners. Those must have been saved, so that a
    /// node never has a key that the next router would give to another.
    pub(crate) fn finish(&mut self, nodes: &NodeRegistry<'_>, start: Instant) {
        for node in nodes.iter() {
            let Some(connection) = node.connection() else { continue };
            let notices = std::iter::from_fn(|| self.keys.next_notice(node.address()));
            for Ownership { key, owner } in notices {
                handshake::tell_owner(connection, &key, owner);
                node.announce();
            }
        }
        if start >= self.next_round && start.elapsed() >= TURN {
            self.next_round = Instant::now() + REST * start.elapsed();
        }
    }

    pub(crate) fn owned_keys(&self) -> Vec<OwnedKey> {
        self.keys
            .owners()
            .map(|(key, node, fence)| OwnedKey { key: key.to_owned(), node: node.to_bits(), fence })
            .collect()
    }

    /// Gives an earlier router's keys back to those of their owners that are still here.
    pub(crate) fn restore(&mut self, nodes: &NodeRegistry<'_>, keys: &[OwnedKey]) {
        for OwnedKey { key, node, fence } in keys {
            if let Some(node) = nodes.at(Address::from_bits(*node)) {
                self.keys.restore(node.address(), node.tenant(), key, *fence);
            }
        }
    }
}
