//! What a TX worker sends through, which the daemon provides.

use net64_abi::packet::{Datagram, Span, Written};

use crate::layout::NodeSlot;

/// Where a TX worker's packets go: to AF_XDP as Ethernet frames, or to a kernel socket as datagrams.
pub trait Transmit {
    /// How many more Ethernet frames [`submit`](Self::submit) can take.
    fn room(&self) -> usize;

    /// Sends Ethernet frames on one [wire](crate::Ethernet::wires). Each must be reported to [`Egress::complete`](crate::Egress::complete) when nothing will
    /// read it again.
    fn submit(&mut self, wire: u8, frames: &[Span]);

    /// Has the device take the frames that were submitted, and returns whether it has taken all but the last `except`.
    fn flush(&mut self, except: u64) -> bool {
        _ = except;
        true
    }

    /// Sends datagrams through the kernel sockets of a node's port. Those that it leaves are offered again.
    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written;

    /// Reports that a node's outbox is corrupt. It is read no more, and the node should be detached.
    fn corrupt(&mut self, node: NodeSlot);

    /// Asks the receive loop to look at its commands, because one may have been waiting for what has just been sent.
    fn wake_loop(&mut self) {}
}
