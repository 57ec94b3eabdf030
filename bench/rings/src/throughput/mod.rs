//! Values a second through one queue. Two threads do the work, because two of the rivals cannot leave their process.

mod checksum;
mod queues;
mod workloads;

use net64_bench_kit::Bound;

use self::queues::{Crossbeam, Rtrb, Shaq, ShmRing};
use self::workloads::{contended, stream};
use crate::contest::{Comparison, Contender, Contest};

/// A shared ring whose pushes wake nobody.
type Quiet = ShmRing<false, false>;
/// A shared ring whose pushes look for sleepers.
type Waking = ShmRing<false, true>;
/// A ring with exclusive sides, whose pushes wake nobody.
type Exclusive = ShmRing<true, false>;

/// The contests between threads.
pub fn contests() -> Vec<Contest> {
    vec![
        shared_stream::<1>(1.0),
        shared_stream::<32>(2.5),
        shared_contended::<1>(1.0),
        shared_contended::<32>(2.0),
        exclusive_stream::<32>(),
        exclusive_stream::<256>(),
    ]
}

fn shared_stream<const BATCH: usize>(times_array_queue: f64) -> Contest {
    Contest {
        name: format!("stream-{BATCH}"),
        title: format!("millions of values a second from one thread to another, {BATCH} at a time, MPMC queues"),
        contenders: vec![
            Contender { name: "ring", turn: stream::<Quiet, BATCH> },
            Contender { name: "ArrayQueue", turn: stream::<Crossbeam, BATCH> },
            Contender { name: "waking ring", turn: stream::<Waking, BATCH> },
            Contender { name: "shaq", turn: stream::<Shaq, BATCH> },
        ],
        comparisons: vec![beside_array_queue("ring", times_array_queue), beside_shaq("waking ring", BATCH)],
    }
}

fn shared_contended<const BATCH: usize>(times_array_queue: f64) -> Contest {
    Contest {
        name: format!("contended-{BATCH}"),
        title: format!("millions of values a second while two threads each push and pop, {BATCH} at a time"),
        contenders: vec![
            Contender { name: "ring", turn: contended::<Quiet, BATCH> },
            Contender { name: "ArrayQueue", turn: contended::<Crossbeam, BATCH> },
            Contender { name: "waking ring", turn: contended::<Waking, BATCH> },
            Contender { name: "shaq", turn: contended::<Shaq, BATCH> },
        ],
        comparisons: vec![beside_array_queue("ring", times_array_queue), beside_shaq("waking ring", BATCH)],
    }
}

fn beside_array_queue(ours: &'static str, at_least: f64) -> Comparison {
    Comparison { ours, theirs: "ArrayQueue", bound: Some(Bound::AtLeast(at_least)) }
}

/// shaq looks for sleepers after each push, so it is compared with the ring that does the same.
fn beside_shaq(ours: &'static str, batch: usize) -> Comparison {
    Comparison { ours, theirs: "shaq", bound: (batch == 1).then_some(Bound::AtLeast(1.0)) }
}

fn exclusive_stream<const BATCH: usize>() -> Contest {
    Contest {
        name: format!("exclusive-{BATCH}"),
        title: format!("millions of values a second from one thread to another, {BATCH} at a time, exclusive sides"),
        contenders: vec![
            Contender { name: "ring", turn: stream::<Exclusive, BATCH> },
            Contender { name: "rtrb", turn: stream::<Rtrb, BATCH> },
        ],
        comparisons: vec![Comparison { ours: "ring", theirs: "rtrb", bound: None }],
    }
}
