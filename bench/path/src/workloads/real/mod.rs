//! Programs from Debian, as they come, on their sockets and under `net64 exec`. The router has its default limits.

mod host;
pub(super) mod openarena;
pub(super) mod sockperf;
mod tee;
pub(super) mod teeworlds;
