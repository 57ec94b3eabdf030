//! A node's counts of lost packets, as C sees them.

use net64_node::Losses;

/// How many packets were lost on this host since the node attached. No packet is in two fields, and the counts go on
/// across a restart or an upgrade of the router. `net64 status` shows the reasons.
#[repr(C)]
pub struct net64_losses {
    /// The packets of this node's sessions that it never saw.
    pub received: u64,
    /// The datagrams and messages that the node had sent, and that the router then dropped.
    pub sent: u64,
    /// The datagrams that the outbox had no room for, and those that a socket was given while there was no router.
    pub refused: u64,
    /// The packets for this node's port that were dropped before they were known to be any node's, such as first packets.
    pub port: u64,
    /// The packets that XDP or the device dropped, whose port is not known. An isolated node is not told of them.
    pub router: u64,
    pub reserved: [u64; 4],
}

impl net64_losses {
    pub(crate) fn new(losses: &Losses) -> Self {
        Self {
            received: losses.received.total(),
            sent: losses.sent.total(),
            refused: losses.refused,
            port: losses.port.total(),
            router: losses.router.total(),
            reserved: [0; _],
        }
    }
}
