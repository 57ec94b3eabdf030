//! How much a pending session may be sent.
//!
//! Until its node accepts it, a session's source address may be forged, and replies would hit a third party. The SDK
//! applies this rule to refuse a send at the call, and the router applies it again because it trusts no node.

/// A pending session may be sent this many times what it has sent.
const FACTOR: u64 = 3;

/// The bytes of the IPv4 and UDP headers, which each datagram is charged for. Otherwise one large request would allow
/// thousands of empty replies.
pub const HEADER_BYTES: u64 = 28;

/// A count of the datagrams in one direction and of their payload bytes, packed to fit an atomic word. Both counts
/// saturate.
#[derive(Clone, Copy, Default, Debug, PartialEq, Eq)]
pub struct Tally(pub u64);

impl Tally {
    /// Returns this tally with one more datagram counted.
    #[must_use]
    pub fn plus(self, payload_len: u16) -> Self {
        let datagrams = self.datagrams().saturating_add(1);
        let bytes = self.bytes().saturating_add(payload_len.into());
        Self(u64::from(datagrams) << 32 | u64::from(bytes))
    }

    /// Returns this tally of replies with one more counted, or `None` if what was `received` does not allow that many.
    pub fn spend(self, payload_len: u16, received: Self) -> Option<Self> {
        let sent = self.plus(payload_len);
        let affordable = sent.bytes() < u32::MAX
            && sent.datagrams() < u32::MAX
            && u64::from(sent.bytes()) <= FACTOR * u64::from(received.bytes())
            && sent.wire_bytes() <= FACTOR * received.wire_bytes();
        affordable.then_some(sent)
    }

    /// How many datagrams the tally has counted.
    pub fn datagrams(self) -> u32 {
        (self.0 >> 32) as u32
    }

    fn bytes(self) -> u32 {
        self.0 as u32
    }

    fn wire_bytes(self) -> u64 {
        u64::from(self.bytes()) + HEADER_BYTES * u64::from(self.datagrams())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a session that sent one datagram of `request` bytes may be sent all of `replies`.
    fn affordable(request: u16, replies: &[u16]) -> bool {
        let received = Tally::default().plus(request);
        replies.iter().try_fold(Tally::default(), |sent, &len| sent.spend(len, received)).is_some()
    }

    #[test]
    fn three_times_the_payload_is_allowed_and_no_more() {
        assert!(affordable(100, &[300]) && affordable(100, &[100, 150, 50]));
        assert!(!affordable(100, &[301]) && !affordable(100, &[100, 150, 51]));
    }

    #[test]
    fn empty_replies_are_not_free() {
        assert!(affordable(0, &[0; 3]) && !affordable(0, &[0; 4]));
        assert!(!affordable(1000, &[0; 200]));
    }
}
