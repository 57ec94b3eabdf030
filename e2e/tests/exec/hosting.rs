//! What a host sees and sets for each port.

use std::io::{Read, Write};
use std::net::TcpStream;

use net64_e2e::{Setup, TestRouter, freeze, kill, on_setups, succeed, until};
use net64_router::status::PortState;
use net64_testbed::Process;

use crate::kit::{FLAGS, compile, exec, port_of, start, wait_for_port};

on_setups!(each_port_of_one_process_has_its_own_counts_and_rate: xdp Xdp);
on_setups!(a_match_that_hangs_or_dies_shows_in_top_and_in_readiness: xdp Xdp);
on_setups!(a_player_earns_its_place_and_a_query_does_not: xdp Xdp);

/// Starts an echo server on some ports, and waits until the router has taken them.
fn serve(router: &TestRouter, ports: &[u16]) -> Process {
    let mut command = exec(router, &[&compile(router, "echo", &[])]);
    command.args(ports.iter().map(u16::to_string));
    let server = start(command);
    router.client_of_port(ports[0]).assert_echo(1);
    for &port in ports {
        wait_for_port(router, port, PortState::Serving);
    }
    server
}

fn get(router: &TestRouter, path: &str) -> String {
    let address = router.status().metrics.unwrap();
    let mut stream = router.on_server(|| TcpStream::connect(address)).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn each_port_of_one_process_has_its_own_counts_and_rate(setup: Setup) {
    let router = TestRouter::start(setup, &format!("{FLAGS} --pool 7778:session-rate=10 --metrics 127.0.0.1:0"));
    let _server = serve(&router, &[7777, 7778, 7779]);
    assert_eq!(Vec::from_iter(router.status().nodes.into_iter().map(|node| node.ports)), [[7777, 7778, 7779]]);
    let counts = |status: &_, port| {
        let port = port_of(status, port).unwrap();
        [port.packets_received, port.bytes_received, port.packets_sent, port.bytes_sent, port.packets_dropped]
    };

    let player = router.client_of_port(7777);
    player.assert_echoes([100; 50]);
    router.wait_for("the counts", |status| counts(status, 7777) == [50, 5000, 50, 5000, 0]);

    let hasty = router.client_of_port(7778);
    router.deliver(&hasty, 100);
    let [received, .., dropped] = counts(&router.status(), 7778);
    assert!(received >= 10 && dropped > 0 && received + dropped == 100, "{received} and {dropped}");

    // These never get past the XDP program.
    let banned = router.client_of_port(7779);
    banned.assert_echo(7);
    succeed(&mut router.net64(["deny", "--port", "7779", &banned.address().ip().to_string()]));
    router.deliver(&banned, 20);
    let status = router.status();
    assert_eq!((counts(&status, 7779), status.packets.dropped_by_xdp), ([1, 7, 1, 7, 20], 20));

    let metrics = get(&router, "/metrics");
    assert!(metrics.contains("net64_port_bytes_sent_total{port=\"7777\"} 5000\n"), "{metrics}");
    assert!(metrics.contains("net64_port_packets_dropped_total{port=\"7779\"} 20\n"), "{metrics}");
}

fn a_match_that_hangs_or_dies_shows_in_top_and_in_readiness(setup: Setup) {
    let router = TestRouter::start(setup, &format!("{FLAGS} --metrics 127.0.0.1:0"));
    let matches = [7777, 7778, 7779].map(|port| serve(&router, &[port]));
    assert!(get(&router, "/ready?nodes=3").contains(" 200 "));

    let player = router.client_of_port(7778);
    player.send(b"hang");
    player.send(b"anybody?");
    kill(&matches[2]);
    wait_for_port(&router, 7778, PortState::Stalled);
    wait_for_port(&router, 7779, PortState::Gone);

    until("the probes", || get(&router, "/ready?port=7778").ends_with("port 7778 is stalled\n"));
    for (query, code) in [("", 200), ("?port=7777", 200), ("?port=7779", 503), ("?port=7780", 503), ("?nodes=2", 503)] {
        assert!(get(&router, &format!("/ready{query}")).contains(&format!(" {code} ")), "{query}");
    }
    let top = succeed(&mut router.net64(["top"]));
    for row in ["7778 stalled", "7779 gone", "7777 serving"] {
        assert!(top.contains(row), "{top}");
    }

    // No packet is needed to show that a process has been stopped.
    freeze(&matches[0]);
    wait_for_port(&router, 7777, PortState::Stalled);
}

fn a_player_earns_its_place_and_a_query_does_not(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _server = serve(&router, &[7777]);
    let (browser, player) = (router.client(), router.client());
    browser.assert_echo(1400);

    let sessions_of =
        |client: &net64_e2e::Client| succeed(&mut router.net64(["sessions", &client.address().to_string()]));
    until("the player to be established", || {
        player.assert_echoes([50; 3]);
        sessions_of(&player).contains("established")
    });
    assert!(sessions_of(&browser).contains("accepted"));
}
