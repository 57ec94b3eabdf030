//! The benchmark's XDP programs: its clients, which cost a small part of what sockets would, and two for the rivals.

#![no_std]
#![no_main]

mod raw;
mod shared;

use core::mem;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::shared::{FIRST_CLIENT_PORT, Probe, SERVER_PORT, Slot};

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
/// worked out from what its payload should be, so one that the server damaged is refused on the next lap.
#[xdp]
fn reflect(mut context: XdpContext) -> u32 {
    let Some(packet) = raw::packet(&mut context).filter(|packet| packet.is_reply()) else {
        // ARP, above all.
        return XDP_PASS;
    };
    if raw::get(Slot::Bounces) == 0 {
        raw::add(Slot::Absorbed, 1);
        let Probe { due, requests, .. } = packet.probe;
        if requests != 0 {
            raw::add(Slot::Answered, requests.into());
            raw::count_round_trip(shared::bucket(raw::now().wrapping_sub(due).min(u32::MAX.into()) as u32));
        }
        return XDP_DROP;
    }
    // A swap leaves the IP checksum right. The UDP checksum cannot be adjusted in the same way: a kernel socket leaves
    // it for the hardware to finish, and veth never does.
    mem::swap(&mut packet.source_mac, &mut packet.destination_mac);
    mem::swap(&mut packet.source_ip, &mut packet.destination_ip);
    packet.address(Client::of(raw::add(Slot::Bounced, 1)), 0);
    XDP_TX
}

/// Sends requests on a schedule, whatever becomes of them. It is not attached: the kernel runs it again and again on
/// copies of one request, and it lets through those that are due.
#[xdp]
fn send(mut context: XdpContext) -> u32 {
    let Some(packet) = raw::packet(&mut context) else { return XDP_DROP };
    let (now, sent) = (raw::now(), raw::get(Slot::Sent));
    let due = if sent == 0 { now } else { raw::get(Slot::Due) };
    if sent >= raw::get(Slot::Total) {
        return XDP_DROP;
    }
    if due > raw::get(Slot::Burst) {
        if now < due.max(raw::get(Slot::Burst) + raw::get(Slot::Moderation)) {
            return XDP_DROP;
        }
        raw::set(Slot::Burst, now);
    }
    raw::set(Slot::Sent, sent + 1);
    raw::set(Slot::Due, due + raw::get(Slot::Gap) + u64::from(raw::random()) % raw::get(Slot::Jitter).max(1));

    let client = Client::of(sent);
    // Stamped with when it should have left, so that a late sender cannot flatter the server.
    packet.probe = Probe { due, requests: 1, player: client.player.into() };
    let halves = |word: u32| u32::from(u16::from_be(word as u16)) + u32::from(u16::from_be((word >> 16) as u16));
    packet.address(client, halves(due as u32) + halves((due >> 32) as u32) + halves(1) + halves(client.player.into()));
    XDP_TX
}

/// Leaves every packet to the kernel. On a server's end, it makes veth receive through NAPI.
#[xdp]
fn pass(_: XdpContext) -> u32 {
    XDP_PASS
}

/// Gives the requests to the rival on AF_XDP.
#[xdp]
fn steer(mut context: XdpContext) -> u32 {
    match raw::packet(&mut context) {
        Some(packet) if packet.is_udp() && packet.destination_port == SERVER_PORT.to_be_bytes() => {
            raw::redirect_to_socket()
        }
        _ => XDP_PASS,
    }
}

#[derive(Clone, Copy)]
struct Client {
    server: u16,
    player: u16,
}

impl Client {
    /// Whose turn it is to send the request with this number.
    #[inline(always)]
    fn of(request: u64) -> Self {
        let (flow, ports) = (request % raw::get(Slot::Flows).max(1), raw::get(Slot::Ports).max(1));
        Self { server: (flow % ports) as u16, player: (flow / ports) as u16 }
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
    fn is_reply(&self) -> bool {
        self.is_udp()
            && u64::from(u16::from_be_bytes(self.source_port).wrapping_sub(SERVER_PORT)) < raw::get(Slot::Ports)
            && u64::from(u16::from_be_bytes(self.udp_length)) == raw::get(Slot::ReplyLength)
    }

    /// Sets the ports, and the checksum, given the sum of the probe's 16-bit words.
    #[inline(always)]
    fn address(&mut self, client: Client, probe_sum: u32) {
        let (from, to) = (FIRST_CLIENT_PORT + client.player, SERVER_PORT + client.server);
        self.source_port = from.to_be_bytes();
        self.destination_port = to.to_be_bytes();
        let sum = raw::get(Slot::ConstantSum) as u32 + u32::from(from) + u32::from(to) + probe_sum;
        self.udp_checksum = match !shared::fold(sum) {
            // 0 would mean that there is none.
            0 => [0xff; 2],
            checksum => checksum.to_be_bytes(),
        };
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
