//! The XDP program: it applies the [`guard`] to the datagrams for the served ports, and steers those of sessions that have
//! a lease into AF_XDP.
//!
//! Everything else goes on to the kernel untouched, which applies the host's rules and delivers what is the router's to
//! a companion socket. That includes all unusual datagrams. Fragments, oversized frames and merged datagrams are guarded
//! first, those with IP options or extension headers meet only the [`lists`], and those with VLAN tags are not looked at.

#![no_std]
#![no_main]

#[expect(dead_code, reason = "the names are for loaders")]
#[path = "../../abi/src/xdp.rs"]
mod abi;
mod filter;
mod frame;
#[expect(dead_code, reason = "some of it is for the router")]
#[path = "../../abi/src/guard.rs"]
mod guard;
mod headers;
mod lines;
mod lists;
mod maps;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::filter::Way;
use crate::frame::Frame;
use crate::headers::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, Headers, Ip};
use crate::maps::Interface;

/// The program for an MTU at which every frame fits one buffer.
#[xdp]
fn net64(context: XdpContext) -> u32 {
    verdict(&Frame::new(&context)).unwrap_or_else(|| maps::redirect_or_pass(context.rx_queue_index()))
}

/// The program for an MTU at which the driver may spread a frame over several buffers. AF_XDP would drop such a frame.
#[xdp(frags)]
fn net64_frags(mut context: XdpContext) -> u32 {
    match verdict(&Frame::new(&context)) {
        None if frame::is_one_buffer(&mut context) => maps::redirect_or_pass(context.rx_queue_index()),
        other => other.unwrap_or(XDP_PASS),
    }
}

/// The XDP action for a frame, or `None` if the router should have it.
#[inline(always)]
fn verdict(frame: &Frame<'_>) -> Option<u32> {
    if lists::stops(frame) {
        return Some(XDP_DROP);
    }
    match frame.ethernet().map(|ethernet| ethernet.ether_type) {
        Some(ETHER_TYPE_IPV4) => verdict_on(frame, frame.udp_over_ipv4()),
        Some(ETHER_TYPE_IPV6) if frame.udp_over_ipv6().is_some_and(|headers| headers.ip.precedes_fragment_header()) => {
            verdict_on(frame, frame.udp_over_ipv6_fragment())
        }
        Some(ETHER_TYPE_IPV6) => verdict_on(frame, frame.udp_over_ipv6()),
        _ => Some(XDP_PASS),
    }
}

#[inline(always)]
fn verdict_on<I: Ip>(frame: &Frame<'_>, headers: Option<&Headers<I>>) -> Option<u32> {
    let Some(headers) = headers else { return Some(XDP_PASS) };
    // The cheapest test comes first: most of the host's other traffic leaves at the port.
    if !maps::serves_port(headers.udp.destination_port()) {
        return Some(XDP_PASS);
    }
    let interface = Interface::get();
    if !interface.has_mac(headers.ethernet.destination) || !headers.ip.precedes_udp() {
        return Some(XDP_PASS);
    }

    match filter::check(&headers.flow(), headers.payload_len(), is_ordinary(frame, headers, interface), frame.queue()) {
        Ok(Way::Steered) => None,
        Ok(Way::Kernel) => Some(XDP_PASS),
        Err(refusal) => {
            lines::count_drop(refusal);
            Some(XDP_DROP)
        }
    }
}

/// Whether a frame is one whole datagram that fits a frame of the router's.
#[inline(always)]
fn is_ordinary<I: Ip>(frame: &Frame<'_>, headers: &Headers<I>, interface: Interface) -> bool {
    headers.ip.is_whole()
        && headers.unpadded_len().is_some_and(|unpadded| (unpadded..=maps::max_frame_len()).contains(&frame.len()))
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
