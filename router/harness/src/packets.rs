//! Clients' packets and the replies to them, built and checked by etherparse, which shares no code with the engine.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6FragmentHeader, Ipv6Header, LinkSlice, NetSlice,
    PacketBuilder, SlicedPacket, TransportSlice,
};
use net64_abi::packet::{Datagram, Flow, Span};
use net64_engine::NodeSlot;

pub const PORT: u16 = 7777;
/// The index of the device that has [`ROUTER_MAC`].
pub const INTERFACE: u32 = 2;
pub const ROUTER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub(crate) const CLIENT_MAC: [u8; 6] = [2, 0xc1, 0xc2, 0xc3, 0xc4, 0xc5];

/// All that the headers of a frame say, but for their lengths and checksums.
#[derive(Clone, Copy, Debug)]
pub struct Headers {
    pub source_mac: [u8; 6],
    pub destination_mac: [u8; 6],
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub tos: u8,
    pub ttl: u8,
    /// Only IPv4 has this bit.
    pub dont_fragment: bool,
    /// Only IPv6 has a flow label.
    pub flow_label: u32,
    /// Only IPv4 has an id.
    pub id: u16,
    /// Whether the frame is marked as a first fragment. It has all of its payload even so.
    pub is_fragment: bool,
}

impl Headers {
    /// The Ethernet frame with these headers and this payload.
    pub fn frame(&self, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        let ip = PacketBuilder::ethernet2(self.source_mac, self.destination_mac).ip(self.ip());
        ip.udp(self.source.port(), self.destination.port()).write(&mut frame, payload).unwrap();
        frame
    }

    fn ip(&self) -> IpHeaders {
        match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let header = Ipv4Header {
                    source: source.octets(),
                    destination: destination.octets(),
                    dscp: (self.tos >> 2).try_into().unwrap(),
                    ecn: (self.tos & 3).try_into().unwrap(),
                    time_to_live: self.ttl,
                    identification: self.id,
                    dont_fragment: self.dont_fragment,
                    more_fragments: self.is_fragment,
                    ..Ipv4Header::default()
                };
                IpHeaders::Ipv4(header, Default::default())
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let header = Ipv6Header {
                    source: source.octets(),
                    destination: destination.octets(),
                    traffic_class: self.tos,
                    flow_label: self.flow_label.try_into().unwrap(),
                    hop_limit: self.ttl,
                    ..Ipv6Header::default()
                };
                let fragment =
                    self.is_fragment.then(|| Ipv6FragmentHeader::new(IpNumber::UDP, Default::default(), true, 1));
                IpHeaders::Ipv6(header, Ipv6Extensions { fragment, ..Ipv6Extensions::default() })
            }
            _ => panic!("{self:?} mixes families"),
        }
    }
}

/// A client, and the address of the router's that it sends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Client {
    pub mac: [u8; 6],
    pub address: SocketAddr,
    pub server: SocketAddr,
    /// The TOS of the client's packets.
    pub tos: u8,
}

impl Client {
    pub fn v4(number: u32) -> Self {
        Self::new(Ipv4Addr::from_bits(0x0a00_0001 + number).into(), Ipv4Addr::new(192, 0, 2, 1).into())
    }

    pub fn v6(number: u32) -> Self {
        let address = |network: u128, host: u32| Ipv6Addr::from_bits(network << 80 | u128::from(host)).into();
        Self::new(address(0x2001_0db8_000c, number), address(0x2001_0db8_0005, 1))
    }

    /// The client with this number, of a family chosen at random.
    pub fn of_any_family(number: u32, random: &mut fastrand::Rng) -> Self {
        if random.usize(..2) == 0 { Self::v4(number) } else { Self::v6(number) }
    }

    pub fn of_each_family() -> [Self; 2] {
        [Self::v4(0), Self::v6(0)]
    }

    fn new(ip: IpAddr, server: IpAddr) -> Self {
        Self { mac: CLIENT_MAC, address: (ip, 40_000).into(), server: (server, PORT).into(), tos: 0 }
    }

    /// This client, sending to another served port.
    pub fn on_port(mut self, port: u16) -> Self {
        self.server.set_port(port);
        self
    }

    pub fn flow(self) -> Flow {
        Flow::new(self.address, self.server)
    }

    /// The length of the Ethernet, IP and UDP headers. The UDP checksum is their last two bytes.
    pub fn header_len(self) -> usize {
        if self.address.is_ipv4() { 42 } else { 62 }
    }

