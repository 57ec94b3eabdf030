//! The XDP program: it steers ordinary UDP datagrams for the served addresses and ports into AF_XDP.
//!
//! Everything else goes on to the kernel untouched. That includes unusual datagrams for a served port (fragments, IP
//! options, VLAN tags, oversized frames, merged datagrams), which the kernel then delivers to the router's companion
//! socket.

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
use crate::maps::Interface;

#[xdp]
fn net64(context: XdpContext) -> u32 {
    if is_ours(&Frame::new(&context)) { maps::redirect_or_pass(context.rx_queue_index()) } else { XDP_PASS }
}

/// For an MTU at which the driver may spread a frame over several buffers. AF_XDP would drop such a frame.
#[xdp(frags)]
fn net64_frags(mut context: XdpContext) -> u32 {
    let ours = is_ours(&Frame::new(&context)) && frame::is_one_buffer(&mut context);
    if ours { maps::redirect_or_pass(context.rx_queue_index()) } else { XDP_PASS }
}

#[inline(always)]
fn is_ours(frame: &Frame<'_>) -> bool {
    match frame.ethernet().map(|ethernet| ethernet.ether_type) {
        Some(ETHER_TYPE_IPV4) => matches!(frame.udp_over_ipv4(), Some(headers) if is_served::<Ipv4>(frame, headers)),
        Some(ETHER_TYPE_IPV6) => matches!(frame.udp_over_ipv6(), Some(headers) if is_served::<Ipv6>(frame, headers)),
        _ => false,
    }
}

/// The cheapest test comes first: most of the host's other traffic leaves at the port.
#[inline(always)]
fn is_served<I: Ip>(frame: &Frame<'_>, headers: &Headers<I>) -> bool {
    if !maps::serves_port(headers.udp.destination_port()) {
        return false;
    }
    let interface = Interface::get();
    interface.has_mac(headers.ethernet.destination)
        && headers.ip.is_plain_udp()
        && headers.has_ordinary_source()
        && headers.unpadded_len().is_some_and(|unpadded| (unpadded..=maps::max_frame_len()).contains(&frame.len()))
        && maps::serves_address(&headers.ip.destination())
        // Only the cache is asked, since every client would miss it and pay for a hash lookup.
        && !matches!(headers.ip.source_that_must_be_foreign(), Some(source) if maps::is_cached(&source))
        // Generic XDP sees datagrams that GSO or GRO merged as one. Their only mark is an unfinished checksum.
        && !(interface.is_generic() && headers.has_partial_checksum())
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
