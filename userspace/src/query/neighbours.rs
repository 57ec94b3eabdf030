//! How much the kernel may be holding for neighbours whose hardware addresses it is still asking for.

use std::io;

use crate::netlink::Netlink;
use crate::netlink::raw::{RawMessage, split_header};

/// The size of `struct ndmsg`: family, padding, the interface's index, state, flags and type.
pub(crate) const HEADER_BYTES: usize = 12;

/// What one unresolved neighbour can hold: the default of `unres_qlen_bytes`.
const QUEUE_BYTES: usize = 208 << 10;

/// Returns the kernel's neighbours of every family.
pub(crate) fn dump() -> io::Result<Vec<RawMessage>> {
    Netlink::connect(None)?.dump(RawMessage { kind: libc::RTM_GETNEIGH, body: vec![0; HEADER_BYTES] })
}

/// Returns the most bytes of packets that can be waiting for their neighbours to answer, as sockets are charged for them.
pub fn most_bytes_waiting() -> io::Result<usize> {
    let is_unresolved = |message: &&RawMessage| {
        split_header::<HEADER_BYTES>(&message.body)
            .is_some_and(|(header, _)| u16::from_ne_bytes([header[8], header[9]]) == libc::NUD_INCOMPLETE)
    };
    Ok(dump()?.iter().filter(is_unresolved).count() * QUEUE_BYTES)
}
