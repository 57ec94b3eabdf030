//! Where the fast path is known to differ from a socket, as the manual says under "What a rule cannot do".
//!
//! Each scenario compares a new flow, which must not differ. It then checks that a player's flow differs only on the
//! fast path, so that the manual stays true.

use crate::harness::craft::CUSTOMER_TAG;
use crate::harness::{Chain, Client, Server, answered, compare, unheard};
use crate::tunnels::add_bridge;

/// Enough tries that a lease cannot have ended before each of them.
const TRIES: usize = 5;

/// A bridge moves the tag into metadata before its own XDP program runs, as a NIC with VLAN offload does.
#[test]
fn a_vlan_tag_that_was_stripped_is_hidden_from_the_fast_path() {
    compare(|lab| {
        add_bridge(lab);
        let mut server = lab.serve();
        let player = server.player();
        let send_on_vlan = |server: &mut Server, client: &Client, vlan| {
            let mut datagram = lab.craft(client);
            datagram.tags = vec![(CUSTOMER_TAG, vlan)];
            server.observe(client, |_| lab.send(&datagram))
        };
        let [no_vlan, foreign] = [0, 5].map(|vlan| send_on_vlan(&mut server, &lab.client(), vlan));
        assert!(answered(&no_vlan) && unheard(&foreign), "{no_vlan:?} {foreign:?}");

        let mut tries = (0..TRIES).map(|_| {
            server.join(&player);
            send_on_vlan(&mut server, &player, 5)
        });
        assert_eq!(tries.any(|seen| answered(&seen)), lab.kind.has_fast_path());
        [no_vlan, foreign]
    });
}

#[test]
fn the_dscp_that_a_rule_gives_to_requests_is_not_seen_on_the_fast_path() {
    /// The DSCP of class 1, as it lies in the TOS byte.
    const CS1: u8 = 8 << 2;

    compare(|lab| {
        lab.add_rule(Chain::Raw, "udp dport 7777 $ip dscp set cs1");
        let mut server = lab.serve();
        let client = lab.client();
        let first = server.exchange(&client);
        assert!(answered(&first) && first.heard[0].tos == CS1, "{first:?}");

        let mut tries = (0..TRIES).map(|_| {
            server.join(&client);
            server.exchange(&client)
        });
        assert_eq!(tries.any(|seen| seen.heard[0].tos != CS1), lab.kind.has_fast_path());
        first
    });
}
