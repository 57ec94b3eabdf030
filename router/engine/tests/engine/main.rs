//! Drives the engine through its public interface, over plain memory and with a clock that the tests advance.

mod backlogs;
mod batches;
mod completions;
mod corruption;
mod establishment;
mod expiry;
mod forwarding;
mod frame_memory;
mod guarding;
mod inheritance;
mod ip_headers;
mod isolation;
mod layout;
mod lease_schedule;
mod leases;
mod ledger;
mod ordering;
mod overload;
mod placement;
mod receiving;
mod replying;
mod reservations;
mod restoring;
mod sessions;
mod shortcuts;

use net64_harness as harness;
