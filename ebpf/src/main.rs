//! The XDP program: it applies the [`guard`] to the datagrams for the served ports, and steers those of sessions that have
//! a lease into AF_XDP.
//!
//! Everything else goes on to the kernel untouched, which applies the host's rules and delivers what is the router's to
//! a companion socket. That includes all unusual datagrams. Fragments, oversized frames and merged datagrams are guarded
//! first, those with IP options or extension headers meet only the [`lists`], and those of other VLANs are not looked at.
//! If the operator has an XDP filter, that has the last word on whatever is left to the kernel.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "only an intrinsic gives BPF's atomic addition")]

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

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_REDIRECT};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::filter::Way;
use crate::frame::{Frame, TAG_BYTES};
use crate::guard::Refusal;
use crate::headers::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, Headers, Ip, Udp};
use crate::lines::GuardMap;
use crate::maps::{Arrival, Interface};

/// The program for an MTU at which every frame fits one buffer.
#[xdp]
#[inline(always)]
fn net64(mut context: XdpContext) -> u32 {
    let action = action_on::<false>(&mut context);
    if action == XDP_PASS {
        maps::run_filter(&maps::FILTER, &context);
    }
    action
}

/// The program for an MTU at which the driver may spread a frame over several buffers. AF_XDP would drop such a frame.
#[xdp(frags)]
#[inline(always)]
fn net64_frags(mut context: XdpContext) -> u32 {
    let action = action_on::<true>(&mut context);
    if action == XDP_PASS {
        maps::run_filter(&maps::FRAGS_FILTER, &context);
    }
    action
}

/// The XDP action for a frame. One that is steered loses its VLAN tag, and any other stays as it was.
#[inline(always)]
fn action_on<const FRAGS: bool>(context: &mut XdpContext) -> u32 {
    let frame = Frame::new(context);
    let Some(ethernet) = frame.ethernet() else {
        lines::count_unreadable();
        return XDP_PASS;
    };
    if !Interface::get().has_mac(ethernet.destination) {
        return XDP_PASS;
    }
    let Some(arrival) = Arrival::of(context) else { return XDP_PASS };
    // From four bytes on, a tagged frame has the layout of a plain one.
    if arrival.vlan != 0 && !(frame.is_in_vlan(arrival.vlan) && frame::move_start(context, TAG_BYTES)) {
        return XDP_PASS;
    }

    let action = match verdict(&Frame::new(context), arrival) {
        None if FRAGS && !frame::is_one_buffer(context) => XDP_PASS,
        None => steer(arrival.queue),
        Some(action) => action,
    };
    if arrival.vlan != 0 {
        if action == XDP_REDIRECT {
            frame::finish_untagging(context);
        } else {
            frame::move_start(context, -TAG_BYTES);
        }
    }
    action
}

/// The action that gives a frame to the router. If its queue has no socket, the kernel gets it.
///
/// This has a stack frame of its own. In the caller's, the compiler would save a 32-bit value in a slot that has held a
/// pointer, and without CAP_PERFMON the verifier refuses that.
#[inline(never)]
fn steer(queue: u32) -> u32 {
    let action = maps::redirect_or_pass(queue);
    if action == XDP_REDIRECT && !guard::take_frame(GuardMap, queue) {
        lines::count_drop(Refusal::QueueFull);
        return XDP_DROP;
    }
    action
}

/// The XDP action for one of the interface's frames, or `None` if the router should have it.
#[inline(always)]
fn verdict(frame: &Frame<'_>, arrival: Arrival) -> Option<u32> {
    let Some(ether_type) = frame.ethernet().map(|ethernet| ethernet.ether_type) else { return Some(XDP_PASS) };
    if lists::stops(frame) {
        return Some(XDP_DROP);
    }
    match ether_type {
        ETHER_TYPE_IPV4 => verdict_on(frame, frame.udp_over_ipv4(), arrival),
        ETHER_TYPE_IPV6 if frame.udp_over_ipv6().is_some_and(|headers| headers.ip.precedes_fragment_header()) => {
            verdict_on(frame, frame.udp_over_ipv6_fragment(), arrival)
        }
        ETHER_TYPE_IPV6 => verdict_on(frame, frame.udp_over_ipv6(), arrival),
        _ => Some(XDP_PASS),
    }
}

#[inline(always)]
fn verdict_on<I: Ip>(frame: &Frame<'_>, headers: Option<&Headers<I>>, arrival: Arrival) -> Option<u32> {
    let Some(headers) = headers else { return Some(XDP_PASS) };
    // The cheapest test comes first: most of the host's other traffic leaves at the port.
    if !maps::serves_port(headers.udp.destination_port()) || !headers.ip.precedes_udp() {
        return Some(XDP_PASS);
    }

    match filter::check(&headers.flow(), headers.payload_len(), is_ordinary(frame, headers, arrival), arrival.queue) {
        Ok(Way::Steered) => None,
        Ok(Way::Kernel) => Some(XDP_PASS),
        Err(refusal) => {
            lines::count_drop(refusal);
            count_drop_at_port(frame, (size_of::<Headers<I>>() - size_of::<Udp>()) as u32);
            Some(XDP_DROP)
        }
    }
}

/// Puts a dropped datagram, whose UDP header is at this offset, down to its port.
///
/// This reads the port anew, in a stack frame of its own. If the headers were kept through the guard, the verifier would have
/// far more paths to follow, and without CAP_PERFMON would give up.
#[inline(never)]
fn count_drop_at_port(frame: &Frame<'_>, udp_offset: u32) {
    if let Some([_, _, high, low, ..]) = frame.eight_bytes_at(udp_offset) {
        lines::count_drop_at(u16::from_be_bytes([high, low]).into());
    }
}

/// Whether a frame is one whole datagram that fits a frame of the router's.
#[inline(always)]
fn is_ordinary<I: Ip>(frame: &Frame<'_>, headers: &Headers<I>, arrival: Arrival) -> bool {
    // In zero-copy mode a tag still takes room in the router's frame.
    let max_len = maps::max_frame_len() - if arrival.vlan == 0 { 0 } else { TAG_BYTES as u64 };
    headers.ip.is_whole()
        && headers.unpadded_len().is_some_and(|unpadded| (unpadded..=max_len).contains(&frame.len()))
        // Generic XDP sees datagrams that GSO or GRO merged as one. Their only mark is an unfinished checksum.
        && !(Interface::get().is_generic() && headers.has_partial_checksum())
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
