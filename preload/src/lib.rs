//! The preload library: it puts an unmodified program's UDP sockets on the router's rings.
//!
//! The program keeps its kernel sockets, bound and set up as it asked. The router binds its own over them, and so gets the
//! packets for the addresses that it serves. Anything else still reaches the program's socket, and so does everything once
//! the router has gone. Each receive therefore has two sources, and each send can fall back to the kernel.
//!
//! Each module uses only those below it:
//!
//! | module | job |
//! |---|---|
//! | `hooks` | The C library's functions, as the program calls them |
//! | `receive`, `send`, `wait` | Those calls on a socket that has a port |
//! | `descriptors` | The calls that make, change and close sockets and epoll sets |
//! | `keeper` | The library's thread. It watches the router and the kernel sockets, so that no call has to |
//! | `negotiate` | Has the router serve the ports that it should |
//! | `state` | All that the threads share, under one lock |
//! | `ports` | Which sockets each port has, and how far the router has it |
//! | `epolls` | What epoll sets want of the sockets |
//! | `socket`, `flows`, `sleepers` | A socket and its queue; each client's sessions; the threads that wait |
//! | `ffi` | Raw pointers, raw descriptors and the real C library, behind safe faces |
//!
//! **Internal.** Anything here may change in any release.

#![allow(clippy::disallowed_types, reason = "any thread of the program may use any socket, so there is a lock")]

mod descriptors;
mod epolls;
mod ffi;
mod flows;
mod hooks;
mod keeper;
mod negotiate;
mod ports;
mod receive;
mod send;
mod sleepers;
mod socket;
mod state;
mod wait;
