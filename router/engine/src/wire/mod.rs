//! Ethernet, IP and UDP headers, for the packets that bypass the kernel.
//!
//! Only the plain forms are here: untagged, unfragmented, with no IP options or extension headers. The XDP program
//! leaves all else to the kernel, so every field is at a fixed offset.

mod checksum;
mod endpoints;
mod headers;
mod kernel_headers;
mod packet;
mod parse;
mod reply;
mod shape;
mod vector_sum;

pub(crate) use endpoints::{Addresses, Endpoints, V4Template};
pub(crate) use headers::SEND_HEADROOM;
pub(crate) use kernel_headers::{ECN_MASK, KernelHeaders, SentReply};
pub(crate) use packet::{Origin, Packet};
pub(crate) use parse::{Sink, is_short_ipv4, parse};
pub(crate) use reply::{Framer, insert_tag};
pub(crate) use shape::{LONG_PAYLOAD, Shape};
