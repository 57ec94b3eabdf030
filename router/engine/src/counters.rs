//! What became of the packets.

pub use net64_abi::drops::DropReason;

/// Counts kept by one thread, or the sum of several threads'.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Packets that came through AF_XDP, whatever became of them.
    pub received_xdp: u64,
    /// Packets that came through a kernel socket, whatever became of them.
    pub received_socket: u64,
    /// Packets of established sessions that came by the XDP program's device, and were not steered.
    pub awaited_lease: u64,
    /// Packets that were copied out of their queue's frames, because nodes held too many of those.
    pub copied: u64,
    /// Packets passed to the loop on which their session lives.
    pub forwarded: u64,
    /// Packets accepted with a checksum that their sender left for a NIC to finish.
    pub partial_checksums: u64,
    /// Packets handed to AF_XDP.
    pub sent_xdp: u64,
    /// Packets that AF_XDP took and did not send. They count as dropped too, and nobody knows whose they were.
    pub failed_xdp: u64,
    /// Packets handed to a kernel socket.
    pub sent_socket: u64,
    /// Sessions opened, by clients and by nodes.
    pub sessions_opened: u64,
    drops: [u64; DropReason::ALL.len()],
}

impl Counters {
    /// Counts `packets` as dropped.
    #[inline]
    pub fn count_drops(&mut self, reason: DropReason, packets: u64) {
        self.drops[reason as usize] += packets;
    }

    /// How many were dropped for this reason.
    pub fn drops(&self, reason: DropReason) -> u64 {
        self.drops[reason as usize]
    }

    /// Adds another thread's counts to these.
    pub fn add(&mut self, other: &Self) {
        self.received_xdp += other.received_xdp;
        self.received_socket += other.received_socket;
        self.awaited_lease += other.awaited_lease;
        self.copied += other.copied;
        self.forwarded += other.forwarded;
        self.partial_checksums += other.partial_checksums;
        self.sent_xdp += other.sent_xdp;
        self.failed_xdp += other.failed_xdp;
        self.sent_socket += other.sent_socket;
        self.sessions_opened += other.sessions_opened;
        for (sum, count) in self.drops.iter_mut().zip(other.drops) {
            *sum += count;
        }
    }
}
