//! The packets that reach a room's giver after it has saved the room. They go on to the taker in their session's offer.
//!
//! Usually there are none, because the router holds them. But it holds those of only so many sessions at once, and gives them
//! back if an offer has to be repeated.

use std::collections::BTreeMap;

use crate::Session;
use crate::attachment::split_front;

#[derive(Default)]
pub(super) struct Backlogs {
    /// As a giver: each session's packets, each behind its length. A backlog only grows.
    kept: BTreeMap<Session, Vec<u8>>,
    /// As a taker: how many bytes of each session's backlog have come in earlier offers.
    delivered: BTreeMap<Session, usize>,
}

impl Backlogs {
    /// Keeps a packet, unless the session's backlog would then have over `max_bytes`.
    pub(super) fn keep(&mut self, session: Session, payload: &[u8], max_bytes: usize) {
        let backlog = self.kept.entry(session).or_default();
        if backlog.len() + size_of::<u32>() + payload.len() <= max_bytes {
            backlog.extend(bytemuck::bytes_of(&(payload.len() as u32)).iter().chain(payload));
        }
    }

    pub(super) fn of(&self, session: Session) -> &[u8] {
        self.kept.get(&session).map_or(&[], Vec::as_slice)
    }

    /// Returns the part of an offer's backlog that no earlier offer has brought.
    pub(super) fn new_part<'a>(&mut self, session: Session, backlog: &'a [u8]) -> &'a [u8] {
        backlog.get(self.delivered.insert(session, backlog.len()).unwrap_or(0)..).unwrap_or_default()
    }

    /// Forgets a session, and returns what was kept for it.
    pub(super) fn remove(&mut self, session: Session) -> Vec<u8> {
        self.delivered.remove(&session);
        self.kept.remove(&session).unwrap_or_default()
    }
}

pub(super) fn packets_in(mut backlog: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (len, rest) = split_front::<u32>(backlog)?;
        let packet;
        (packet, backlog) = rest.split_at_checked(len as usize)?;
        Some(packet)
    })
}
