//! The packet parser. The router takes a frame exactly when etherparse finds plain, sound UDP in it. It delivers that
//! frame, with that payload, peer and TOS, only once the kernel has let its flow in, and its reply is well formed.
//!
//! An input is a frame, and then a byte that says whether to put its checksums right.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};

use etherparse::{Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use net64_abi::packet::MAX_WIRE_BYTES;
use net64_engine::DropReason::{self, BadChecksum, BadSource, Malformed};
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
        let Some((client, payload)) = reference(&frame) else {
            assert_refused(router, node, &frame, &[Malformed, BadChecksum]);
            return false;
        };
        assert_refused(router, node, &frame, &[BadSource]);
        // The kernel delivers no IPv6 packet that has an IPv4-mapped address.
        let is_mapped = |address: SocketAddr| address.ip().to_canonical() != address.ip();
        if client.server.port() != PORT || is_mapped(client.address) || is_mapped(client.server) {
            return false;
        }

        let session = router.connect(node, client);
        router.receive_frame(&frame);
        let event = node.take_one();
        assert_eq!((event.peer, event.info.unwrap().tos, &event.payload[..]), (client.address, client.tos, payload));
        for has_lease in [false, true] {
            let reply = router.reply(node, &session, payload);
            assert_eq!(reply.payload_for(client), payload);
            assert_eq!(reply.is_frame(), has_lease && payload.len() <= router.longest_payload(client));
        }

        // A kick takes the session out of the table at once, so that the next input finds none.
        assert!(router.loops[0].ingress.kick(session.session, 0));
        router.turn();
        node.take_one();
        true
    })
}

/// Checks that a frame reaches no node, and is counted once under one of these reasons.
#[track_caller]
fn assert_refused(router: &mut Router, node: &mut Node, frame: &[u8], reasons: &[DropReason]) {
    let refusals = |router: &mut Router| reasons.iter().map(|&reason| router.counters().drops(reason)).sum::<u64>();
    let before = refusals(router);
    router.receive_frame(frame);
    assert_eq!((node.take(), refusals(router)), (vec![], before + 1));
}

/// The sender and the payload that etherparse finds in a frame, or `None` if it is not plain and sound UDP.
fn reference(frame: &[u8]) -> Option<(Client, &[u8])> {
    let (ethernet, packet) = Ethernet2Header::from_slice(frame).ok()?;
    let (source, destination, tos, datagram): (IpAddr, IpAddr, _, _) = match ethernet.ether_type.0 {
        0x0800 => {
            let (ip, rest) = Ipv4Header::from_slice(packet).ok()?;
            // etherparse drops the reserved flag, so the checksum is taken over the bytes.
            let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&packet[..20]).ones_complement();
            let is_plain = ip.options.is_empty() && !ip.is_fragmenting_payload() && ip.protocol == IpNumber::UDP;
            if !is_plain || sum != 0 {
                return None;
            }
            let tos = ip.dscp.value() << 2 | ip.ecn.value();
            (ip.source.into(), ip.destination.into(), tos, rest.get(..ip.payload_len().ok()?.into())?)
        }
        0x86dd => {
            let (ip, rest) = Ipv6Header::from_slice(packet).ok()?;
            if ip.next_header != IpNumber::UDP {
                return None;
            }
            (ip.source.into(), ip.destination.into(), ip.traffic_class, rest.get(..ip.payload_length.into())?)
        }
        _ => return None,
    };

    let (udp, payload) = UdpHeader::from_slice(datagram).ok()?;
    let is_sound = match (source, destination) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            udp.checksum == 0 || udp.calc_checksum_ipv4_raw(from.octets(), to.octets(), payload) == Ok(udp.checksum)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            udp.calc_checksum_ipv6_raw(from.octets(), to.octets(), payload) == Ok(udp.checksum)
        }
        _ => return None,
    };
    if !is_sound || usize::from(udp.length) != datagram.len() {
        return None;
    }
    let address = SocketAddr::new(source, udp.source_port);
    let server = SocketAddr::new(destination, udp.destination_port);
    // Replies go to the next hop that the kernel chooses, whichever hardware address the frame came from.
    Some((Client { address, server, tos, ..Client::v4(0) }, payload))
}
