//! What a router tells a node of its addresses, so that the node can foresee a send that must fail.

/// The addresses of one IP family that a router can send from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sources {
    /// The router does not say.
    #[default]
    Unknown,
    /// It has no address of this family.
    None,
    /// It has only loopback addresses.
    Loopback,
    /// It reaches what a wildcard socket does.
    Any,
}

/// The value of [`lane::ROUTING`](crate::lane::ROUTING). Zero says nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    /// The router's IPv4 addresses, in the first byte.
    pub ipv4: Sources,
    /// The router's IPv6 addresses, in the second byte.
    pub ipv6: Sources,
    /// Whether the node attached from the router's network namespace, in the third byte.
    pub shares_network: bool,
}

impl Routing {
    /// The addresses of one family.
    pub fn sources_for(self, is_ipv4: bool) -> Sources {
        if is_ipv4 { self.ipv4 } else { self.ipv6 }
    }

    /// The word that stands for this value.
    pub fn to_bits(self) -> u64 {
        u64::from_le_bytes([self.ipv4 as u8, self.ipv6 as u8, self.shares_network.into(), 0, 0, 0, 0, 0])
    }

    /// The value that a word stands for. What a later router may add counts as unknown.
    pub fn from_bits(bits: u64) -> Self {
        let sources_of = |byte| match byte {
            1 => Sources::None,
            2 => Sources::Loopback,
            3 => Sources::Any,
            _ => Sources::Unknown,
        };
        let [ipv4, ipv6, shares_network, ..] = bits.to_le_bytes();
        Self { ipv4: sources_of(ipv4), ipv6: sources_of(ipv6), shares_network: shares_network == 1 }
    }
}
