//! The Ethernet frame from which every open-loop request is made.

use std::net::Ipv4Addr;

use super::shared::sum;

const IP_HEADER_BYTES: u16 = 20;
pub const UDP_HEADER_BYTES: u16 = 8;

/// The offsets in the frame of what differs between requests.
pub const PORTS_AT: u32 = 34;
pub const CHECKSUM_AT: u32 = 40;
pub const PROBE_AT: u32 = 42;

/// The addresses of one host.
pub struct Endpoint<'a> {
    pub mac: &'a [u8],
    pub ip: Ipv4Addr,
}

/// A request that is complete but for its ports, its UDP checksum and its probe, which are zero.
pub struct RequestTemplate {
    pub frame: Vec<u8>,
    /// The ones' complement sum of all that the UDP checksum covers, but for the ports and the probe.
    pub constant_sum: u16,
}

impl RequestTemplate {
    pub fn new(client: Endpoint<'_>, server: Endpoint<'_>, payload: &[u8]) -> Self {
        let protocol = libc::IPPROTO_UDP as u8;
        let udp_length = UDP_HEADER_BYTES + payload.len() as u16;
        let ip_length = (IP_HEADER_BYTES + udp_length).to_be_bytes();
        let udp_length = udp_length.to_be_bytes();
        let addresses = [client.ip.octets(), server.ip.octets()].concat();

        let ethernet = [server.mac, client.mac, &(libc::ETH_P_IP as u16).to_be_bytes()].concat();

        // The IP header up to its checksum: no options, don't fragment, and 64 hops.
        let ip_start = [&[0x45, 0][..], &ip_length, &[0, 0, 0x40, 0, 64, protocol]].concat();
        let ip_checksum = !sum(&[&ip_start[..], &addresses].concat());
        let ip = [&ip_start[..], &ip_checksum.to_be_bytes(), &addresses].concat();

        let udp = [&[0; 4][..], &udp_length, &[0; 2], payload].concat();
        let pseudo_header = [&addresses[..], &[0, protocol], &udp_length].concat();
        let constant_sum = sum(&[&pseudo_header[..], &udp].concat());

        Self { frame: [ethernet, ip, udp].concat(), constant_sum }
    }
}
