//! The benchmark's XDP programs: its clients, which cost a small part of what sockets would, and three for the rivals.

#![no_std]
#![no_main]

mod raw;
#[allow(dead_code, reason = "some is for the harness alone")]
mod shared;

use core::mem;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::shared::{Client, Probe, SERVER_PORT, Slot};

const ETHER_TYPE_IPV4: u16 = 0x0800;
const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
const PROTOCOL_UDP: u8 = 17;

/// Ethernet, IPv4 without options, UDP, and the start of the payload.
#[repr(C)]
struct Packet {
    destination_mac: [u8; 6],
    source_mac: [u8; 6],
    ether_type: [u8; 2],
    version_and_length: u8,
    _service_to_time_to_live: [u8; 8],
    protocol: u8,
    _ip_checksum: [u8; 2],
    source_ip: [u8; 4],
    destination_ip: [u8; 4],
    source_port: [u8; 2],
    destination_port: [u8; 2],
    udp_length: [u8; 2],
    udp_checksum: [u8; 2],
    probe: Probe,
}

/// Takes the replies, on the clients' interface. Each is either timed and dropped, or turned into the next request.
///
/// In the second case a fixed window of packets circulates as fast as the server can echo it. A request's checksum is
/// worked out from what its payload should be, so one that the server damaged is refused the next time round.
#[xdp]
fn reflect(mut context: XdpContext) -> u32 {
    let Some(packet) = raw::packet(&mut context).filter(|packet| packet.is_reply()) else {
        // Most of these are ARP.
        return XDP_PASS;
    };
    if raw::get(Slot::Bounces) == 0 {
        raw::add(Slot::Absorbed, 1);
        let Probe { due, requests, .. } = packet.probe;
        if requests != 0 {
            raw::add(Slot::Answered, requests.into());
            let round_trip_ns = raw::now().wrapping_sub(due).min(u32::MAX.into()) as u32;
            raw::count_round_trip(shared::bucket(round_trip_ns));
        }
        return XDP_DROP;
    }
    // A swap leaves the IP checksum right. The UDP checksum cannot be adjusted in the same way: a kernel socket leaves
    // it for the hardware to finish, and veth never does.
    mem::swap(&mut packet.source_mac, &mut packet.destination_mac);
    mem::swap(&mut packet.source_ip, &mut packet.destination_ip);
    let client = Client::of(raw::add(Slot::Bounced, 1), raw::get(Slot::Flows), raw::get(Slot::Ports));
    [packet.source_port, packet.destination_port] = client.ports().map(u16::to_be_bytes);
    packet.udp_checksum = client.checksum(raw::get(Slot::ConstantSum) as u32).to_be_bytes();
    XDP_TX
}

/// Passes the open-loop sender's requests on to the clients' interface.
#[xdp]
fn relay(mut context: XdpContext) -> u32 {
    match raw::packet(&mut context) {
        Some(packet) if packet.is_udp() => raw::redirect_to_interface(raw::get(Slot::RelayTo) as u32),
        _ => XDP_DROP,
    }
}

/// Leaves every packet to the kernel. On a server's end, it makes veth receive through NAPI.
#[xdp]
fn pass(_: XdpContext) -> u32 {
    XDP_PASS
}

/// Sends each request back from the driver, which is the least that any echo can cost.
#[xdp]
fn echo(mut context: XdpContext) -> u32 {
    let Some(packet) = raw::packet(&mut context).filter(|packet| packet.is_request()) else { return XDP_PASS };
    mem::swap(&mut packet.source_mac, &mut packet.destination_mac);
    mem::swap(&mut packet.source_ip, &mut packet.destination_ip);
    mem::swap(&mut packet.source_port, &mut packet.destination_port);
    XDP_TX
}

/// Gives the requests to the rival on AF_XDP.
#[xdp]
fn steer(mut context: XdpContext) -> u32 {
    match raw::packet(&mut context) {
        Some(packet) if packet.is_request() => raw::redirect_to_socket(),
        _ => XDP_PASS,
    }
}

impl Packet {
    #[inline(always)]
    fn is_udp(&self) -> bool {
        u16::from_be_bytes(self.ether_type) == ETHER_TYPE_IPV4
            && self.version_and_length == IPV4_WITHOUT_OPTIONS
            && self.protocol == PROTOCOL_UDP
    }

    #[inline(always)]
    fn is_request(&self) -> bool {
        self.is_udp() && self.destination_port == SERVER_PORT.to_be_bytes()
    }

    #[inline(always)]
    fn is_reply(&self) -> bool {
        self.is_udp()
            && u64::from(u16::from_be_bytes(self.source_port).wrapping_sub(SERVER_PORT)) < raw::get(Slot::Ports)
            && u64::from(u16::from_be_bytes(self.udp_length)) == raw::get(Slot::ReplyLength)
    }
}

#[allow(unsafe_code)]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses an endless loop, so a program that could panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
