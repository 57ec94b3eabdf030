//! The tokens by which a pool places sessions, in a table that all loops share without locks.
//!
//! Only the control thread writes a token. A loop binds one to a session, by a compare-and-swap of the entry's *holder*.
//! Nothing is ever removed: an entry whose token is of no more use is written over. The table is part of the
//! [session file](crate::sessions::SessionFile), so the next router reads it too. Each entry has six words:
//!
//! | word | holds |
//! |---|---|
//! | 0 | The holder: zero if never used, all ones while it changes, the last session's address, or else a serial number |
//! | 1 | When the token expires, on `CLOCK_MONOTONIC` |
//! | 2 | The address of the token's node |
//! | 3 | From the top: 8 bits each of whether it is single-use, of whether it is a suffix and of its length, and 16 of port |
//! | 4 and 5 | The token, padded with zeros |

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use foldhash::quality::FixedState;
use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_abi::packet::Span;

use crate::layout::Layout;
use crate::policy::{Policy, TokenPlace};
use crate::sessions::{SessionTable, TokenArea};
use crate::time::Nanos;

const ENTRY_WORDS: usize = 6;
const HOLDER: usize = 0;
const EXPIRES: usize = 1;

/// The holder of an entry that is being written.
const CHANGING: u64 = u64::MAX;
/// The bit of word 3 that marks a single-use token.
const SINGLE_USE: u64 = 1 << 32;

/// A token lies within this many entries of where it hashes to. With the table half full, about one token in 100,000
/// finds none of them free.
const PROBE_LIMIT: usize = 48;

/// A token, with the port on which it counts and its place in a payload.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Token {
    /// The port and the place, as word 3 of an entry has them.
    scope: u64,
    bytes: [u64; 2],
}

impl Token {
    fn new(port: u16, place: TokenPlace, padded: [u8; 16]) -> Self {
        let scope = u64::from(place.is_suffix) << 24 | u64::from(place.bytes) << 16 | u64::from(port);
        Self { scope, bytes: bytemuck::cast(padded) }
    }

    pub(crate) fn from_bytes(port: u16, place: TokenPlace, bytes: &[u8]) -> Result<Self, GrantError> {
        let mut padded = [0; 16];
        if bytes.len() != usize::from(place.bytes) || bytes.len() > padded.len() {
            return Err(GrantError::Length(place.bytes));
        }
        padded[..bytes.len()].copy_from_slice(bytes);
        Ok(Self::new(port, place, padded))
    }

    /// Splits a payload into its token and the rest. Returns `None` if it is too short.
    pub(crate) fn split(memory: Memory<'_>, payload: Span, port: u16, place: TokenPlace) -> Option<(Self, Span)> {
        let rest_len = payload.len.checked_sub(place.bytes.into())?;
        let token_offset = payload.offset + if place.is_suffix { rest_len } else { 0 };
        let rest_offset = payload.offset + if place.is_suffix { 0 } else { place.bytes.into() };
        let mut padded = [0; 16];
        memory.read_bytes(token_offset, padded.get_mut(..place.bytes.into())?)?;
        Some((Self::new(port, place, padded), Span { offset: rest_offset, len: rest_len }))
    }

    /// Takes this token off a payload. Returns `None` if the payload has another token, or none.
    fn strip(self, memory: Memory<'_>, payload: Span) -> Option<Span> {
        let place = TokenPlace { bytes: (self.scope >> 16) as u8, is_suffix: self.scope >> 24 != 0 };
        let (found, rest) = Self::split(memory, payload, self.scope as u16, place)?;
        (found == self).then_some(rest)
    }
}

/// What a token allows.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    /// The node that gets the token's session.
    pub node: Address,
    /// From this time on the token opens no session. One that it has opened goes on.
    pub expires: Nanos,
    /// Whether the token opens no second session after its first has closed.
    pub single_use: bool,
}

/// Why a token was not registered.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum GrantError {
    #[error("that pool's tokens have {0} bytes")]
    Length(u8),
    #[error("that token is in use")]
    InUse,
    #[error("too many tokens are registered: give them less time, or raise --max-sessions")]
    Full,
}

/// A copy of one entry of the table, as it was at one moment.
#[derive(Clone, Copy)]
pub(crate) struct TokenEntry {
    position: usize,
    token: Token,
    /// The last session that the token opened, or else an address that names no session.
    pub(crate) holder: Address,
    pub(crate) grant: Grant,
}

