//! The things about a packet that a rule can read.

use libc::c_int;

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpVersion {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl IpVersion {
    /// Returns the length of an address.
    pub fn address_bytes(self) -> usize {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }

    /// Returns the value of [`Field::Family`] in a packet of this version.
    pub fn family(self) -> [u8; 1] {
        match self {
            Self::V4 => [libc::NFPROTO_IPV4 as u8],
            Self::V6 => [libc::NFPROTO_IPV6 as u8],
        }
    }

    /// Returns the value of [`Field::EtherType`] in a packet of this version.
    pub fn ether_type(self) -> [u8; 2] {
        match self {
            Self::V4 => (libc::ETH_P_IP as u16).to_be_bytes(),
            Self::V6 => (libc::ETH_P_IPV6 as u16).to_be_bytes(),
        }
    }
}

/// Something about a packet that a rule can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// Netfilter's number for the network protocol, in one byte.
    Family,
    /// The EtherType.
    EtherType,
    /// The transport protocol's number, in one byte.
    Protocol,
    /// The source or destination address.
    Address(IpVersion),
    /// The source port.
    SourcePort,
    /// The destination port.
    DestinationPort,
    /// The index of the interface that the packet came in by, in the host's byte order.
    InputIndex,
    /// The name of the interface that the packet came in by, padded with zeros to 16 bytes.
    InputName,
    /// The index of the interface that the packet goes out by, in the host's byte order.
    OutputIndex,
    /// The name of the interface that the packet goes out by, padded with zeros to 16 bytes.
    OutputName,
    /// Whether the packet is for this host, a broadcast or a multicast, in one byte.
    PacketType,
    /// The bit for the connection's state, in four bytes in the host's byte order.
    ConnectionState,
    /// The bits of the connection's status, in four bytes in the host's byte order.
    ConnectionStatus,
    /// How many packets or bytes the connection has carried.
    ConnectionCounters,
    /// The length of the packet or of its payload.
    Length,
    /// The payload, or a part of a header that differs from packet to packet, such as a checksum.
    Content,
    /// The TTL or hop limit.
    Ttl,
    /// The TOS or traffic class, or IPv6's flow label.
    Tos,
    /// The source or destination MAC address.
    MacAddress,
    /// A VLAN tag.
    Vlan,
    /// A random number, or one that counts packets.
    Random,
    /// The date or the time of day.
    Time,
    /// The user, group or cgroup of the packet's socket.
    Owner,
    /// Anything else.
    Other,
}

impl Field {
    /// Names `len` bytes at `offset` in the header `base`. An IP header can be read only if its version is known.
    pub(super) fn of_payload(base: c_int, offset: usize, len: usize, version: Option<IpVersion>) -> Self {
        match (base, version) {
            (libc::NFT_PAYLOAD_LL_HEADER, _) => match (offset, len) {
                (0..12, _) => Self::MacAddress,
                (12, 2) => Self::EtherType,
                _ => Self::Vlan,
            },
            (libc::NFT_PAYLOAD_NETWORK_HEADER, Some(IpVersion::V4)) => match (offset, len) {
                (0, 2) | (1, _) => Self::Tos,
                (2, _) => Self::Length,
                (8, _) => Self::Ttl,
                (9, 1) => Self::Protocol,
                (12 | 16, ..=4) => Self::Address(IpVersion::V4),
                (4 | 10 | 28.., _) => Self::Content,
                _ => Self::Other,
            },
            (libc::NFT_PAYLOAD_NETWORK_HEADER, Some(IpVersion::V6)) => match (offset, len) {
                (0, 2..) | (1..4, _) => Self::Tos,
                (4, _) => Self::Length,
                (6, 1) => Self::Protocol,
                (7, _) => Self::Ttl,
                (8 | 24, ..=16) => Self::Address(IpVersion::V6),
                (48.., _) => Self::Content,
                _ => Self::Other,
            },
            (libc::NFT_PAYLOAD_NETWORK_HEADER, None) if offset < 28 => Self::Other,
            (libc::NFT_PAYLOAD_TRANSPORT_HEADER, _) => match (offset, len) {
                (0, ..=2) => Self::SourcePort,
                (2, ..=2) => Self::DestinationPort,
                (0, 4) | (1 | 3, 1) => Self::Other,
                (4, ..=2) => Self::Length,
                _ => Self::Content,
            },
            _ => Self::Content,
        }
    }

    /// Returns the offsets in the header `base` at which one field ends and another starts.
    pub(super) fn boundaries(base: c_int, version: Option<IpVersion>) -> &'static [usize] {
        match (base, version) {
            (libc::NFT_PAYLOAD_LL_HEADER, _) => &[12, 14],
            (libc::NFT_PAYLOAD_NETWORK_HEADER, Some(IpVersion::V4)) => &[2, 4, 6, 8, 9, 10, 12, 16, 20],
            (libc::NFT_PAYLOAD_NETWORK_HEADER, Some(IpVersion::V6)) => &[4, 6, 7, 8, 24, 40],
            (libc::NFT_PAYLOAD_TRANSPORT_HEADER, _) => &[2, 4, 6],
            _ => &[],
        }
    }

    /// Names a key of the `meta` expression, and gives its length, or the least that it has.
    pub(super) fn of_meta(key: c_int) -> (Self, usize) {
        const NFT_META_TIME_NS: c_int = 30;
        const NFT_META_TIME_HOUR: c_int = 32;

        match key {
            libc::NFT_META_NFPROTO => (Self::Family, 1),
            libc::NFT_META_PROTOCOL => (Self::EtherType, 2),
            libc::NFT_META_L4PROTO => (Self::Protocol, 1),
            libc::NFT_META_IIF => (Self::InputIndex, 4),
            libc::NFT_META_IIFNAME => (Self::InputName, libc::IFNAMSIZ),
            libc::NFT_META_OIF => (Self::OutputIndex, 4),
            libc::NFT_META_OIFNAME => (Self::OutputName, libc::IFNAMSIZ),
            libc::NFT_META_PKTTYPE => (Self::PacketType, 1),
            libc::NFT_META_LEN => (Self::Length, 4),
            libc::NFT_META_SKUID | libc::NFT_META_SKGID | libc::NFT_META_CGROUP => (Self::Owner, 4),
            libc::NFT_META_PRANDOM => (Self::Random, 4),
            NFT_META_TIME_NS..=NFT_META_TIME_HOUR => (Self::Time, 1),
            _ => (Self::Other, 1),
        }
    }

    /// Names a key of the `ct` expression, and gives its length, or the least that it has.
    pub(super) fn of_conntrack(key: c_int) -> (Self, usize) {
        match key {
            libc::NFT_CT_STATE => (Self::ConnectionState, 4),
            libc::NFT_CT_STATUS => (Self::ConnectionStatus, 4),
            libc::NFT_CT_PROTOCOL => (Self::Protocol, 1),
            libc::NFT_CT_PKTS | libc::NFT_CT_BYTES | libc::NFT_CT_AVGPKT => (Self::ConnectionCounters, 8),
            _ => (Self::Other, 1),
        }
    }
}
