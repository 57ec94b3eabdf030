//! The XDP program: it steers ordinary UDP datagrams for the served addresses and ports into AF_XDP.
//!
//! Everything else goes on to the kernel untouched. That includes unusual datagrams for a served port (fragments, IP
//! options, VLAN tags, oversized frames), which the kernel then delivers to the router's companion socket.

#![no_std]
#![no_main]

#[expect(dead_code, reason = "the names are for loaders")]
#[path = "../../abi/src/xdp.rs"]
mod abi;
mod frame;
mod headers;
mod maps;

use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::frame::Frame;
use crate::headers::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, Headers, Ip, Ipv4, Ipv6};

#[xdp]
fn net64(context: XdpContext) -> u32 {
    let frame = Frame::new(&context);
    let ours = match frame.ethernet().map(|ethernet| ethernet.ether_type) {
        Some(ETHER_TYPE_IPV4) => frame.udp_over_ipv4().is_some_and(|headers| is_ours::<Ipv4>(&frame, headers)),
        Some(ETHER_TYPE_IPV6) => frame.udp_over_ipv6().is_some_and(|headers| is_ours::<Ipv6>(&frame, headers)),
        _ => false,
    };
    if ours { maps::redirect_or_pass(context.rx_queue_index()) } else { XDP_PASS }
}

/// The cheapest test comes first: most of the host's other traffic leaves at the port.
#[inline(always)]
fn is_ours<I: Ip>(frame: &Frame<'_>, headers: &Headers<I>) -> bool {
    maps::serves_port(headers.udp.destination_port())
        && headers.ethernet.is_unicast()
        && headers.ip.is_plain_udp()
        && headers.unpadded_len().is_some_and(|unpadded| (unpadded..=maps::max_frame_len()).contains(&frame.len()))
        && maps::serves_address(&headers.ip.destination())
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
