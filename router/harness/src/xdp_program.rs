//! What the XDP program would read in the guard's memory.

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::cast;
use net64_abi::guard::{
    self, ACCEPTED, BUCKETS, ESTABLISHED, Guard, LEASED, Line, LineTable, PASSED, Refusal, STATE_BITS, UNUSUAL, WAYS,
    meter_at, tag_at,
};
use net64_abi::packet::Flow;
use net64_engine::{Nanos, Words, guard_lines};

/// What the XDP program knows of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Unknown,
    Pending,
    /// The flow's session is accepted, and its packets go to the kernel.
    Accepted,
    /// The flow's packets are steered.
    Leased,
}

/// Stands in for the XDP program, over the memory that the engine writes for it. It drops nothing, so that a test sees
/// what the engine does with every packet.
#[derive(Clone, Copy)]
pub struct XdpProgram {
    lines: &'static [[AtomicU64; 8]],
}

impl XdpProgram {
    /// Makes a program with memory of its own, which is leaked.
    pub fn new(max_sessions: u32) -> Self {
        Self::over(Box::new(bytemuck::zeroed_slice_box::<AtomicU64>(8 * guard_lines(max_sessions) as usize)))
    }

    /// Reads the memory of a real program, and leaks it.
    pub fn over(words: Words) -> Self {
        let words: &'static _ = Box::leak(words);
        Self { lines: words.as_ref().as_chunks().0 }
    }

    /// The guard's memory, for an engine to write.
    pub fn words(self) -> Words {
        Box::new(self.lines.as_flattened())
    }

    pub fn standing(self, flow: Flow) -> Standing {
        let place = self.guard().place(&flow.into());
        let buckets = place.buckets.map(|number| &self.lines[number as usize]);
        let mut states = buckets.into_iter().flat_map(tags).map(|tag| tag ^ place.tag);
        match states.find(|&state| state <= STATE_BITS).map(|state| state & !ESTABLISHED) {
            None => Standing::Unknown,
            Some(0) => Standing::Pending,
            Some(ACCEPTED) => Standing::Accepted,
            Some(LEASED) => panic!("{flow:?} has a lease and is not accepted"),
            Some(_) if self.way_of(flow).is_some_and(|(bucket, way)| meter_at(bucket, way) & PASSED != 0) => {
                Standing::Accepted
            }
            Some(_) => Standing::Leased,
        }
    }

    /// Notes that the program has left an ordinary packet to the kernel.
    pub fn pass(self, flow: Flow) {
        if self.standing(flow) == Standing::Accepted {
            self.mark(flow, PASSED);
        }
    }

    /// Notes that the program has left a packet to the kernel that it cannot steer, such as a fragment.
    pub fn pass_unusual(self, flow: Flow) {
        self.mark(flow, PASSED | UNUSUAL);
    }

    /// Forgets that the program has left any of a flow's packets to the kernel.
    pub fn clear_marks(self, flow: Flow) {
        if let Some((bucket, way)) = self.way_of(flow) {
            bucket.0[(WAYS + way) / 2].fetch_and(!(u64::from(PASSED | UNUSUAL) << (way % 2 * 32)), Ordering::Relaxed);
        }
    }

    fn mark(self, flow: Flow, marks: u32) {
        if let Some((bucket, way)) = self.way_of(flow) {
            bucket.0[(WAYS + way) / 2].fetch_or(u64::from(marks) << (way % 2 * 32), Ordering::Relaxed);
        }
    }

    fn way_of(self, flow: Flow) -> Option<(GuardLine, usize)> {
        let place = self.guard().place(&flow.into());
        let buckets = place.buckets.map(|number| GuardLine(&self.lines[number as usize]));
        let mut ways = buckets.into_iter().flat_map(|bucket| (0..WAYS).map(move |way| (bucket, way)));
        ways.find(|&(bucket, way)| tag_at(bucket, way) & !STATE_BITS == place.tag)
    }

    pub fn is_established(self, flow: Flow) -> bool {
        self.way_of(flow).is_some_and(|(bucket, way)| tag_at(bucket, way) & ESTABLISHED != 0)
    }

    pub fn steers(self, flow: Flow) -> bool {
        self.standing(flow) == Standing::Leased
    }

    /// How many flows are steered.
    pub fn leases(self) -> usize {
        self.lines[BUCKETS as usize..].iter().flat_map(tags).filter(|tag| tag & LEASED != 0).count()
    }

    /// Whether a packet for this flow's address and port is guarded even if it has no session.
    pub fn knows_destination(self, flow: Flow, now: Nanos) -> bool {
        self.guard().knows_destination(&flow.into(), now)
    }

    /// Charges the program's budgets for the first packet of a flow.
    pub fn charge_opening(self, flow: Flow, now: Nanos) -> Result<(), Refusal> {
        self.guard().charge(cast(flow.peer_ip), guard::OPENINGS, now)
    }

    fn guard(self) -> Guard<Self> {
        Guard::new(self).unwrap()
    }
}

fn tags(bucket: &'static [AtomicU64; 8]) -> impl Iterator<Item = u32> {
    (0..WAYS).map(move |way| tag_at(GuardLine(bucket), way))
}

impl LineTable for XdpProgram {
    type Line = GuardLine;

    fn line(self, number: u32) -> Option<GuardLine> {
        self.lines.get(number as usize).map(GuardLine)
    }
}

#[derive(Clone, Copy)]
pub struct GuardLine(&'static [AtomicU64; 8]);

impl Line for GuardLine {
    fn get(self, word: usize) -> u64 {
        self.0[word].load(Ordering::Relaxed)
    }

    fn set(self, word: usize, value: u64) {
        self.0[word].store(value, Ordering::Relaxed);
    }

    fn add(self, word: usize, amount: u64) {
        self.0[word].fetch_add(amount, Ordering::Relaxed);
    }
}
