//! Bans that expire, that are for one port, and that meet fragments.

use std::fs;
use std::net::UdpSocket;

use net64_e2e::{Setup, TEST_TIMEOUT, TestRouter, on_every_backend, on_setups, recv_from, run_on, until};
use net64_testbed::{free_udp_port, privileged};

use super::{assert_denied, assert_refused, assert_succeeds_saying, net64};

on_every_backend!(a_ban_for_one_port_leaves_the_others_open, a_ban_ends_by_itself_and_the_entry_beneath_it_is_back);
on_setups!(no_fragment_of_a_banned_datagram_reaches_the_kernel_and_the_hosts_own_all_do: xdp Xdp, xdp_generic XdpGeneric);

fn a_ban_for_one_port_leaves_the_others_open(setup: Setup) {
    let other = free_udp_port();
    let router = TestRouter::start(setup, &format!("--port {other}"));
    let _nodes = [router.port, other].map(|port| router.echo(&format!("--port {port}")));

    for (ipv6, everybody) in [(false, "0.0.0.0/0"), (true, "::/0")] {
        let [first, second] =
            [router.port, other].map(|port| router.client_of((router.server_ip(ipv6), port).into(), 0));
        let ip = first.address().ip();
        first.assert_echo(10);
        second.assert_echo(10);

        net64(&router, &format!("deny {everybody} --port {other}"));
        assert_denied(&router, &second, 10);
        first.assert_echo(11);

        // The narrower range decides, whichever of the two has a port.
        net64(&router, &format!("allow {ip}"));
        second.assert_echo(12);
        net64(&router, &format!("deny {ip} --port {other}"));
        assert_denied(&router, &second, 10);
        first.assert_echo(13);

        assert_refused(&router, &format!("deny --remove {ip}"), &["not on the deny list for every port"]);
        net64(&router, &format!("deny --remove {ip} {everybody} --port {other}"));
        second.assert_echo(14);
    }
    assert_refused(&router, "deny 192.0.2.9 --port 9", &["not 9"]);
}

fn a_ban_ends_by_itself_and_the_entry_beneath_it_is_back(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _echo = router.echo("");
    let client = router.client();
    let ip = client.address().ip();
    net64(&router, &format!("allow {ip}"));
    net64(&router, "deny 198.51.100.1");

    net64(&router, &format!("deny {ip} --for 1h"));
    assert!(net64(&router, "deny").contains(&format!("{ip}/32 # net64: until=2")));
    assert_denied(&router, &client, 10);

    // Nobody calls the router meanwhile, so only its own timer can wake it.
    net64(&router, &format!("deny {ip} 198.51.100.1 --for 100ms"));
    router.process.wait_for_output("have expired").unwrap();
    client.assert_echo(10);
    assert_eq!(
        [net64(&router, "deny"), net64(&router, "allow")],
        ["198.51.100.1/32\n".to_owned(), format!("{ip}/32\n")]
    );
}

fn no_fragment_of_a_banned_datagram_reaches_the_kernel_and_the_hosts_own_all_do(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _echo = router.echo("");
    let fragments_seen = || run_on(router.server(), "nstat -asz IpReasmReqds Ip6ReasmReqds");

    for ipv6 in [false, true] {
        let client = router.client_over(ipv6);
        client.assert_echo(9000);
        let neighbour = router.on_server(|| UdpSocket::bind((router.server_ip(ipv6), 5353))).unwrap();
        neighbour.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let to_neighbour = router.client_of(neighbour.local_addr().unwrap(), 0);

        for port in ["--port 7777", ""] {
            let ban = format!("{} {port}", client.address().ip());
            net64(&router, &format!("deny {ban}"));
            let before = fragments_seen();
            for _ in 0..20 {
                assert_denied(&router, &client, 9000);
            }
            assert_eq!(fragments_seen(), before);

            for _ in 0..20 {
                to_neighbour.send(&[7; 9000]);
                assert_eq!(recv_from(&neighbour).0, [7; 9000]);
            }
            assert_ne!(fragments_seen(), before);
            net64(&router, &format!("deny --remove {ban}"));
        }
    }
}

