//! Makes room for a new session when the table is full, or when its user has its whole share.
//!
//! The session that makes way is not established, and is the longest silent of a sample. A flood's flows are nearly all
//! silent for longer than any player, so a small sample is enough. A client who only listens goes last.

use net64_abi::record::EventRecord;

use super::flows::{LocalSession, Scan};
use super::shares::{Shortage, shortage_for};
use super::tables::Tables;
use crate::counters::DropReason;
use crate::layout::NodeSlot;
use crate::sessions::State;
use crate::time::{Nanos, SECOND};

/// A session has this long to answer before it can be evicted, which is a round trip to almost anywhere.
pub(super) const TIME_TO_ANSWER: Nanos = SECOND * 3 / 10;

/// How many sessions a sample has. They are counted, because similar flows can leave long stretches of the flow table empty.
const SAMPLE_SESSIONS: usize = 60;

/// The most positions of the flow table that a sample covers. Each loop's table could hold all sessions, so with many
/// loops most positions are empty.
const MAX_SAMPLE_POSITIONS: usize = 65_536;

/// Makes sure that `node` can have another session. `hash` is that of the new flow.
pub(super) fn make_room(tables: &mut Tables<'_>, node: NodeSlot, hash: u32, now: Nanos) -> Result<(), DropReason> {
    let Some(shortage) = shortage_for(tables, node) else { return Ok(()) };
    // The time gives a flow that tries again another sample.
    let start = (hash ^ now as u32) as usize;
    let victim = choose_victim(tables, shortage, start, now).ok_or(DropReason::SessionsFull)?;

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
    shortage: Shortage,
    start: usize,
    now: Nanos,
) -> Option<LocalSession<'a>> {
    let mut victim = None;
    let mut listener = None;
    let mut heard_by = now.checked_sub(TIME_TO_ANSWER)?;
    let positions = tables.flows.positions();
    let start = start % positions;
    let end = start + positions.min(MAX_SAMPLE_POSITIONS);
    let mut scans = [start..end.min(positions), 0..end.saturating_sub(positions)].map(Scan::new);
    for _ in 0..SAMPLE_SESSIONS {
        let Some(local) = scans.iter_mut().find_map(|scan| scan.next(&tables.flows)) else { break };
        if tables.flows.is_unheard_since(local, heard_by) && can_make_way(tables, local, shortage) {
            let last_heard = tables.flows.last_heard(local);
            if local.session.state() == State::Accepted
                && tables.sessions.standing(local.session).is_listening((now - last_heard) / SECOND)
            {
                listener = Some(local);
            } else {
                heard_by = last_heard;
                victim = Some(local);
            }
        }
    }
    victim.or(listener)
}

fn can_make_way(tables: &mut Tables<'_>, LocalSession { session, .. }: LocalSession<'_>, shortage: Shortage) -> bool {
    let relieves_shortage = match shortage {
        Shortage::Anybody => true,
        Shortage::Tenant(tenant) => tables.nodes.get(session.node()).is_some_and(|node| node.reach().tenant == tenant),
    };
    matches!(session.state(), State::Pending | State::Accepted)
        && !tables.sessions.standing(session).is_established()
        && relieves_shortage
        && tables.can_notify(session)
}
