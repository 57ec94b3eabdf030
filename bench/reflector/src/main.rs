//! The benchmark's clients: an XDP program that turns each reply into the next client's request.
//!
//! A fixed window of packets therefore circulates as fast as the server can echo it, for a small part of what sockets
//! would cost. Every request has the same payload. Its checksum is worked out from what that payload should be, so a
//! server that damages one has it refused on the next lap, and the window comes home short.

#![no_std]
#![no_main]

mod raw;
mod shared;

use core::mem;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::shared::{FIRST_CLIENT_PORT, SERVER_PORT, Slot};

const ETHER_TYPE_IPV4: u16 = 0x0800;
const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
const PROTOCOL_UDP: u8 = 17;

/// Ethernet, IPv4 without options, and UDP.
#[repr(C)]
struct Headers {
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
}

#[xdp]
fn reflect(mut context: XdpContext) -> u32 {
    let Some(headers) = raw::headers(&mut context).filter(|headers| is_reply(headers)) else {
        // ARP, above all.
        return XDP_PASS;
    };
    let flows = raw::get(Slot::Flows);
    if flows == 0 {
        raw::increment(Slot::Absorbed);
        return XDP_DROP;
    }
    let port = FIRST_CLIENT_PORT + (raw::increment(Slot::Reflected) % flows) as u16;

    // A swap leaves the IP checksum right. The UDP checksum cannot be adjusted in the same way: a kernel socket leaves
    // it for the hardware to finish, and veth never does.
    mem::swap(&mut headers.source_mac, &mut headers.destination_mac);
    mem::swap(&mut headers.source_ip, &mut headers.destination_ip);
    headers.source_port = port.to_be_bytes();
    headers.destination_port = SERVER_PORT.to_be_bytes();
    headers.udp_checksum = shared::checksum(raw::get(Slot::SumWithoutPort) as u16, port).to_be_bytes();
    XDP_TX
}

#[inline(always)]
fn is_reply(headers: &Headers) -> bool {
    u16::from_be_bytes(headers.ether_type) == ETHER_TYPE_IPV4
        && headers.version_and_length == IPV4_WITHOUT_OPTIONS
        && headers.protocol == PROTOCOL_UDP
        && u16::from_be_bytes(headers.source_port) == SERVER_PORT
        && u64::from(u16::from_be_bytes(headers.udp_length)) == raw::get(Slot::UdpLength)
}

/// Leaves every packet to the kernel. On the server's end, it is one way to make veth receive through NAPI.
#[xdp]
fn pass(_: XdpContext) -> u32 {
    XDP_PASS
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
