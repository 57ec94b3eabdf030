//! Drives the engine through its public face, over plain memory and with a clock that the tests turn.

mod batches;
mod completions;
mod crossings;
mod expiry;
mod guarding;
mod inheriting;
mod layout;
mod ledger;
mod overload;
mod placement;
mod receiving;
mod replying;
mod restoring;
mod scribbling;
mod sessions;
mod shortcuts;

use net64_harness as harness;