impl TokenEntry {
    fn from_words(position: usize, [holder, expires, node, scope, first, second]: [u64; ENTRY_WORDS]) -> Self {
        Self {
            position,
            token: Token { scope: scope & !SINGLE_USE, bytes: [first, second] },
            holder: Address::from_bits(holder),
            grant: Grant { node: Address::from_bits(node), expires, single_use: scope & SINGLE_USE != 0 },
        }
    }

    /// Whether the token may open a session, provided that it has none now.
    pub(crate) fn is_valid(&self, now: Nanos) -> bool {
        let is_used_up = self.grant.single_use && self.holder.is_session();
        now < self.grant.expires && !is_used_up
    }

    /// Whether the token may still open a session, or has one that is open.
    fn is_needed(&self, sessions: &SessionTable, now: Nanos) -> bool {
        self.is_valid(now) || sessions.find(self.holder).is_some()
    }
}

/// An entry that a loop has locked in order to open its session. Dropping this unlocks it.
pub(crate) struct LockedToken<'a> {
    table: &'a TokenTable,
    entry: TokenEntry,
}

impl LockedToken<'_> {
    /// Makes `session` the token's holder, whose packets must all carry the token.
    pub(crate) fn bind(mut self, session: Address) {
        self.table.note_session(session, self.entry.position);
        self.entry.holder = session;
    }
}

impl Drop for LockedToken<'_> {
    fn drop(&mut self) {
        self.table.entries()[self.entry.position][HOLDER].store(self.entry.holder.to_bits(), Release);
    }
}

pub(crate) struct TokenTable {
    area: TokenArea,
    hasher: FixedState,
    next_serial: AtomicU64,
    /// By session index: the position of the token that last opened a session there. It is empty if no pool uses tokens.
    positions: Box<[AtomicU32]>,
}

impl TokenTable {
    /// How many words the table needs.
    pub(crate) fn words(policy: &Policy) -> usize {
        if policy.max_tokens == 0 { 0 } else { ENTRY_WORDS * (2 * policy.max_tokens as usize).max(PROBE_LIMIT) }
    }

    pub(crate) fn new(area: TokenArea, layout: &Layout, policy: &Policy) -> Self {
        let session_indices = if policy.max_tokens == 0 { 0 } else { layout.session_indices() as usize };
        Self {
            area,
            hasher: FixedState::with_seed(policy.hash_key[1]),
            next_serial: AtomicU64::new(1),
            positions: bytemuck::zeroed_slice_box(session_indices),
        }
    }

    /// Whether any pool of this router places its sessions by token.
    #[inline(always)]
    pub(crate) fn is_in_use(&self) -> bool {
        !self.positions.is_empty()
    }

    pub(crate) fn find(&self, token: Token) -> Option<TokenEntry> {
        let entries = self.probe(token).filter_map(|position| self.read(position));
        entries.take_while(|entry| entry.holder.to_bits() != 0).find(|entry| entry.token == token)
    }

    /// Takes a session's token off one of its payloads, if a token opened it. Returns `None` if the payload lacks that token.
    #[inline(never)]
    pub(crate) fn strip(&self, session: Address, memory: Memory<'_>, payload: Span) -> Option<Span> {
        match self.of_session(session) {
            Some(token) => token.strip(memory, payload),
            None => Some(payload),
        }
    }

    /// The token that opened a session, if one did.
    fn of_session(&self, session: Address) -> Option<Token> {
        let position = self.positions.get(session.index() as usize)?.load(Relaxed);
        let entry = self.read(position as usize)?;
        (entry.holder == session).then_some(entry.token)
    }

