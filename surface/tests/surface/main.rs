//! The snapshots that need no running program, and the rules that compare every snapshot with the releases.

mod names;
mod promises;
mod protocol;
mod sources;
