//! The session file: a copy of the session table that outlasts the process, so that the next router can go on with it.
//!
//! It is written only when a session opens, is accepted, moves or closes. Its format is apart from the table's, because
//! the next router may be another version. All is in the host's byte order. After [`MAGIC`] come the number of words
//! that the [tokens](crate::tokens) take, those words, and then a record of six words for each session index:
//!
//! | word | holds |
//! |---|---|
//! | 0 | From the top: 8 bits of state, 8 of home loop, 16 of node, 2 of rank and 30 of generation. Zero if it was never used |
//! | 1 and 2 | The client's address |
//! | 3 and 4 | Our address |
//! | 5 | From the top: 32 bits of IPv6 scope, 16 of our port and 16 of the client's |

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::cast;
use net64_abi::address::Address;
use net64_abi::packet::Flow;

use super::standing::Rank;
use super::state::{State, StateWord};
use crate::layout::NodeSlot;
use crate::shared_words::{Words, private_words};

/// The file's first word. Its last byte is the format's version.
const MAGIC: [u8; 8] = *b"Nt64ses1";
const HEADER_WORDS: usize = 2;
const RECORD_WORDS: usize = 6;

const CLOSED: u64 = 1;
const PENDING: u64 = 2;
const ACCEPTED: u64 = 3;
const INHERITED: u64 = 4;
/// Added to the state of an open session that [shares its flow](crate::outbound) with an earlier one.
const GUEST: u64 = 0x80;
/// Added to the state of an open session whose node has sent first to its peer.
const OUTBOUND: u64 = 0x40;

const VOUCHED: u32 = 0;
const EARNED: u32 = 1;
const UNPROVEN: u32 = 2;
const RANK_SHIFT: u32 = 30;

type FileWords = Arc<dyn AsRef<[AtomicU64]> + Send + Sync>;

pub(crate) struct SessionFile {
    words: FileWords,
    first_record: usize,
}

/// The part of the session file that holds the tokens.
pub(crate) struct TokenArea {
    file: FileWords,
    range: Range<usize>,
}

impl TokenArea {
    pub(crate) fn words(&self) -> &[AtomicU64] {
        (*self.file).as_ref().get(self.range.clone()).unwrap_or_default()
    }
}

/// One record of an earlier router's file.
#[derive(Debug, PartialEq)]
pub(crate) struct SavedSession {
    pub(crate) index: u32,
    pub(crate) state: State,
    pub(crate) rank: Rank,
    pub(crate) is_guest: bool,
    pub(crate) is_outbound: bool,
    pub(crate) home: u8,
    pub(crate) node: NodeSlot,
    pub(crate) generation: u32,
    pub(crate) flow: Flow,
    pub(crate) scope: u32,
}

impl SessionFile {
    /// How many words a file needs.
    pub(crate) fn words(token_words: usize, session_indices: u32) -> usize {
        HEADER_WORDS + token_words + RECORD_WORDS * session_indices as usize
    }

    /// Writes the header. Without `words` there is private memory for the tokens, and no session is recorded.
    pub(crate) fn new(words: Option<Words>, token_words: usize) -> Self {
        let first_record = HEADER_WORDS + token_words;
        let words = FileWords::from(words.unwrap_or_else(|| private_words(first_record)));
        for (word, value) in (*words).as_ref().iter().zip([cast(MAGIC), token_words as u64]) {
            word.store(value, Ordering::Relaxed);
        }
        Self { words, first_record }
    }

    pub(crate) fn token_area(&self) -> TokenArea {
        TokenArea { file: self.words.clone(), range: HEADER_WORDS..self.first_record }
    }

    /// Writes a session's whole record, when it opens or changes its address.
    pub(super) fn write(&self, index: u32, word: StateWord, rank: Rank, flow: &Flow, scope: u32) {
        if let Some(record) = self.record(index) {
            for (position, value) in stores_of_record(word, rank, flow, scope) {
                // Release keeps each store behind the ones before it.
                record[position].store(value, Ordering::Release);
            }
        }
    }

    /// Records a new state or node. Two threads' changes may get here in the wrong order, so a closed session stays closed.
    pub(super) fn change(&self, index: u32, word: StateWord, rank: Rank) {
        let new = first_word(word, rank);
        let kept = if new >> 56 == CLOSED { 0 } else { OUTBOUND << 56 };
        self.change_if_open(index, word, |old| new | old & kept);
    }

    /// Records that a session's node has sent first to its peer.
    pub(super) fn mark_outbound(&self, index: u32, word: StateWord) {
        self.change_if_open(index, word, |old| old | OUTBOUND << 56);
    }

