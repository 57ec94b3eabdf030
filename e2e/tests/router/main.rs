//! The shipped router, with real nodes and ordinary UDP sockets as clients.

mod attaching;
mod backends;
mod bad_nodes;
mod changes;
mod conformance;
mod cost;
mod discovery;
mod guard;
mod io_uring;
mod isolation;
mod lists;
mod machine;
mod other_programs;
mod privileges;
mod queues;
mod restarting;
mod same_frame;
mod self_check;
mod selftest;
mod soak;
mod tuning;
mod upgrade;
mod usage;
mod xdp;
