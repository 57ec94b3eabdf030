//! What the reflector and the harness agree on. Both compile this file.

/// The port of every server.
pub const SERVER_PORT: u16 = 7777;
/// The clients' ports count up from here.
pub const FIRST_CLIENT_PORT: u16 = 10_000;

/// The entries of the map `SLOTS`, each a `u64`. The harness writes the settings, and the reflector the counters.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Slot {
    /// Setting: how many client ports take turns. At 0, replies are absorbed instead of being sent back.
    Flows,
    /// Setting: the UDP length of every request, and so of every reply.
    UdpLength,
    /// Setting: the ones' complement sum of all that a request's UDP checksum covers, but for its source port.
    SumWithoutPort,
    /// Counter: replies that went back as requests.
    Reflected,
    /// Counter: replies that were absorbed.
    Absorbed,
}

/// The number of entries in `SLOTS`.
pub const SLOT_COUNT: u32 = Slot::Absorbed as u32 + 1;

/// The UDP checksum of a request from `port`.
pub fn checksum(sum_without_port: u16, port: u16) -> u16 {
    match !ones_complement_add(sum_without_port, port) {
        // 0 would mean that there is none.
        0 => 0xffff,
        checksum => checksum,
    }
}

/// The addition that Internet checksums are made of.
pub fn ones_complement_add(a: u16, b: u16) -> u16 {
    let sum = u32::from(a) + u32::from(b);
    (sum + (sum >> 16)) as u16
}
