//! The differential suite. Each scenario runs on a kernel socket and on every backend, and all must see the same.
//!
//! A scenario is a function of a [`Lab`](harness::Lab), and returns what the server and its clients saw. It also puts
//! conditions on that, which the kernel socket's run must meet too, so it cannot pass on a dead network.

mod harness;

mod addresses;
mod backlogs;
mod broadcasts;
mod bursts;
mod crafted;
mod crowds;
mod firewall;
mod guests;
mod headers;
mod limits;
mod nat;
mod order;
mod path_mtu;
mod routing;
mod tunnels;
mod unannounced;