    /// Locks an entry, unless it has changed since it was read.
    pub(crate) fn lock(&self, entry: TokenEntry) -> Option<LockedToken<'_>> {
        if self.mark_changing(&entry) { Some(LockedToken { table: self, entry }) } else { None }
    }

    /// Registers a token. It may take the place of an unused one whose node `has_left`.
    pub(crate) fn grant(
        &self,
        token: Token,
        grant: Grant,
        sessions: &SessionTable,
        has_left: impl Fn(Address) -> bool,
        now: Nanos,
    ) -> Result<(), GrantError> {
        let is_needed = |old: &TokenEntry| {
            // At the end of time every token has expired, so only an open session keeps this one.
            let time = if has_left(old.grant.node) { Nanos::MAX } else { now };
            old.is_needed(sessions, time)
        };
        self.write(token, grant, Address::from_bits(0), is_needed)?;
        Ok(())
    }

    /// Makes a token expire. Returns whether it was valid until now.
    pub(crate) fn revoke(&self, token: Token, now: Nanos) -> bool {
        let Some(entry) = self.find(token) else { return false };
        self.entries()[entry.position][EXPIRES].store(0, Relaxed);
        entry.is_valid(now)
    }

    /// Takes over an earlier router's tokens, once its sessions have been restored. Returns how many did not fit.
    pub(crate) fn restore(&self, bytes: &[u8], sessions: &SessionTable, now: Nanos) -> usize {
        let mut lost = 0;
        for &words in bytes.as_chunks::<{ 8 * ENTRY_WORDS }>().0 {
            let old = TokenEntry::from_words(0, bytemuck::cast(words));
            if old.holder.to_bits() == CHANGING || !old.is_needed(sessions, now) {
                continue;
            }
            match self.write(old.token, old.grant, old.holder, |other| other.is_needed(sessions, now)) {
                Ok(position) if sessions.find(old.holder).is_some() => self.note_session(old.holder, position),
                Ok(_) => {}
                Err(_) => lost += 1,
            }
        }
        lost
    }

    fn entries(&self) -> &[[AtomicU64; ENTRY_WORDS]] {
        self.area.words().as_chunks().0
    }

    /// The positions at which a token may be.
    fn probe(&self, token: Token) -> impl Iterator<Item = usize> {
        let len = self.entries().len();
        let first = self.hasher.hash_one(token) as u32 as usize;
        (first..first + PROBE_LIMIT.min(len)).map(move |position| position % len)
    }

    /// Copies an entry, or returns `None` if it is being written.
    fn read(&self, position: usize) -> Option<TokenEntry> {
        let entry = self.entries().get(position)?;
        let holder = entry[HOLDER].load(Acquire);
        let mut words = entry.each_ref().map(|word| word.load(Relaxed));
        // The holder is read again, as in a seqlock. This fence pairs with the one in `write`.
        fence(Acquire);
        words[HOLDER] = entry[HOLDER].load(Relaxed);
        let is_whole = holder != CHANGING && holder == words[HOLDER];
        is_whole.then(|| TokenEntry::from_words(position, words))
    }

    fn note_session(&self, session: Address, position: usize) {
        if let Some(noted) = self.positions.get(session.index() as usize) {
            noted.store(position as u32, Relaxed);
        }
    }

    /// Sets an entry's holder to [`CHANGING`]. Returns false if the entry has changed since it was read.
    fn mark_changing(&self, entry: &TokenEntry) -> bool {
        let holder = &self.entries()[entry.position][HOLDER];
        holder.compare_exchange(entry.holder.to_bits(), CHANGING, AcqRel, Relaxed).is_ok()
    }

    /// Writes a token over an entry that is not needed, and returns its position.
    fn write(
        &self,
        token: Token,
        grant: Grant,
        holder: Address,
        is_needed: impl Fn(&TokenEntry) -> bool,
    ) -> Result<usize, GrantError> {
        // Loops change only holders, so this thread sees every token as it is, even in an entry that is locked.
        let has_token = |position: usize| {
            let words = self.entries()[position].each_ref().map(|word| word.load(Relaxed));
            TokenEntry::from_words(position, words).token == token
        };
        let try_claim = |position| self.read(position).is_some_and(|old| !is_needed(&old) && self.mark_changing(&old));
        let position = match self.probe(token).find(|&position| has_token(position)) {
            Some(position) if try_claim(position) => position,
            Some(_) => return Err(GrantError::InUse),
            None => self.probe(token).find(|&position| try_claim(position)).ok_or(GrantError::Full)?,
        };

        fence(Release);
        let [holder_word, other_words @ ..] = &self.entries()[position];
        let scope = token.scope | if grant.single_use { SINGLE_USE } else { 0 };
        let values = [grant.expires, grant.node.to_bits(), scope, token.bytes[0], token.bytes[1]];
        for (word, value) in other_words.iter().zip(values) {
            word.store(value, Relaxed);
        }
        let holder = if holder.is_session() { holder.to_bits() } else { self.next_serial.fetch_add(1, Relaxed) };
        holder_word.store(holder, Release);
        Ok(position)
    }
}
