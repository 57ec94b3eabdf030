//! The shipped router, with real nodes and ordinary UDP sockets as clients.

#[macro_use]
mod kit;

mod attaching;
mod backends;
mod changes;
mod conformance;
mod cost;
mod discovery;
mod io_uring;
mod next_hops;
mod packets;
mod same_frame;
mod tuning;
mod xdp;