    fn change_if_open(&self, index: u32, word: StateWord, change: impl Fn(u64) -> u64) {
        if let Some([first, ..]) = self.record(index) {
            let is_open = |old: u64| old as u32 % Address::GENERATIONS == word.generation() && old >> 56 != CLOSED;
            _ = first.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| is_open(old).then(|| change(old)));
        }
    }

    /// Splits an earlier router's file into the tokens' bytes and the records, up to the last that was ever used.
    /// Returns `None` if the bytes are not in this format.
    pub(crate) fn read(bytes: &[u8]) -> Option<(&[u8], impl Iterator<Item = SavedSession>)> {
        let (token_words, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (tokens, records) = rest.split_at_checked(usize::from_ne_bytes(*token_words).checked_mul(8)?)?;
        let records = records.as_chunks::<{ 8 * RECORD_WORDS }>().0;
        let used = records.iter().rposition(|record| record[..8] != [0; 8]).map_or(0, |last| last + 1);
        let sessions = (0..).zip(&records[..used]).map(|(index, &record)| parse_record(index, cast(record)));
        Some((tokens, sessions))
    }

    fn record(&self, index: u32) -> Option<&[AtomicU64; RECORD_WORDS]> {
        (*self.words).as_ref().get(self.first_record..)?.as_chunks().0.get(index as usize)
    }
}

/// The stores that write a record, in order, each as a position and a value.
///
/// The record is marked closed while its addresses change. A crash between any two stores thus leaves the old session,
/// the new one or none, and never a mixture that would send a player's replies to some third address.
fn stores_of_record(word: StateWord, rank: Rank, flow: &Flow, scope: u32) -> [(usize, u64); RECORD_WORDS + 1] {
    let peer: [u64; 2] = cast(flow.peer_ip);
    let local: [u64; 2] = cast(flow.local_ip);
    let ports = u64::from(scope) << 32 | u64::from(flow.local_port) << 16 | u64::from(flow.peer_port);
    [
        (0, first_word(word.with_state(State::Closed), rank)),
        (1, peer[0]),
        (2, peer[1]),
        (3, local[0]),
        (4, local[1]),
        (5, ports),
        (0, first_word(word, rank)),
    ]
}

fn first_word(word: StateWord, rank: Rank) -> u64 {
    let guest = if word.is_guest() { GUEST } else { 0 };
    let state = match word.state() {
        State::Closed | State::TimedOut | State::Kicked => CLOSED,
        State::Pending => PENDING | guest,
        State::Accepted | State::Held | State::Moving => ACCEPTED | guest,
        State::Inherited => INHERITED | guest,
    };
    let rank = match rank {
        Rank::Unproven => UNPROVEN,
        Rank::Earned => EARNED,
        Rank::Vouched => VOUCHED,
    };
    let low_half = u64::from(rank << RANK_SHIFT | word.generation());
    state << 56 | u64::from(word.home()) << 48 | u64::from(word.node()) << 32 | low_half
}

fn parse_record(index: u32, [first, peer_0, peer_1, local_0, local_1, ports]: [u64; RECORD_WORDS]) -> SavedSession {
    let state = first >> 56 & !(GUEST | OUTBOUND);
    SavedSession {
        index,
        state: match state {
            PENDING => State::Pending,
            ACCEPTED => State::Accepted,
            INHERITED => State::Inherited,
            _ => State::Closed,
        },
        rank: match first as u32 >> RANK_SHIFT {
            VOUCHED if state != PENDING => Rank::Vouched,
            EARNED => Rank::Earned,
            _ => Rank::Unproven,
        },
        is_guest: first >> 56 & GUEST != 0,
        is_outbound: first >> 56 & OUTBOUND != 0,
        home: (first >> 48) as u8,
        node: (first >> 32) as NodeSlot,
        generation: first as u32 % Address::GENERATIONS,
        flow: Flow {
            peer_ip: cast([peer_0, peer_1]),
            local_ip: cast([local_0, local_1]),
            peer_port: ports as u16,
            local_port: (ports >> 16) as u16,
        },
        scope: (ports >> 32) as u32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_during_a_change_of_address_leaves_no_mixture_of_the_two() {
        let flow = |peer: &str, local: &str| Flow::new(peer.parse().unwrap(), local.parse().unwrap());
        let old_flow = flow("[2001:db8:1::1]:1111", "[2001:db8:2::2]:7777");
        let new_flow = flow("[2001:db8:3::3]:3333", "[2001:db8:4::4]:7777");
        let word = StateWord::new(State::Accepted, 1, 2).of_session(3, true);
        let mut record = [0; RECORD_WORDS];
        for (position, value) in stores_of_record(word, Rank::Earned, &old_flow, 0) {
            record[position] = value;
        }
        let old = parse_record(0, record);
        let new = SavedSession { flow: new_flow, ..old };
        assert_eq!((old.state, old.flow), (State::Accepted, old_flow));

        for (position, value) in stores_of_record(word.after_move(true), Rank::Earned, &new_flow, 0) {
            record[position] = value;
            let saved = parse_record(0, record);
            assert!(saved == old || saved == new || saved.state == State::Closed, "{saved:?}");
            assert_eq!(saved.generation, 3, "the next session here needs another address");
        }
        assert_eq!(parse_record(0, record), new);
    }
}
