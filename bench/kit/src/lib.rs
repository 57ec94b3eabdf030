//! What the benchmarks share: their cores, their rounds, their statistics and their targets.
//!
//! A machine's speed drifts, so only figures from neighbouring moments can be compared. Contenders therefore take turns
//! in short rounds, and a ratio is the median of the ratios within each round.

pub mod core_distance;
pub mod cores;
mod hardware;
pub mod napi;
mod report;
mod run;
mod stats;
pub mod sys;

pub use report::{Bound, Targets, print_table};
pub use run::{Options, Run};
pub use stats::Summary;
