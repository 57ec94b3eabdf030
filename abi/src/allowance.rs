//! How much a pending session may be sent.
//!
//! Until its node accepts it, a session's source address may be forged, and replies would hit a third party. The SDK
//! applies this rule to refuse a send at the call, and the router applies it again because it trusts no node.

const FACTOR: u64 = 3;

/// The IPv4 and UDP headers. Without a price for them, one large request could buy thousands of empty replies.
const HEADER_BYTES: u64 = 28;

/// Datagrams and their payload bytes in one direction, packed to fit an atomic word. Both counts saturate.
#[derive(Clone, Copy, Default, Debug, PartialEq, Eq)]
pub struct Tally(pub u64);

impl Tally {
    /// This tally and one more datagram.
    #[must_use]
    pub fn plus(self, payload_len: u16) -> Self {
        let datagrams = self.datagrams().saturating_add(1);
        let bytes = self.bytes().saturating_add(payload_len.into());
        Self(u64::from(datagrams) << 32 | u64::from(bytes))
    }

    /// The largest payload that may be sent next to a session that has sent us `self` and been sent `sent`, or
    /// `None` if not even an empty one may.
    pub fn allows(self, sent: Self) -> Option<u64> {
        if sent.bytes() == u32::MAX || sent.datagrams() == u32::MAX {
            return None;
        }
        let by_payload = (FACTOR * u64::from(self.bytes())).checked_sub(sent.bytes().into())?;
        let by_wire = (FACTOR * self.wire_bytes()).checked_sub(sent.wire_bytes() + HEADER_BYTES)?;
        Some(by_payload.min(by_wire))
    }

    fn datagrams(self) -> u32 {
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

    #[test]
    fn three_times_the_payload_is_allowed_and_no_more() {
        let received = Tally::default().plus(100);
        assert_eq!(received.allows(Tally::default()), Some(300));
        assert_eq!(received.allows(Tally::default().plus(100).plus(150)), Some(50));
        assert_eq!(Tally::default().allows(Tally::default()), None);
    }

    #[test]
    fn empty_replies_are_not_free() {
        let received = Tally::default().plus(0);
        let two = Tally::default().plus(0).plus(0);
        assert_eq!(received.allows(two), Some(0));
        assert_eq!(received.allows(two.plus(0)), None);
    }
}
