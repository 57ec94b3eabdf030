//! Replies that are too long for the route, the link, or a link further on.

use std::thread;
use std::time::Duration;

use net64_e2e::TEST_TIMEOUT;
use net64_testbed::Namespace;

use crate::harness::{
    Client, Contents, Family, Lab, Payload, Seen, Server, answered, answered_with, compare, compare_over,
};

/// The MTU of the player's own link.
const NARROW_MTU: u32 = 1300;
/// The length of a reply that fits the server's link, and not the player's.
const LONG: usize = 1380;
const SHORT: usize = 100;
/// The time between two ticks at 60 Hz.
const TICK: Duration = Duration::from_micros(16_667);

/// Makes a player's host behind a narrow link, and a client on it.
fn narrow_client(lab: &Lab) -> (Namespace, Client) {
    let host = lab.add_host_behind(lab.clients(), NARROW_MTU);
    let client = lab.client_on(&host, lab.far(2));
    (host, client)
}

/// Answers one request with a long reply in each of 30 ticks, and returns the numbers of those that are lost.
fn lost_replies(server: &mut Server, client: &Client) -> Vec<u32> {
    client.send(0);
    let request = server.endpoint.recv(TEST_TIMEOUT).unwrap();
    let is_lost = |&number: &u32| {
        let seen = server.observe(client, |server| server.reply(&request, &Payload::numbered(number, LONG).0, 0));
        thread::sleep(TICK);
        seen.replies.is_empty()
    };
    (0..30).filter(is_lost).collect()
}

fn answered_in_fragments(seen: &Seen) -> bool {
    answered_with(|frame| frame.contents == Contents::Fragment)(seen)
}

#[test]
fn a_newcomer_behind_a_narrow_link_loses_one_reply() {
    compare(|lab| {
        let (_host, client) = narrow_client(lab);
        let mut server = lab.serve();
        assert_eq!(lost_replies(&mut server, &client), [0]);
        server.always(&client, answered)
    });
}

#[test]
fn a_player_behind_a_narrow_link_loses_one_reply_and_so_spares_its_neighbour() {
    compare(|lab| {
        let (host, player) = narrow_client(lab);
        let neighbour = lab.client_on(&host, lab.far(2));
        let mut server = lab.serve();
        server.join(&player);
        server.join(&neighbour);
        assert_eq!(lost_replies(&mut server, &player), [0]);
        assert_eq!(lost_replies(&mut server, &neighbour), Vec::<u32>::new());
        server.always(&player.with_len(LONG), answered_in_fragments)
    });
}

#[test]
fn short_and_long_replies_on_a_narrow_path_keep_their_order() {
    const REPLIES: u32 = 60;

    compare(|lab| {
        let (_host, player) = narrow_client(lab);
        let mut server = lab.serve();
        server.join(&player);
        lost_replies(&mut server, &player);

        let mut lengths = fastrand::Rng::with_seed(64);
        [(); 5].map(|()| {
            player.send(0);
            let request = server.endpoint.recv(TEST_TIMEOUT).unwrap();
            let seen = server.observe(&player, |server| {
                for number in 0..REPLIES {
                    let len = if lengths.u8(..4) == 0 { LONG } else { SHORT };
                    server.reply(&request, &Payload::numbered(number, len).0, 0);
                }
            });
            let numbers: Vec<_> = seen.replies.iter().map(|reply| reply.payload.number()).collect();
            assert_eq!(numbers, Vec::from_iter(0..REPLIES));
            seen.replies
        })
    });
}

#[test]
fn a_reply_over_its_routes_mtu_is_fragmented() {
    compare(|lab| {
        let longest = 1300 - lab.pick(28, 48);
        let mut server = lab.serve();
        let mut player = lab.client().with_len(longest + 1);
        server.join(&player);
        lab.on_server("ip route add $client dev $iface mtu 1300");
        let too_long = server.soon(&player, answered_in_fragments);

        player.request_len = longest;
        server.join(&player);
        let fitting = server.always(&player, answered_with(|frame| frame.len == 1300));
        [too_long, fitting, server.always(&player.with_len(longest + 1), answered_in_fragments)]
    });
}

#[test]
fn a_reply_over_the_links_ipv6_mtu_is_fragmented() {
    compare_over(&[Family::Ipv6], |lab| {
        lab.on_server("echo 1300 > /proc/sys/net/ipv6/conf/$iface/mtu");
        let mut server = lab.serve();
        let player = server.player().with_len(1252);
        let fitting = server.always(&player, answered_with(|frame| frame.len == 1300));
        [fitting, server.always(&player.with_len(1253), answered_in_fragments)]
    });
}

#[test]
fn a_reply_over_a_lowered_link_mtu_is_fragmented() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player().with_len(LONG);
        server.join(&player);
        lab.on_client("ip link set client0 mtu 1300");
        lab.on_server("ip link set $iface mtu 1300");
        server.soon(&player, answered_in_fragments)
    });
}

#[test]
fn a_jumbo_mtu_keeps_the_fast_path_and_carries_long_frames_whole() {
    compare(|lab| {
        lab.on_server("ip link set $iface mtu 9000");
        lab.on_client("ip link set client0 mtu 9000");
        let headers = lab.pick(42, 62);
        let mut server = lab.serve();
        let mut player = lab.client().with_len(1792 - headers);
        server.join(&player);

        let echoes = [1515, 1792, 1793, 4096, 9014].map(|frame_len| {
            player.request_len = frame_len - headers;
            server.always(&player, answered_with(|frame| frame.len == frame_len - 14))
        });
        let mut padded = lab.craft(&player);
        padded.padding_len = 8000;
        let padded = server.observe(&player, |_| lab.send(&padded));
        assert!(answered(&padded), "{padded:?}");
        (echoes, padded)
    });
}