#[test]
fn a_kick_denies_on_the_terms_given_and_keeps_an_allow_entry() {
    let router = TestRouter::start(Setup::Socket, "");
    let _echo = router.echo("");
    let client = router.client();

    net64(&router, "allow 127.0.0.1");
    client.assert_echo(10);
    assert_succeeds_saying(&router, "kick --deny 127.0.0.1", "127.0.0.1/32 stays on the allow list");
    assert_eq!([net64(&router, "deny"), net64(&router, "allow")], ["", "127.0.0.1/32\n"]);

    // A wider entry lets players in, and does not shield them.
    net64(&router, "allow --remove 127.0.0.1");
    net64(&router, "allow --metered 127.0.0.0/8");
    until("a new session", || client.try_echo() && router.status().sessions.accepted == 1);
    net64(&router, "kick --deny --for 1h --port-only 127.0.0.1");
    assert!(net64(&router, "deny").starts_with(&format!("127.0.0.1/32 # net64: port={} until=", router.port)));
    assert_denied(&router, &client, 10);
}

#[test]
fn an_allow_entry_under_a_temporary_ban_outlives_a_kick_and_a_feed() {
    for (flags, entry) in [("", "allow 127.0.0.1"), ("--allow 127.0.0.1", "allow")] {
        let router = TestRouter::start(Setup::Socket, flags);
        let _echo = router.echo("");
        let client = router.client();
        client.assert_echo(10);
        net64(&router, entry);
        net64(&router, "deny 127.0.0.1 --for 1h");

        let path = router.path("feed");
        fs::write(&path, "127.0.0.1\n").unwrap();
        for line in ["kick --deny 127.0.0.1", &format!("deny --file {}", path.display())] {
            assert_succeeds_saying(&router, line, "127.0.0.1/32 stays on the allow list");
        }
        net64(&router, "deny --remove 127.0.0.1");
        assert_eq!(net64(&router, "allow"), "127.0.0.1/32\n");
    }
}

#[test]
fn a_kick_never_shortens_a_ban() {
    let router = TestRouter::start(Setup::Socket, "");
    let _echo = router.echo("");
    router.client().assert_echo(10);
    net64(&router, "deny 127.0.0.1 --for 30d");
    let month = net64(&router, "deny");
    net64(&router, "kick --deny --for 1h 127.0.0.1");
    assert_eq!(net64(&router, "deny"), month);
}

#[test]
fn a_change_says_where_it_has_no_effect() {
    let router = TestRouter::start(Setup::Socket, "--deny 192.0.2.1");
    let _echo = router.echo("");
    router.client().assert_echo(10);
    net64(&router, &format!("allow 127.0.0.1 --port {}", router.port));
    assert_succeeds_saying(&router, "kick --deny 127.0.0.1", "denied 127.0.0.1/32, except on the ports that allow it");
    assert_succeeds_saying(
        &router,
        "deny 127.0.0.1",
        &format!("127.0.0.1/32 is still allowed on port {}", router.port),
    );
    assert_succeeds_saying(&router, "deny --remove 192.0.2.1", "192.0.2.1/32 is in the router's settings");
}

#[test]
fn a_host_name_stands_for_its_addresses() {
    // On a private network, no question can reach a name server.
    if !privileged("a private network") {
        return;
    }
    let sandbox = net64_e2e::Sandbox::new(Setup::Xdp.network());
    let router = sandbox.start_router("--backend socket --listen localhost --metrics localhost:9464 --allow localhost");
    let _echo = router.echo("");
    assert!(router.process.output().contains("http://127.0.0.1:9464/metrics"));
    assert!(net64(&router, "allow").starts_with("127.0.0.1/32\n"));

    net64(&router, "load localhost:7777 --clients 1 --rate 100 --duration 50ms --linger 60s");
    net64(&router, "capture --duration 10ms udp and (src host localhost)");
    assert!(net64(&router, "sessions localhost").contains("127.0.0.1:"));
    net64(&router, "deny localhost");
    assert!(net64(&router, "deny").starts_with("127.0.0.1/32\n"));

    for line in ["deny nobody.invalid", "load nobody.invalid:7777", "router --listen nobody.invalid"] {
        assert_refused(&router, line, &["cannot find the host \"nobody.invalid\""]);
    }
    assert_refused(&router, "deny 10.1", &["give an address"]);
}
