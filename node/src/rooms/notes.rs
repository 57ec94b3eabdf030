//! What the [`Rooms`](super::Rooms) of two nodes say to each other, in messages and as the state of an offer.

use std::collections::{BTreeMap, VecDeque};

use crate::attachment::split_front;
use crate::{NodeId, Outbox, SendError, Session};

/// The start of every note, which tells it from the game's own messages and states.
const MARK: [u8; 8] = *b"\xffN64room";

/// The most bytes of a note in one message. With more, each would need one of a few large buffers.
const PART_BYTES: usize = 1800;

/// The longest note that is joined from parts.
const MAX_BYTES: usize = 2 * MAX_STATE_BYTES;

/// The longest state of a room that can move.
pub(super) const MAX_STATE_BYTES: usize = 16 << 20;

/// What a note adds to a room's name and a greeting, at most.
pub(super) const OVERHEAD: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Note<'a> {
    /// In an offer: the session wants to enter this room.
    Join {
        room: &'a str,
        greeting: &'a [u8],
    },
    /// In an offer: the session's room is the taker's now, and these [packets](super::backlogs) are still to be played.
    Follow {
        backlog: &'a [u8],
    },
    /// In an offer: refuse it, so that the session goes on where it is.
    Stay,
    /// Will you take this room? `attempt` is higher for each proposal of one node.
    Propose {
        room: &'a str,
        attempt: u64,
        sessions: Vec<Session>,
        state: &'a [u8],
    },
    Accept {
        room: &'a str,
        attempt: u64,
    },
    Refuse {
        room: &'a str,
        attempt: u64,
    },
    /// The proposal is void.
    Recall {
        room: &'a str,
    },
    /// A session of a proposal will not follow.
    Gone {
        session: Session,
    },
}

/// The start of a note, behind the mark and a byte that says whether more parts follow. The room's name comes next.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Head {
    number: u64,
    sessions: u32,
    name_len: u16,
    kind: u16,
}

impl<'a> Note<'a> {
    fn to_body(&self) -> Vec<u8> {
        let (kind, room, number, sessions, rest): (_, _, _, &[Session], &[u8]) = match *self {
            Self::Join { room, greeting } => (1, room, 0, &[], greeting),
            Self::Follow { backlog } => (2, "", 0, &[], backlog),
            Self::Stay => (3, "", 0, &[], &[]),
            Self::Propose { room, attempt, ref sessions, state } => (4, room, attempt, sessions, state),
            Self::Accept { room, attempt } => (5, room, attempt, &[], &[]),
            Self::Refuse { room, attempt } => (6, room, attempt, &[], &[]),
            Self::Recall { room } => (7, room, 0, &[], &[]),
            Self::Gone { session } => (8, "", session.to_bits(), &[], &[]),
        };
        let head = Head { number, sessions: sessions.len() as u32, name_len: room.len() as u16, kind };
        let sessions = Vec::from_iter(sessions.iter().flat_map(|session| session.to_bits().to_le_bytes()));
        [bytemuck::bytes_of(&head), room.as_bytes(), &sessions, rest].concat()
    }

    pub(super) fn from_body(body: &'a [u8]) -> Option<Self> {
        let (Head { number, sessions, name_len, kind }, rest) = split_front(body)?;
        let (room, rest) = rest.split_at_checked(name_len.into())?;
        let (sessions, rest) = rest.split_at_checked((sessions as usize).checked_mul(size_of::<u64>())?)?;
        let room = str::from_utf8(room).ok()?;
        let sessions = sessions.as_chunks().0.iter().map(|&bytes| Session::from_bits(u64::from_le_bytes(bytes)));
        Some(match kind {
            1 => Self::Join { room, greeting: rest },
            2 => Self::Follow { backlog: rest },
            3 => Self::Stay,
            4 => Self::Propose { room, attempt: number, sessions: sessions.collect(), state: rest },
            5 => Self::Accept { room, attempt: number },
            6 => Self::Refuse { room, attempt: number },
            7 => Self::Recall { room },
            8 => Self::Gone { session: Session::from_bits(number) },
            _ => return None,
        })
    }

    /// The note as the state of an offer.
    pub(super) fn to_state(&self) -> Vec<u8> {
        part(&self.to_body(), false)
    }

    /// The note in the state of an offer, if that is one.
    pub(super) fn from_state(state: &'a [u8]) -> Option<Self> {
        Self::from_body(state.strip_prefix(&MARK)?.strip_prefix(&[0])?)
    }
}

fn part(bytes: &[u8], has_more: bool) -> Vec<u8> {
    [&MARK[..], &[has_more.into()], bytes].concat()
}

/// Carries notes of any length in messages, and keeps those for which there is no room yet.
#[derive(Default)]
pub(super) struct Post {
    unsent: BTreeMap<NodeId, VecDeque<Vec<u8>>>,
    /// The parts so far of each node's next note.
    unfinished: BTreeMap<NodeId, Vec<u8>>,
}

/// What a message turns out to be.
pub(super) enum Delivery {
    /// It is the game's own.
    Foreign,
    Part,
    /// It ends a note, which has this body.
    Whole(Vec<u8>),
}

impl Post {
    pub(super) fn send(&mut self, out: &mut Outbox, to: NodeId, note: &Note<'_>) {
        let body = note.to_body();
        let last = (body.len() - 1) / PART_BYTES;
        let parts = body.chunks(PART_BYTES).enumerate().map(|(number, bytes)| part(bytes, number < last));
        self.unsent.entry(to).or_default().extend(parts);
        self.send_unsent(out);
    }

    /// Sends as much as there is room for. What is for a node that has left is dropped.
    pub(super) fn send_unsent(&mut self, out: &mut Outbox) {
        self.unsent.retain(|&to, parts| {
            while parts.pop_front_if(|part| out.send_message(to, part) != Err(SendError::Full)).is_some() {}
            !parts.is_empty()
        });
    }

    pub(super) fn receive(&mut self, from: NodeId, message: &[u8]) -> Delivery {
        let Some([has_more, bytes @ ..]) = message.strip_prefix(&MARK) else { return Delivery::Foreign };
        let mut body = self.unfinished.remove(&from).unwrap_or_default();
        if body.len() < MAX_BYTES {
            body.extend_from_slice(bytes);
        }
        if *has_more != 0 {
            self.unfinished.insert(from, body);
            return Delivery::Part;
        }
        if body.len() < MAX_BYTES { Delivery::Whole(body) } else { Delivery::Part }
    }

    pub(super) fn forget(&mut self, node: NodeId) {
        self.unfinished.remove(&node);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_reads_as_it_was_written_and_no_damage_to_it_panics() {
        let sessions = vec![Session::from_bits(7), Session::from_bits(u64::MAX)];
        let notes = [
            Note::Join { room: "hárbour", greeting: b"hello" },
            Note::Propose { room: "", attempt: 9, sessions, state: b"state" },
            Note::Refuse { room: "a", attempt: 1 },
            Note::Gone { session: Session::from_bits(3) },
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for note in notes {
            let state = note.to_state();
            assert_eq!(Note::from_state(&state), Some(note));
            for _ in 0..1000 {
                let mut damaged = state[..random.usize(1..=state.len())].to_vec();
                let position = random.usize(..damaged.len());
                damaged[position] = random.u8(..);
                _ = Note::from_state(&damaged);
            }
        }
    }
}
