//! The 64-bit name of an endpoint.

use core::fmt;

/// Names a node or a client's session for its whole life.
///
/// From the top, an address has 2 bits of kind, 10 of host number, 22 of index and 30 of generation. An index is used
/// again only with the next generation, so an address that has gone stale names nobody.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Address(u64);

const GENERATION_BITS: u32 = 30;
const INDEX_BITS: u32 = 22;
const HOST_BITS: u32 = 10;
const HOST_SHIFT: u32 = GENERATION_BITS + INDEX_BITS;
const KIND_SHIFT: u32 = HOST_SHIFT + HOST_BITS;
const _: () = assert!(KIND_SHIFT + 2 == u64::BITS);

const SESSION: u64 = 1;
const NODE: u64 = 2;

impl Address {
    /// How many host numbers there are.
    pub const HOSTS: u16 = 1 << HOST_BITS;
    /// How many indices there are for each kind on a host.
    pub const INDICES: u32 = 1 << INDEX_BITS;
    /// How many generations an index goes through before the first comes round again.
    pub const GENERATIONS: u32 = 1 << GENERATION_BITS;

    /// The address of a session. Each part is taken modulo its range.
    #[inline]
    pub const fn session(host: u16, index: u32, generation: u32) -> Self {
        Self::new(SESSION, host, index, generation)
    }

    /// The address of a node. Each part is taken modulo its range.
    pub const fn node(host: u16, index: u32, generation: u32) -> Self {
        Self::new(NODE, host, index, generation)
    }

    #[inline]
    const fn new(kind: u64, host: u16, index: u32, generation: u32) -> Self {
        Self(
            kind << KIND_SHIFT
                | ((host % Self::HOSTS) as u64) << HOST_SHIFT
                | ((index % Self::INDICES) as u64) << GENERATION_BITS
                | (generation % Self::GENERATIONS) as u64,
        )
    }

    /// Returns this address with an index and a generation filled in. Its own must be zero, and the new ones must be
    /// within their ranges.
    #[inline]
    pub const fn with(self, index: u32, generation: u32) -> Self {
        debug_assert!(self.index() == 0 && self.generation() == 0);
        debug_assert!(index < Self::INDICES && generation < Self::GENERATIONS);
        Self(self.0 | (index as u64) << GENERATION_BITS | generation as u64)
    }

    /// The address with these bits. Any 64 bits are an address, though most name nobody.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The address as it is stored and sent.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The endpoint's position in its host's table of sessions, or of nodes.
    #[inline]
    pub const fn index(self) -> u32 {
        (self.0 >> GENERATION_BITS) as u32 % Self::INDICES
    }

    /// The number that tells this endpoint from the others that have had its index.
    #[inline]
    pub const fn generation(self) -> u32 {
        self.0 as u32 % Self::GENERATIONS
    }

    /// Whether the address is of the kind that names a session.
    #[inline]
    pub const fn is_session(self) -> bool {
        self.0 >> KIND_SHIFT == SESSION
    }

    /// Returns this address's index if it has the kind and the host of `first`, and otherwise a number above any index.
    /// The index of `first` must be zero. One bounds check of the result thus checks kind, host and index together.
    #[inline]
    pub const fn index_beside(self, first: Self) -> u64 {
        (self.0 ^ first.0) >> GENERATION_BITS
    }

    /// The number of the host whose router made the address.
    #[inline]
    pub const fn host(self) -> u16 {
        (self.0 >> HOST_SHIFT) as u16 % Self::HOSTS
    }
}

/// `s0.17.3` is the session on host 0 with index 17 and generation 3. A node's address starts with `n`.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.0 >> KIND_SHIFT {
            SESSION => 's',
            NODE => 'n',
            _ => '?',
        };
        write!(f, "{kind}{}.{}.{}", self.host(), self.index(), self.generation())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::string::ToString;

    use super::*;

    #[test]
    fn parts_do_not_spill_into_each_other() {
        assert_eq!(Address::session(1023, 0, 0).to_string(), "s1023.0.0");
        assert_eq!(Address::node(0, Address::INDICES - 1, 0).to_string(), "n0.4194303.0");
        assert_eq!(Address::session(0, 0, Address::GENERATIONS - 1).to_string(), "s0.0.1073741823");
        assert_eq!(Address::session(Address::HOSTS, Address::INDICES, Address::GENERATIONS).to_string(), "s0.0.0");
    }
}
