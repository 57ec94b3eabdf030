//! Keeps an isolated user from filling the session table.
//!
//! A user may have a fixed multiple of the room that is still free. One user can thus fill most of the table, and however
//! many try, a newcomer finds room.

use super::tables::Tables;
use crate::layout::NodeSlot;
use crate::tenant::Tenant;

/// How many sessions a user may have for each that can still be opened. One user alone gets seven eighths of the table.
const SESSIONS_FOR_EACH_FREE: u32 = 7;

/// A user that has this fraction of a loop's sessions makes room among its own. A smaller one might find none in a sample.
const LARGE_USER_FRACTION: u32 = 8;

/// Whose session must make way for a new one.
#[derive(Clone, Copy)]
pub(super) enum Shortage {
    Anybody,
    Tenant(Tenant),
}

/// Returns what stands in the way of another session for a node on this loop, if anything does.
pub(super) fn shortage_for(tables: &Tables<'_>, node: NodeSlot) -> Option<Shortage> {
    let room = tables.flows.room();
    let share = SESSIONS_FOR_EACH_FREE * room;
    let tenant = tables.nodes.get(node).map(|node| node.reach().tenant);
    let Some(tenant @ Tenant::User(_)) = tenant.filter(|_| tables.flows.len() >= share) else {
        return (room == 0).then_some(Shortage::Anybody);
    };

    let sessions = sessions_of(tables, tenant);
    let is_large = sessions > tables.flows.len() / LARGE_USER_FRACTION;
    (sessions >= share).then_some(if is_large { Shortage::Tenant(tenant) } else { Shortage::Anybody })
}

/// Counts this loop's sessions on a tenant's ports. Going by port also counts the sessions that have ended and are still
/// in the table, which a node can make many of.
#[cold]
fn sessions_of(tables: &Tables<'_>, tenant: Tenant) -> u32 {
    let mut counted_ports = [0_u64; (1 << u16::BITS) / 64];
    let mut sessions = 0;
    for &port in tables.nodes.iter().filter(|node| node.reach().tenant == tenant).flat_map(|node| node.ports()) {
        let word = &mut counted_ports[usize::from(port / 64)];
        let bit = 1 << (port % 64);
        if *word & bit == 0 {
            *word |= bit;
            sessions += tables.flows.len_on_port(port);
        }
    }
    sessions
}
