//! What players see of crashes, takeovers, floods and overload. The clients are ordinary sockets, the router has its
//! default limits, and every trial gets a veth pair and processes of its own.

pub(super) mod flood;
mod flooder;
pub(super) mod overload;
pub(super) mod recovery;
mod trial;

const BACKENDS: [&str; 2] = ["xdp", "socket"];