    /// The Ethernet frame in which the client sends this payload.
    pub fn frame(self, payload: &[u8]) -> Vec<u8> {
        let headers = Headers {
            source_mac: self.mac,
            destination_mac: ROUTER_MAC,
            source: self.address,
            destination: self.server,
            tos: self.tos,
            ttl: 64,
            dont_fragment: true,
            flow_label: 0,
            id: 0,
            is_fragment: false,
        };
        headers.frame(payload)
    }

    /// Two bytes of payload for which the UDP checksum comes out as zero, in either direction.
    pub fn payload_that_sums_to_zero(self) -> [u8; 2] {
        let frame = self.frame(&[0, 0]);
        [frame[self.header_len() - 2], frame[self.header_len() - 1]]
    }
}

/// Puts the checksums of a damaged frame right, as far as it has room for them, so that the damage is looked at.
pub fn fix_checksums(frame: &mut [u8]) -> Option<()> {
    let is_ipv4 = frame.get(12..14)? == [8, 0];
    let addresses = if is_ipv4 { 26 } else { 22 };
    let udp = if is_ipv4 { 34 } else { 54 };
    let len = <[u8; 2]>::try_from(&frame.get(udp..udp + 8)?[4..6]).ok()?;

    if is_ipv4 {
        frame[24..26].fill(0);
        let checksum = Sum16BitWords::new().add_slice(&frame[14..udp]).ones_complement();
        frame[24..26].copy_from_slice(&checksum.to_ne_bytes());
    }

    frame[udp + 6..udp + 8].fill(0);
    let covered = frame.get(addresses..udp + usize::from(u16::from_be_bytes(len)))?;
    let checksum = Sum16BitWords::new().add_2bytes([0, 17]).add_2bytes(len).add_slice(covered);
    frame[udp + 6..udp + 8].copy_from_slice(&checksum.to_ones_complement_with_no_zero().to_ne_bytes());
    Some(())
}

/// Something that left the router.
#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Frame { span: Span, bytes: Vec<u8> },
    Datagram { node: NodeSlot, datagram: Datagram, payload: Vec<u8> },
}

impl Reply {
    pub fn is_frame(&self) -> bool {
        matches!(self, Self::Frame { .. })
    }

    /// Whether the reply went through the kernel, and asked to be shown its frame.
    pub fn wants_frame(&self) -> bool {
        matches!(self, Self::Datagram { datagram, .. } if datagram.wants_frame)
    }

    /// Where the reply lay in the frame memory.
    pub fn span(&self) -> Span {
        match self {
            Self::Frame { span, .. } => *span,
            Self::Datagram { datagram, .. } => datagram.payload,
        }
    }

    /// The payload, after checking that the reply is well formed and addressed to `client`.
    #[track_caller]
    pub fn payload_for(&self, client: Client) -> &[u8] {
        let bytes = match self {
            Self::Frame { bytes, .. } => bytes,
            Self::Datagram { datagram, payload, .. } => {
                assert_eq!(datagram.flow, client.flow());
                return payload;
            }
        };

        let packet = SlicedPacket::from_ethernet(bytes).unwrap();
        let (Some(LinkSlice::Ethernet2(ethernet)), Some(TransportSlice::Udp(udp))) = (packet.link, packet.transport)
        else {
            panic!("not UDP over Ethernet: {bytes:02x?}");
        };
        let (from, to, checksum): (IpAddr, IpAddr, _) = match packet.net {
            Some(NetSlice::Ipv4(ip)) => {
                let ip = ip.header().to_header();
                assert_eq!(ip.header_checksum, ip.calc_header_checksum());
                (ip.source.into(), ip.destination.into(), udp.to_header().calc_checksum_ipv4(&ip, udp.payload()))
            }
            Some(NetSlice::Ipv6(ip)) => {
                let ip = ip.header().to_header();
                (ip.source.into(), ip.destination.into(), udp.to_header().calc_checksum_ipv6(&ip, udp.payload()))
            }
            other => panic!("not IP: {other:?}"),
        };

        assert_eq!(SocketAddr::new(to, udp.destination_port()), client.address);
        assert_eq!(SocketAddr::new(from, udp.source_port()), client.server);
        assert_eq!((ethernet.source(), ethernet.destination()), (ROUTER_MAC, client.mac));
        assert_eq!(udp.checksum(), checksum.unwrap());
        assert_eq!(bytes.len(), client.header_len() + udp.payload().len());
        udp.payload()
    }
}
