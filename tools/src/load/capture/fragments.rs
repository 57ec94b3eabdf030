//! Joining IP fragments, in whatever order they were captured.
//!
//! etherparse's [`IpDefragBuf`] joins the fragments of one datagram. This module decides which fragments belong
//! together, and bounds the memory of those that wait, which etherparse's own pool does not.

use std::collections::HashMap;
use std::time::Duration;

use etherparse::defrag::{IpDefragBuf, MAX_IP_DEFRAG_LEN};
use etherparse::{IpFragOffset, IpNumber};

use super::packet::{Hosts, Skip};

/// Identifiers come round again, so a fragment this long after the first belongs to another datagram.
const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(30);

/// Once this many datagrams wait for fragments, all are given up.
const MAX_WAITING: usize = 1 << 16;

/// Once the waiting datagrams' buffers take this many bytes, all are given up. A buffer reaches to the end of its
/// furthest fragment, so one tiny fragment can cost 64 KiB.
const MAX_BUFFERED_BYTES: usize = 128 << 20;

/// What the fragments of one datagram have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DatagramId {
    pub hosts: Hosts,
    pub protocol: IpNumber,
    pub identification: u32,
}

/// A part of an IP payload.
pub struct Fragment<'a> {
    pub offset: IpFragOffset,
    pub bytes: &'a [u8],
    pub is_last: bool,
}

impl Fragment<'_> {
    fn start(&self) -> usize {
        self.offset.byte_offset().into()
    }

    fn end(&self) -> usize {
        self.start() + self.bytes.len()
    }
}

/// The datagrams that wait for more fragments.
#[derive(Default)]
pub struct Reassembly {
    waiting: HashMap<DatagramId, Partial>,
    /// The sum of [`Partial::buffer_bytes`] over `waiting`.
    buffered_bytes: usize,
    given_up: u64,
}

impl Reassembly {
    /// Adds a fragment that was captured at `time`, and returns the IP payload if that completes it.
    pub fn add(&mut self, id: DatagramId, time: Duration, fragment: &Fragment<'_>) -> Result<Vec<u8>, Skip> {
        if fragment.bytes.is_empty() || fragment.end() > MAX_IP_DEFRAG_LEN {
            return Err(Skip::Malformed);
        }
        if self.waiting.len() >= MAX_WAITING || self.buffered_bytes >= MAX_BUFFERED_BYTES {
            self.given_up += self.waiting.len() as u64;
            self.waiting.clear();
            self.buffered_bytes = 0;
        }

        let mut partial = self.take_partial(id, time, fragment);
        // A fragment that etherparse refuses, such as one of an odd length, leaves its datagram incomplete.
        _ = partial.buffer.add(fragment.offset, !fragment.is_last, fragment.bytes);
        if partial.buffer.is_complete() {
            let (payload, _) = partial.buffer.take_bufs();
            return Ok(payload);
        }

        self.buffered_bytes += partial.buffer_bytes();
        self.waiting.insert(id, partial);
        Err(Skip::Fragment)
    }

    /// Returns how many datagrams have been started and not completed.
    pub fn incomplete(&self) -> u64 {
        self.given_up + self.waiting.len() as u64
    }

    /// Removes and returns the waiting datagram to which `fragment` belongs, or else starts a new one.
    fn take_partial(&mut self, id: DatagramId, time: Duration, fragment: &Fragment<'_>) -> Partial {
        if let Some(partial) = self.waiting.remove(&id) {
            self.buffered_bytes -= partial.buffer_bytes();
            if time.abs_diff(partial.started) <= REASSEMBLY_TIMEOUT && partial.agrees_with(fragment) {
                return partial;
            }
            self.given_up += 1;
        }
        Partial { started: time, buffer: IpDefragBuf::new(id.protocol, Vec::new(), Vec::new()) }
    }
}

/// A datagram of which some fragments have come.
struct Partial {
    started: Duration,
    buffer: IpDefragBuf,
}

impl Partial {
    fn buffer_bytes(&self) -> usize {
        self.buffer.data().capacity()
    }

    /// Whether `fragment` fills a gap, or repeats bytes that have come. etherparse would let any overlap overwrite
    /// what is there, and so would mix two datagrams that have the same identifier.
    fn agrees_with(&self, fragment: &Fragment<'_>) -> bool {
        let mut sections = self.buffer.sections().iter().map(|section| usize::from(section.start)..section.end.into());
        if fragment.is_last && sections.clone().any(|section| section.end > fragment.end()) {
            return false;
        }
        if self.buffer.end().is_some_and(|end| fragment.end() > end.into()) {
            return false;
        }

        let range = fragment.start()..fragment.end();
        match sections.find(|section| section.start < range.end && range.start < section.end) {
            None => true,
            Some(section) => {
                let is_inside = section.start <= range.start && range.end <= section.end;
                is_inside && self.buffer.data().get(range) == Some(fragment.bytes)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn tiny_fragments_at_far_offsets_take_bounded_memory_and_are_all_counted() {
        const DATAGRAMS: u32 = 5000;
        let hosts = Hosts { source: Ipv4Addr::LOCALHOST.into(), destination: Ipv4Addr::LOCALHOST.into() };
        let fragment = Fragment { offset: IpFragOffset::try_new(8000).unwrap(), bytes: &[0; 8], is_last: false };

        let mut reassembly = Reassembly::default();
        for identification in 0..DATAGRAMS {
            let id = DatagramId { hosts, protocol: IpNumber::UDP, identification };
            assert!(matches!(reassembly.add(id, Duration::ZERO, &fragment), Err(Skip::Fragment)));
            let held: usize = reassembly.waiting.values().map(Partial::buffer_bytes).sum();
            assert!(held <= MAX_BUFFERED_BYTES + 2 * MAX_IP_DEFRAG_LEN);
        }
        assert_eq!(reassembly.incomplete(), u64::from(DATAGRAMS));
    }
}
