//! Keeps an isolated user from filling the session table.
//!
//! A user may have a fixed multiple of the room that is still free. One user can thus fill most of the table, and however
//! many try, a newcomer finds room.

use super::tables::Tables;
use crate::layout::NodeSlot;
use crate::tenant::Tenant;

/// How many sessions a user may have for each that can still be opened. One user alone gets seven eighths of the table.
const SESSIONS_FOR_EACH_FREE: u32 = 7;

/// A node's user, if that may have no more sessions on this loop.
pub(super) fn tenant_over_share(tables: &Tables<'_>, node: NodeSlot) -> Option<Tenant> {
    let tenant @ Tenant::User(_) = tables.nodes.get(node)?.reach().tenant else { return None };
    let share = SESSIONS_FOR_EACH_FREE * tables.flows.room();
    (tables.flows.len() >= share && sessions_of(tables, tenant) >= share).then_some(tenant)
}

/// Counts this loop's sessions on a tenant's ports. Going by port also counts the sessions that have ended and are still
/// in the table, which a node can make many of.
#[cold]
fn sessions_of(tables: &Tables<'_>, tenant: Tenant) -> u32 {
    let mut counted_ports = [0_u64; (1 << u16::BITS) / 64];
    let mut sessions = 0;
    for node in tables.nodes.iter().filter(|node| node.reach().tenant == tenant) {
        let word = &mut counted_ports[usize::from(node.port() / 64)];
        let bit = 1 << (node.port() % 64);
        if *word & bit == 0 {
            *word |= bit;
            sessions += tables.flows.len_on_port(node.port());
        }
    }
    sessions
}
