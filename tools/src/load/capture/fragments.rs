//! Joining IP fragments, in whatever order they were captured.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use super::packet::Skip;

/// Identifiers come round again, so a fragment this long after the first belongs to another datagram.
const LIFETIME: Duration = Duration::from_secs(30);
const MAX_BYTES: usize = 65_535;
/// Once this many datagrams wait for fragments, all are given up. That bounds the memory that they take.
const MAX_WAITING: usize = 1 << 16;

/// What the fragments of one datagram have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub hosts: [IpAddr; 2],
    pub protocol: u8,
    pub id: u32,
}

pub struct Fragment<'a> {
    pub offset: usize,
    pub bytes: &'a [u8],
    pub last: bool,
}

#[derive(Default)]
pub struct Reassembly<'a> {
    waiting: HashMap<Key, Partial<'a>>,
    given_up: u64,
}

impl<'a> Reassembly<'a> {
    /// Returns the IP payload that `fragment` completes.
    pub fn add(&mut self, key: Key, time: Duration, fragment: Fragment<'a>) -> Result<Vec<u8>, Skip> {
        if fragment.bytes.is_empty() || fragment.end() > MAX_BYTES {
            return Err(Skip::Malformed);
        }
        if self.waiting.len() >= MAX_WAITING {
            self.given_up += self.waiting.drain().count() as u64;
        }
        let partial = self.waiting.entry(key).or_insert_with(|| Partial::new(time));
        let fresh = time.abs_diff(partial.started) <= LIFETIME;
        if fresh && partial.pieces.get(&fragment.offset) == Some(&fragment.bytes) {
            return Err(Skip::Fragment);
        }
        if !fresh || !partial.has_room_for(&fragment) {
            self.given_up += 1;
            *partial = Partial::new(time);
        }
        partial.pieces.insert(fragment.offset, fragment.bytes);
        partial.bytes += fragment.bytes.len();
        if fragment.last {
            partial.length = Some(fragment.end());
        }
        if partial.length != Some(partial.bytes) {
            return Err(Skip::Fragment);
        }
        let joined = Vec::from_iter(partial.pieces.values().copied()).concat();
        self.waiting.remove(&key);
        Ok(joined)
    }

    /// How many datagrams have been started and not completed.
    pub fn incomplete(&self) -> u64 {
        self.given_up + self.waiting.len() as u64
    }
}

impl Fragment<'_> {
    fn end(&self) -> usize {
        self.offset + self.bytes.len()
    }
}

/// Pieces neither overlap nor pass `length`, so they are complete once their sizes add up to it.
struct Partial<'a> {
    started: Duration,
    pieces: BTreeMap<usize, &'a [u8]>,
    bytes: usize,
    length: Option<usize>,
}

impl Partial<'_> {
    fn new(started: Duration) -> Self {
        Self { started, pieces: BTreeMap::new(), bytes: 0, length: None }
    }

    fn has_room_for(&self, fragment: &Fragment<'_>) -> bool {
        // Nothing may follow a last fragment.
        let reach = if fragment.last { usize::MAX } else { fragment.end() };
        let before = self.pieces.range(..reach).next_back();
        before.is_none_or(|(offset, bytes)| offset + bytes.len() <= fragment.offset)
            && self.length.is_none_or(|length| fragment.end() <= length)
    }
}
