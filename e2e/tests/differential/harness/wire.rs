//! The clients' end of the link, as whole frames.

use std::iter;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use etherparse::{IpNumber, LinkSlice, NetSlice, SlicedPacket, TransportSlice};
use net64_testbed::Host;
use nix::sys::socket::{LinkAddr, bind, recvfrom};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, eth};

use super::craft::Datagram;
use super::seen::{Contents, Frame, Mac, Random};

/// The port of VXLAN. A tunnel's frames are left out, because they also carry its neighbour discovery.
const VXLAN_PORT: u16 = 4789;
/// The types of ICMP's errors: unreachable, time exceeded and parameter problem.
const ICMPV4_ERRORS: [u8; 3] = [3, 11, 12];
/// ICMPv6 types from this one on are not errors.
const ICMPV6_ECHO_REQUEST: u8 = 128;

/// A packet socket on a host's interface.
pub struct Wire(OwnedFd);

impl Wire {
    pub fn open(host: &Host) -> Self {
        host.namespace.run(|| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket =
                rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, Some(eth::ALL)).unwrap();
            let entries = nix::ifaddrs::getifaddrs().unwrap().filter(|entry| entry.interface_name == host.iface);
            let link = entries.filter_map(|entry| entry.address?.as_link_addr().copied()).next().unwrap();
            bind(socket.as_raw_fd(), &link).unwrap();
            Self(socket)
        })
    }

    /// Sends a crafted datagram.
    pub fn send(&self, datagram: &Datagram) {
        for frame in datagram.frames() {
            assert_eq!(rustix::net::send(&self.0, &frame, SendFlags::empty()), Ok(frame.len()));
        }
    }

    /// Returns the frames that have arrived since the last call, but for the hosts' own chatter.
    pub fn take_frames(&self) -> Vec<Frame> {
        let mut buffer = vec![0; 1 << 16];
        let next = || {
            let (len, source) = recvfrom::<LinkAddr>(self.0.as_raw_fd(), &mut buffer).ok()?;
            let has_arrived = source?.pkttype() != libc::PACKET_OUTGOING;
            Some(parse(&buffer[..len]).filter(|_| has_arrived))
        };
        iter::from_fn(next).flatten().collect()
    }
}

/// Reads a frame's headers. Gives `None` for ARP, neighbour discovery, multicast reports and the like.
fn parse(bytes: &[u8]) -> Option<Frame> {
    let packet = SlicedPacket::from_ethernet(bytes).unwrap_or_else(|error| panic!("{error}: {}", hex::encode(bytes)));
    let LinkSlice::Ethernet2(ethernet) = packet.link.as_ref()? else { return None };
    let contents = contents(&packet)?;
    let source_mac = Mac(ethernet.source());
    let destination_mac = Mac(ethernet.destination());

    match packet.net? {
        NetSlice::Ipv4(ip) => {
            let header = ip.header();
            Some(Frame {
                source_mac,
                destination_mac,
                source: IpAddr::V4(header.source_addr()),
                destination: IpAddr::V4(header.destination_addr()),
                contents,
                len: header.total_len().into(),
                tos: header.slice()[1],
                ttl: header.ttl(),
                dont_fragment: header.dont_fragment(),
                has_flow_label: false,
                id: Random(header.identification().into()),
            })
        }
        NetSlice::Ipv6(ip) => {
            let header = ip.header();
            Some(Frame {
                source_mac,
                destination_mac,
                source: IpAddr::V6(header.source_addr()),
                destination: IpAddr::V6(header.destination_addr()),
                contents,
                len: header.header_len() + usize::from(header.payload_length()),
                tos: header.traffic_class(),
                ttl: header.hop_limit(),
                dont_fragment: false,
                has_flow_label: header.flow_label().value() != 0,
                id: Random(header.flow_label().value()),
            })
        }
        NetSlice::Arp(_) => None,
    }
}

fn contents(packet: &SlicedPacket) -> Option<Contents> {
    let payload = packet.ip_payload()?;
    match &packet.transport {
        Some(TransportSlice::Udp(udp)) if udp.destination_port() != VXLAN_PORT => {
            Some(Contents::Udp { source_port: udp.source_port(), destination_port: udp.destination_port() })
        }
        Some(TransportSlice::Icmpv4(icmp)) if ICMPV4_ERRORS.contains(&icmp.type_u8()) => {
            Some(Contents::IcmpError { kind: icmp.type_u8(), code: icmp.code_u8() })
        }
        Some(TransportSlice::Icmpv6(icmp)) if icmp.type_u8() < ICMPV6_ECHO_REQUEST => {
            Some(Contents::IcmpError { kind: icmp.type_u8(), code: icmp.code_u8() })
        }
        None if payload.fragmented => Some(Contents::Fragment),
        None if payload.ip_number == IpNumber::ENCAPSULATING_SECURITY_PAYLOAD => Some(Contents::Esp),
        _ => None,
    }
}
