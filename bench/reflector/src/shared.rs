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
    /// Setting: the index of the interface to which `relay` passes packets.
    RelayTo,
    /// Counter: replies that went back as requests.
    Bounced,
    /// Counter: replies that were dropped instead of going back.
    Absorbed,
    /// Counter: the requests that the dropped replies answered.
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

impl Probe {
    /// The probe's bytes, as they are in a packet.
    pub fn to_bytes(self) -> [u8; size_of::<Self>()] {
        let mut bytes = [0; size_of::<Self>()];
        bytes[..8].copy_from_slice(&self.due.to_ne_bytes());
        bytes[8..12].copy_from_slice(&self.requests.to_ne_bytes());
        bytes[12..].copy_from_slice(&self.player.to_ne_bytes());
        bytes
    }
}

/// One flow.
#[derive(Clone, Copy)]
pub struct Client {
    server: u16,
    /// The client's number among those of its server port.
    pub player: u16,
}

impl Client {
    /// The client whose turn it is to send the request with this number.
    #[inline(always)]
    pub fn of(request: u64, flows: u64, ports: u64) -> Self {
        let flow = request % flows.max(1);
        let ports = ports.max(1);
        Self { server: (flow % ports) as u16, player: (flow / ports) as u16 }
    }

    /// The source and destination ports of the client's requests.
    #[inline(always)]
    pub fn ports(self) -> [u16; 2] {
        [FIRST_CLIENT_PORT + self.player, SERVER_PORT + self.server]
    }

    /// A request's UDP checksum, given the sum of all that it covers but for the ports.
    #[inline(always)]
    pub fn checksum(self, rest: u32) -> u16 {
        let [from, to] = self.ports();
        match !fold(rest + u32::from(from) + u32::from(to)) {
            // 0 would mean that there is none.
            0 => 0xffff,
            checksum => checksum,
        }
    }
}

/// Each doubling of a round-trip time is cut into 2 to this power buckets, so that a bucket is under 1% wide.
pub const PRECISION: u32 = 7;
/// The number of buckets, which is enough for any 32-bit number of nanoseconds.
pub const BUCKETS: usize = ((u32::BITS - PRECISION + 1) << PRECISION) as usize;

/// The bucket in which a round-trip time is counted.
pub fn bucket(nanos: u32) -> usize {
    let shift = (u32::BITS - 1 - PRECISION).saturating_sub(nanos.leading_zeros());
    ((shift << PRECISION) + (nanos >> shift)) as usize
}

/// The ones' complement sum of Internet checksums.
pub fn sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(pair.get(1).copied().unwrap_or(0));
    fold(bytes.chunks(2).map(word).sum())
}

fn fold(sum: u32) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}
