//! The packet parser. The router delivers a frame exactly when etherparse finds plain, sound UDP from a possible source in
//! it, and then with that payload and that peer, and its reply is well formed.
//!
//! An input is a frame, and then a byte that says whether to put its checksums right.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::{Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use net64_abi::packet::MAX_WIRE_BYTES;
use net64_engine::DropReason::{BadChecksum, BadSource, Malformed, NoNode};
use net64_harness::{Client, Node, PORT, Router, fix_checksums};

thread_local! {
    static ROUTER: RefCell<(Router, Node)> = {
        let mut router = Router::with(|settings| settings.policy.accept_partial_checksums = false);
        let node = router.attach(0);
        RefCell::new((router, node))
    };
}

pub fn examples() -> Vec<Vec<u8>> {
    let mut examples = Vec::new();
    for client in Client::of_each_family() {
        for len in [0, 1, 64, 131, 1400] {
            let mut input = client.frame(&vec![0xa5; len]);
            input.push(1);
            examples.push(input);
        }
    }
    examples
}

pub fn check(input: &[u8]) -> bool {
    let Some((&flags, frame)) = input.split_last() else { return false };
    let mut frame = frame[..frame.len().min(MAX_WIRE_BYTES as usize)].to_vec();
    if flags & 1 == 1 {
        fix_checksums(&mut frame);
    }
    ROUTER.with_borrow_mut(|(router, node)| {
        let before = refusals(router);
        router.receive_frame(&frame);
        let Some((client, payload)) = reference(&frame) else {
            assert_eq!((node.take(), refusals(router)), (vec![], before + 1));
            return false;
        };

        let event = node.take_one();
        assert_eq!((event.peer, &event.payload[..]), (client.address, payload));
        node.send(&event, payload);
        node.close(&event);
        let replies = router.transmit();
        let payloads: Vec<_> = replies.iter().map(|reply| reply.payload_for(client)).collect();
        assert_eq!(payloads, [payload]);

        // The turns take the closed sessions out of the table.
        router.pass(Duration::from_millis(1));
        true
    })
}

/// How many frames the router has refused for a reason that [`reference()`] knows too.
fn refusals(router: &mut Router) -> u64 {
    let counters = router.counters();
    [Malformed, BadChecksum, BadSource, NoNode].into_iter().map(|reason| counters.drops(reason)).sum()
}

/// The sender and the payload that etherparse finds in a frame, or `None` if the router must refuse the frame.
fn reference(frame: &[u8]) -> Option<(Client, &[u8])> {
    let (ethernet, packet) = Ethernet2Header::from_slice(frame).ok()?;
    let (source, destination, datagram): (IpAddr, IpAddr, _) = match ethernet.ether_type.0 {
        0x0800 => {
            let (ip, rest) = Ipv4Header::from_slice(packet).ok()?;
            // etherparse drops the reserved flag, so the checksum is taken over the bytes.
            let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&packet[..20]).ones_complement();
            let is_plain = ip.options.is_empty() && !ip.is_fragmenting_payload() && ip.protocol == IpNumber::UDP;
            if !is_plain || sum != 0 {
                return None;
            }
            (ip.source.into(), ip.destination.into(), rest.get(..ip.payload_len().ok()?.into())?)
        }
        0x86dd => {
            let (ip, rest) = Ipv6Header::from_slice(packet).ok()?;
            if ip.next_header != IpNumber::UDP {
                return None;
            }
            (ip.source.into(), ip.destination.into(), rest.get(..ip.payload_length.into())?)
        }
        _ => return None,
    };

    let (udp, payload) = UdpHeader::from_slice(datagram).ok()?;
    let (is_sound, is_possible) = match (source, destination) {
        (IpAddr::V4(from), IpAddr::V4(to)) => (
            udp.checksum == 0 || udp.calc_checksum_ipv4_raw(from.octets(), to.octets(), payload) == Ok(udp.checksum),
            from.octets()[0] != 0 && !from.is_broadcast(),
        ),
        (IpAddr::V6(from), IpAddr::V6(to)) => (
            udp.calc_checksum_ipv6_raw(from.octets(), to.octets(), payload) == Ok(udp.checksum),
            from.to_ipv4_mapped().is_none() && to.to_ipv4_mapped().is_none(),
        ),
        _ => return None,
    };
    let is_special = source.is_unspecified() || source.is_loopback() || source.is_multicast() || source == destination;
    let is_client = is_possible && !is_special && ethernet.source[0] & 1 == 0 && udp.source_port != 0;
    let address = SocketAddr::new(source, udp.source_port);
    let server = SocketAddr::new(destination, udp.destination_port);
    if !is_sound || !is_client || usize::from(udp.length) != datagram.len() || server.port() != PORT {
        return None;
    }
    Some((Client { mac: ethernet.source, address, server }, payload))
}
