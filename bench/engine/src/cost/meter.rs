//! How a workload says which of its work is to be measured.

use std::ops::{Index, IndexMut};
use std::time::Instant;

/// A stretch of work on one batch.
#[derive(Clone, Copy)]
pub enum Part {
    /// Nothing at all, which shows what the meter itself costs.
    Empty,
    /// The receive loop: reclaim, parse, checksum, session, lend, publish.
    Receive,
    /// The node: the SDK's receiving and sending.
    Node,
    /// The TX worker: checks, reply headers, checksum, completion.
    Send,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Empty, Self::Receive, Self::Node, Self::Send];
}

/// Measures the work between a `begin` and the next `end`.
pub trait Meter {
    fn begin(&mut self);
    fn end(&mut self, part: Part);
}

/// Nanoseconds or instructions, by part.
#[derive(Clone, Copy, Default)]
pub struct Costs([f64; Part::ALL.len()]);

impl Costs {
    /// The engine's share of the costs: receiving and sending.
    pub fn engine(&self) -> f64 {
        self[Part::Receive] + self[Part::Send]
    }

    /// Turns totals into the cost of one packet, less that of the meter.
    pub fn each_of(self, packets: usize) -> Self {
        Self(self.0.map(|total| (total - self[Part::Empty]).max(0.0) / packets as f64))
    }
}

impl Index<Part> for Costs {
    type Output = f64;

    fn index(&self, part: Part) -> &f64 {
        &self.0[part as usize]
    }
}

impl IndexMut<Part> for Costs {
    fn index_mut(&mut self, part: Part) -> &mut f64 {
        &mut self.0[part as usize]
    }
}

/// A meter of time, in nanoseconds.
pub struct Stopwatch {
    began: Instant,
    pub totals: Costs,
}

impl Stopwatch {
    pub fn new() -> Self {
        Self { began: Instant::now(), totals: Costs::default() }
    }
}

impl Meter for Stopwatch {
    fn begin(&mut self) {
        self.began = Instant::now();
    }

    fn end(&mut self, part: Part) {
        self.totals[part] += self.began.elapsed().as_nanos() as f64;
    }
}
