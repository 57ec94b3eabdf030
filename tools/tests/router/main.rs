//! The shipped router, with real nodes and ordinary UDP sockets as clients.

#[macro_use]
mod kit;

mod attaching;
mod backends;
mod conformance;
mod cost;
mod discovery;
mod same_frame;
mod xdp;
