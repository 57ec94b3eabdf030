//! Going on with an earlier router's sessions.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use net64_abi::lane::RestoredSession;

use crate::flow_key::{FlowHasher, FlowKey};
use crate::layout::NodeSlot;
use crate::loop_links::Home;
use crate::sessions::{NewSession, SavedSession, SessionFile, State};
use crate::shared_state::SharedState;
use crate::time::Nanos;

/// The sessions that [`Engine::restore`](crate::Engine::restore) has put in the table.
#[derive(Default)]
pub struct Restored {
    /// The sessions that each loop must [adopt](crate::Ingress::adopt).
    pub by_loop: Vec<Vec<UnplacedSession>>,
    /// The sessions that each node's [lanes](crate::Lanes) must list.
    pub by_node: BTreeMap<NodeSlot, Vec<RestoredSession>>,
    /// The addresses of this host that the sessions' clients use.
    pub addresses: BTreeSet<IpAddr>,
    /// How many sessions did not fit this router's sizes.
    pub lost: usize,
    /// How many tokens did not fit.
    pub lost_tokens: usize,
}

/// A restored session that is not yet in its loop's flow table.
pub struct UnplacedSession {
    pub(crate) hash: u32,
    pub(crate) index: u32,
    pub(crate) is_guest: bool,
}

pub(crate) fn restore(
    shared: &SharedState,
    file: &[u8],
    has_port: impl Fn(NodeSlot, u16) -> bool,
    now: Nanos,
) -> Option<Restored> {
    let (tokens, saved_sessions) = SessionFile::read(file)?;
    let mut free_indices = shared.sessions.free_indices().ok()?;
    let hasher = FlowHasher::new(&shared.policy);
    let mut restored = Restored::default();
    restored.by_loop.resize_with(shared.layout.loops as usize, Vec::new);

    for saved in saved_sessions {
        let has_node = saved.node < shared.layout.max_nodes && has_port(saved.node, saved.flow.local_port);
        if saved.state != State::Closed && has_node {
            if reopen(shared, &hasher, &saved, &mut restored, now) {
                continue;
            }
            restored.lost += 1;
        }
        shared.sessions.restore_free_index(&mut free_indices, saved.index, saved.generation);
    }
    restored.lost_tokens = shared.tokens.restore(tokens, &shared.sessions, now);
    Some(restored)
}

/// Puts one session back in the table and adds it to `restored`. Returns false if there is no room for it.
fn reopen(
    shared: &SharedState,
    hasher: &FlowHasher,
    saved: &SavedSession,
    restored: &mut Restored,
    now: Nanos,
) -> bool {
    let key = FlowKey::of(&saved.flow);
    let hash = hasher.hash(&key);
    let mut home = (u32::from(saved.home) % shared.layout.loops) as u8;
    loop {
        match shared.loop_links.enter(hash, home) {
            Home::Here => break,
            Home::Elsewhere(other) => home = other,
            Home::Full => return false,
        }
    }

    let unplaced = &mut restored.by_loop[usize::from(home)];
    let new = NewSession { key, scope: saved.scope, node: saved.node, home, is_guest: saved.is_guest, now };
    if unplaced.len() < shared.layout.max_sessions as usize
        && let Some(session) = shared.sessions.reopen(saved, &new)
    {
        unplaced.push(UnplacedSession { hash, index: saved.index, is_guest: saved.is_guest });
        if saved.is_outbound {
            let address = shared.sessions.address(session);
            shared.outbound.set_outbound(address, true);
            shared.sessions.save_outbound(address);
        }
        // A client that wrote to an IPv6 group is answered from whichever address the kernel picks.
        if saved.flow.local_ip.to_bits() != 0 {
            restored.addresses.insert(saved.flow.local_ip.into());
        }
        let of_node = restored.by_node.entry(saved.node).or_default();
        // A node learns of a session that it has inherited from an event, and not from this list.
        if saved.state != State::Inherited {
            of_node.push(RestoredSession {
                session: shared.sessions.address(session).to_bits(),
                lane: home.into(),
                accepted: (saved.state == State::Accepted).into(),
            });
        }
        return true;
    }
    shared.loop_links.leave(hash);
    false
}
