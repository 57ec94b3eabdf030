//! Makes room for a new session when the table is full, or when its user has its whole share.
//!
//! The session that makes way is not established, and is the longest silent of a sample. A flood's flows are nearly all
//! silent for longer than any player, so a small sample is enough.

use net64_abi::record::EventRecord;

use super::flows::LocalSession;
use super::shares::tenant_over_share;
use super::tables::Tables;
use crate::counters::DropReason;
use crate::layout::NodeSlot;
use crate::sessions::State;
use crate::tenant::Tenant;
use crate::time::{Nanos, SECOND};

/// A session has this long to answer before it can be evicted, which is a round trip to almost anywhere.
pub(super) const TIME_TO_ANSWER: Nanos = SECOND * 3 / 10;

/// How many positions of the flow table a sample covers. In a full table, a quarter to a half of them have a session.
const SAMPLE_POSITIONS: usize = 128;

/// Makes sure that `node` can have another session. `hash` is that of the new flow.
pub(super) fn make_room(tables: &mut Tables<'_>, node: NodeSlot, hash: u32, now: Nanos) -> Result<(), DropReason> {
    let only_of = tenant_over_share(tables, node);
    if only_of.is_none() && tables.flows.room() > 0 {
        return Ok(());
    }
    // The time gives a flow that tries again another sample.
    let start = (hash ^ now as u32) as usize;
    let victim = choose_victim(tables, only_of, start, now).ok_or(DropReason::SessionsFull)?;

    if victim.session.state() == State::Pending {
        tables.sessions.advance(victim.session, State::TimedOut);
        return tables.remove_ended(victim, now).map_err(|_| DropReason::SessionsFull);
    }
    if !tables.sessions.advance(victim.session, State::Closed) {
        return Err(DropReason::SessionsFull);
    }
    tables.remove_with_notice(victim, EventRecord::EVICTED, now)
}

#[cold]
fn choose_victim<'a>(
    tables: &mut Tables<'a>,
    only_of: Option<Tenant>,
    start: usize,
    now: Nanos,
) -> Option<LocalSession<'a>> {
    let mut victim = None;
    let mut heard_by = now.checked_sub(TIME_TO_ANSWER)?;
    let positions = tables.flows.positions();
    for position in (start..start + SAMPLE_POSITIONS.min(positions)).map(|position| position % positions) {
        if let Some(local) = tables.flows.unheard_since(position, heard_by)
            && can_make_way(tables, local, only_of)
        {
            heard_by = tables.flows.last_heard(local);
            victim = Some(local);
        }
    }
    victim
}

fn can_make_way(
    tables: &mut Tables<'_>,
    LocalSession { session, .. }: LocalSession<'_>,
    only_of: Option<Tenant>,
) -> bool {
    let tenant = tables.nodes.get(session.node()).map(|node| node.reach().tenant);
    matches!(session.state(), State::Pending | State::Accepted)
        && !tables.sessions.standing(session).is_established()
        && (only_of.is_none() || only_of == tenant)
        && tables.can_notify(session)
}
