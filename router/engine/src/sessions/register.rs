//! A copy of the session table that outlasts the process, so that the next router can go on with it.
//!
//! It is written only when a session opens, is accepted, moves or closes. Its format is apart from the table's, because
//! the next router may be another version. All is in the host's byte order. After [`MAGIC`] come the
//! number of words that the [tokens](crate::tokens) take, those words, and then six for each index:
//!
//! | word | holds |
//! |---|---|
//! | 0 | From the top: 8 bits of state, 8 of home loop, 16 of node and 32 of generation. Zero if it was never used |
//! | 1 and 2 | The client's address |
//! | 3 and 4 | Ours |
//! | 5 | From the top: 32 bits of IPv6 scope, our port and the client's |

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::cast;
use net64_abi::address::Address;
use net64_abi::packet::Flow;

use super::{Identity, State};
use crate::tokens::Tokens;
use crate::{Layout, NodeSlot, Policy, Words};

/// Its last byte is the format's version.
const MAGIC: [u8; 8] = *b"Nt64ses1";
const HEADER_WORDS: usize = 2;
const WORDS: usize = 6;

const CLOSED: u64 = 1;
const PENDING: u64 = 2;
const ACCEPTED: u64 = 3;
const INHERITED: u64 = 4;

/// How many words the register of a router needs.
pub fn session_file_words(layout: &Layout, policy: &Policy) -> usize {
    HEADER_WORDS + Tokens::words(policy) + WORDS * layout.session_indices() as usize
}

pub(crate) type RegisterWords = Arc<dyn AsRef<[AtomicU64]> + Send + Sync>;

pub(crate) struct Register {
    words: RegisterWords,
    first_record: usize,
}

impl Register {
    /// Without `words`, there is memory for the tokens and no session is recorded.
    pub(crate) fn new(words: Option<Words>, layout: &Layout, policy: &Policy) -> (Self, Tokens) {
        let first_record = HEADER_WORDS + Tokens::words(policy);
        let own = || Box::new(bytemuck::zeroed_slice_box::<AtomicU64>(first_record)) as Words;
        let words = RegisterWords::from(words.unwrap_or_else(own));
        let header = [cast(MAGIC), Tokens::words(policy) as u64];
        (*words).as_ref().iter().zip(header).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        (Self { words: words.clone(), first_record }, Tokens::new(words, HEADER_WORDS..first_record, layout, policy))
    }

    fn record(&self, index: u32) -> Option<&[AtomicU64; WORDS]> {
        (*self.words).as_ref().get(self.first_record..)?.as_chunks().0.get(index as usize)
    }

    /// The first word goes last, so a crash leaves the index closed or the record whole.
    pub(super) fn write(&self, index: u32, identity: Identity, flow: &Flow, scope: u32) {
        let Some([first, rest @ ..]) = self.record(index) else { return };
        let [a, b, c, d]: [u64; 4] = cast([flow.peer_ip, flow.local_ip]);
        let ports = u64::from(scope) << 32 | u64::from(flow.local_port) << 16 | u64::from(flow.peer_port);
        rest.iter().zip([a, b, c, d, ports]).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        first.store(first_word(identity), Ordering::Release);
    }

    /// Two threads' changes may get here in the wrong order, so a closed session stays closed.
    pub(super) fn change(&self, index: u32, identity: Identity) {
        let is_current = |old: u64| old as u32 == identity.generation() && old >> 56 != CLOSED;
        if let Some([first, ..]) = self.record(index) {
            let change = |old| is_current(old).then(|| first_word(identity));
            _ = first.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change);
        }
    }
}

fn first_word(identity: Identity) -> u64 {
    let state = match identity.state() {
        State::Closed | State::Lapsed | State::Kicked => CLOSED,
        State::Pending => PENDING,
        State::Accepted | State::Held | State::Moving => ACCEPTED,
        State::Inherited => INHERITED,
    };
    state << 56 | u64::from(identity.home()) << 48 | u64::from(identity.node()) << 32 | u64::from(identity.generation())
}

/// One index of an earlier router's register.
pub(crate) struct Record {
    pub(crate) state: State,
    pub(crate) home: u8,
    pub(crate) node: NodeSlot,
    pub(crate) generation: u32,
    pub(crate) flow: Flow,
    pub(crate) scope: u32,
}

/// The tokens' bytes, and the records up to the last that was used. `None` if this is not a register of this format.
pub(crate) fn read(bytes: &[u8]) -> Option<(&[u8], impl Iterator<Item = Record>)> {
    let (token_words, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
    let (tokens, records) = rest.split_at_checked(usize::from_ne_bytes(*token_words).checked_mul(8)?)?;
    let records = records.as_chunks::<{ 8 * WORDS }>().0;
    let used = records.iter().rposition(|record| record[..8] != [0; 8]).map_or(0, |last| last + 1);
    let records = records[..used].iter().map(|&record| {
        let [first, a, b, c, d, ports]: [u64; WORDS] = cast(record);
        Record {
            state: match first >> 56 {
                PENDING => State::Pending,
                ACCEPTED => State::Accepted,
                INHERITED => State::Inherited,
                _ => State::Closed,
            },
            home: (first >> 48) as u8,
            node: (first >> 32) as NodeSlot,
            generation: first as u32 % Address::GENERATIONS,
            flow: Flow {
                peer_ip: cast([a, b]),
                local_ip: cast([c, d]),
                peer_port: ports as u16,
                local_port: (ports >> 16) as u16,
            },
            scope: (ports >> 32) as u32,
        }
    });
    Some((tokens, records))
}
