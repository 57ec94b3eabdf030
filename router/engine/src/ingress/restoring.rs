//! Going on with an earlier router's sessions.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use net64_abi::lane::RestoredSession;

use super::Ingress;
use super::crossings::Home;
use super::flows::Flows;
use crate::key::Key;
use crate::sessions::{Opening, Record, State, register};
use crate::wire::Way;
use crate::{Engine, Nanos, NodeSlot};

/// The sessions that [`Engine::restore`] has put in the table.
#[derive(Default)]
pub struct Restored {
    /// For each loop to [adopt](Ingress::adopt).
    pub by_loop: Vec<Vec<UnplacedSession>>,
    /// For each node's [lanes](crate::Lanes).
    pub by_node: BTreeMap<NodeSlot, Vec<RestoredSession>>,
    /// The addresses of ours that their clients use.
    pub addresses: BTreeSet<IpAddr>,
    /// How many did not fit this router's sizes.
    pub lost: usize,
    /// The same for tokens.
    pub lost_tokens: usize,
}

/// A session that its loop has yet to hear of.
pub struct UnplacedSession {
    hash: u32,
    index: u32,
}

impl Engine {
    /// Reads an earlier router's register, and keeps the sessions of the nodes for which `port_of` gives their port. Call
    /// it before any packet comes. `None` if the bytes are not a register that this version can read.
    pub fn restore(&self, bytes: &[u8], port_of: impl Fn(NodeSlot) -> Option<u16>, now: Nanos) -> Option<Restored> {
        let Self { layout, sessions, crossings, .. } = self;
        let mut restored = Restored { by_loop: (0..layout.loops).map(|_| Vec::new()).collect(), ..Default::default() };
        let (mut free, flows) = (sessions.free_indices().ok()?, Flows::new(1, &self.policy));
        let (hasher, (tokens, records)) = (flows.hasher(), register::read(bytes)?);
        for (index, Record { state, home, node, generation, flow, scope }) in (0..).zip(records) {
            let is_wanted = state != State::Closed && node < layout.max_nodes && port_of(node) == Some(flow.local_port);
            let key = Key::of(&flow);
            let hash = hasher.hash(&key);
            let mut home = (u32::from(home) % layout.loops) as u8;
            let mut entered = false;
            while is_wanted && !entered {
                match crossings.enter(hash, home) {
                    Home::Here => entered = true,
                    Home::Elsewhere(other) => home = other,
                    Home::Full => break,
                }
            }
            let homeless = &mut restored.by_loop[usize::from(home)];
            let opening = Opening { key, way: Way::socket(scope), node, home, now };
            if entered
                && homeless.len() < layout.loop_sessions() as usize
                && let Some(address) = sessions.reopen(index, generation, state, opening)
            {
                homeless.push(UnplacedSession { hash, index });
                restored.addresses.insert(flow.local_ip.into());
                let (session, accepted) = (address.to_bits(), u32::from(state == State::Accepted));
                let kept =
                    (state != State::Inherited).then_some(RestoredSession { session, lane: home.into(), accepted });
                restored.by_node.entry(node).or_default().extend(kept);
                continue;
            }
            if entered {
                crossings.leave(hash);
            }
            restored.lost += usize::from(is_wanted);
            sessions.rest(&mut free, index, generation);
        }
        restored.lost_tokens = self.restore_tokens(tokens, now);
        Some(restored)
    }
}

impl Ingress<'_> {
    /// Becomes home to restored sessions, once their nodes are attached. Their silence is counted from `now`.
    pub fn adopt(&mut self, sessions: &[UnplacedSession], now: Nanos) {
        sessions.iter().for_each(|session| self.flows.insert(session.hash, session.index, now));
        self.tell_heirs(now);
    }
}
