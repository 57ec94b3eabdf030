//! Drives the engine through its public face, over plain memory and with a clock that the tests turn.

mod completions;
mod crossings;
mod expiry;
mod harness;
mod layout;
mod ledger;
mod placement;
mod receiving;
mod replying;
mod scribbling;
mod sessions;
mod steady;
