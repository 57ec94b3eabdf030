//! What the clients' XDP programs and the harness agree on. Both compile this file.

/// The servers' ports count up from here.
pub const SERVER_PORT: u16 = 7777;
/// The clients' ports count up from here.
pub const FIRST_CLIENT_PORT: u16 = 10_000;

/// The entries of the map `SLOTS`, each a `u64`. The harness writes the settings, and zeroes the rest between runs.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Slot {
    /// Setting: how many clients take turns.
    Flows,
    /// Setting: how many server ports they are spread over.
    Ports,
    /// Setting: unless this is 0, each reply goes back as the next client's request.
    Bounces,
    /// Setting: the UDP length of every reply.
    ReplyLength,
    /// Setting: the ones' complement sum of all that a request's UDP checksum covers, but for its ports and its probe.
    ConstantSum,
    /// Setting: how many requests the sender is to send.
    Total,
    /// Setting: the least time from one request to the next, in nanoseconds.
    Gap,
    /// Setting: a random time below this is added to each gap. At least 1.
    Jitter,
    /// Setting: the least time between two bursts. Requests that fall due meanwhile wait for the next.
    Moderation,
    /// When the next request is due.
    Due,
    /// When the last burst started.
    Burst,
    /// Requests that the sender has sent.
    Sent,
    /// Replies that went back as requests.
    Bounced,
    /// Replies that did not.
    Absorbed,
    /// The requests that those replies answered.
    Answered,
}

/// The number of entries in `SLOTS`.
pub const SLOT_COUNT: u32 = Slot::Answered as u32 + 1;

/// The start of every payload. An echo returns it as it is.
#[derive(Clone, Copy, Default)]
#[repr(C, packed)]
pub struct Probe {
    /// When the request was due, by the clients' clock. In a game's reply, that of the oldest request that it answers.
    pub due: u64,
    /// How many requests this is, or answers.
    pub requests: u32,
    /// The client's number among those of its server port.
    pub player: u32,
}

/// Each doubling of a round-trip time is cut into 2 to this power buckets, so that a bucket is under 1% wide.
pub const PRECISION: u32 = 7;
/// Enough for any 32-bit number of nanoseconds.
pub const BUCKETS: usize = ((u32::BITS - PRECISION + 1) << PRECISION) as usize;

/// Where a round-trip time is counted.
pub fn bucket(nanos: u32) -> usize {
    let shift = (u32::BITS - 1 - PRECISION).saturating_sub(nanos.leading_zeros());
    ((shift << PRECISION) + (nanos >> shift)) as usize
}

/// Folds a sum of 16-bit words as Internet checksums do.
pub fn fold(sum: u32) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}
