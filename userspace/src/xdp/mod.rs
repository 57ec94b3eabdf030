//! The XDP program and AF_XDP sockets.

pub mod program;
