//! A copy of the session table that outlasts the process, so that the next router can go on with it.
//!
//! It is written only when a session opens, is accepted, moves or closes. Its format is apart from the table's, because
//! the next router may be another version. After [`MAGIC`], each index has six words in the host's byte order:
//!
//! | word | holds |
//! |---|---|
//! | 0 | From the top: 8 bits of state, 8 of home loop, 16 of node and 32 of generation. Zero if it was never used |
//! | 1 and 2 | The client's address |
//! | 3 and 4 | Ours |
//! | 5 | From the top: 32 bits of IPv6 scope, our port and the client's |

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::cast;
use net64_abi::address::Address;
use net64_abi::packet::Flow;

use super::{Identity, State};
use crate::{Layout, NodeSlot, Words};

/// Its last byte is the format's version.
const MAGIC: [u8; 8] = *b"Nt64ses1";
const WORDS: usize = 6;

const CLOSED: u64 = 1;
const PENDING: u64 = 2;
const ACCEPTED: u64 = 3;
const INHERITED: u64 = 4;

/// How many words the register of a router needs.
pub fn register_words(layout: &Layout) -> usize {
    1 + WORDS * layout.session_indices() as usize
}

pub(super) struct Register(Option<Words>);

impl Register {
    pub(super) fn new(words: Option<Words>) -> Self {
        if let Some(first) = words.as_ref().and_then(|words| (**words).as_ref().first()) {
            first.store(cast(MAGIC), Ordering::Relaxed);
        }
        Self(words)
    }

    fn record(&self, index: u32) -> Option<&[AtomicU64; WORDS]> {
        (**self.0.as_ref()?).as_ref().get(1..)?.as_chunks().0.get(index as usize)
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
        State::Closed | State::Lapsed => CLOSED,
        State::Pending => PENDING,
        State::Accepted => ACCEPTED,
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

/// The records up to the last that was used, or `None` if these bytes are not a register of this format.
pub(crate) fn read(bytes: &[u8]) -> Option<impl Iterator<Item = Record>> {
    let records = bytes.strip_prefix(&MAGIC)?.as_chunks::<{ 8 * WORDS }>().0;
    let used = records.iter().rposition(|record| record[..8] != [0; 8]).map_or(0, |last| last + 1);
    Some(records[..used].iter().map(|&record| {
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
    }))
}
