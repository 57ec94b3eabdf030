//! The shipped router, with real nodes and ordinary UDP sockets as clients.

#[macro_use]
mod kit;

mod attaching;
mod backends;
mod bad_nodes;
mod changes;
mod conformance;
mod cost;
mod discovery;
mod guard;
mod io_uring;
mod machine;
mod next_hops;
mod packets;
mod privileges;
mod puppet;
mod same_frame;
mod soak;
mod succession;
mod tuning;
mod usage;
mod xdp;
