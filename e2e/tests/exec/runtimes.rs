//! Servers on the runtimes that games are written in, and the stock tools for measuring a network.

use std::process::Command;

use net64_e2e::{TestRouter, succeed, until};
use net64_router::status::PortState;
use net64_testbed::Process;
use serde_json::Value;

use crate::kit::{exec, source, start, wait_for_port, xdp_router};

/// Checks that a server which echoes with the sender's address sees the real one, and does so on XDP.
#[track_caller]
fn assert_serves_on_xdp(router: &TestRouter, words: &[&str]) {
    let server = start(exec(router, words));
    let client = router.client();
    until("twenty echoes in a row by XDP", || {
        let before = router.status().packets;
        for _ in 0..20 {
            client.send(b"hello");
            assert_eq!(String::from_utf8(client.recv()).unwrap(), format!("hello from {}", client.address()));
        }
        router.status();
        let after = router.status().packets;
        after.received_by.xdp == before.received_by.xdp + 20 && after.sent_by.xdp == before.sent_by.xdp + 20
    });
    assert_eq!(server.output(), "listening\n");
}

#[test]
fn asyncio() {
    let Some(router) = xdp_router() else { return };
    assert_serves_on_xdp(&router, &["python3", source("asyncio_echo.py").to_str().unwrap(), "7777"]);
}

#[test]
fn java() {
    let Some(router) = xdp_router() else { return };
    let classes = router.path("classes");
    succeed(Command::new("javac").args(["-Xlint", "-Werror", "-d"]).arg(&classes).arg(source("Echo.java")));
    let java = ["java", "-XX:-UsePerfData", "-cp", classes.to_str().unwrap(), "Echo", "7777", "selector"];
    assert_serves_on_xdp(&router, &java);
    assert_serves_on_xdp(&router, &java[..java.len() - 1]);
}

#[test]
fn mono() {
    let Some(router) = xdp_router() else { return };
    let program = router.path("Echo.exe").into_os_string().into_string().unwrap();
    succeed(Command::new("mcs").args(["-warnaserror", &format!("-out:{program}")]).arg(source("Echo.cs")));
    assert_serves_on_xdp(&router, &["mono", &program, "7777"]);
    assert_serves_on_xdp(&router, &["mono", &program, "7777", "task"]);
}

#[test]
fn sockperf() {
    let Some(router) = xdp_router() else { return };
    let server = Process::spawn(exec(&router, &["sockperf", "server", "-p", "7777"])).unwrap();
    wait_for_port(&router, 7777, PortState::Serving);
    let mut client = router.client_command("sockperf");
    client.args(["ping-pong", "-i", &router.server_ip(false).to_string(), "-p", "7777", "-t", "1", "--mps", "1000"]);
    let report = succeed(client.arg("--data-integrity"));

    let faultless = "# dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0";
    assert!(report.contains(faultless), "{report}\n{}", server.output());
    let packets = router.status().packets;
    assert!(packets.received_by.xdp > packets.received / 2 && packets.sent_by.xdp > packets.sent / 2, "{packets:?}");
}

/// iperf3 connects its UDP socket, binds another to the port, and has a TCP connection on the same number.
#[test]
fn iperf3() {
    let Some(router) = xdp_router() else { return };
    for direction in [None, Some("--reverse")] {
        let server = start(exec(&router, &["iperf3", "--server", "--port", "7777", "--one-off", "--forceflush"]));
        let before = router.status().packets;
        let mut client = router.client_command("iperf3");
        client.args(["--client", &router.server_ip(false).to_string(), "--port", "7777", "--udp", "--json"]);
        client.args(["--time", "2", "--bitrate", "1M", "--length", "500"]).args(direction);
        let report: Value = serde_json::from_str(&succeed(&mut client)).unwrap();
        assert!(server.wait_for_exit().unwrap().success(), "{}", server.output());

        let stream = &report["end"]["streams"][0]["udp"];
        assert_eq!([&stream["lost_packets"], &stream["out_of_order"]], [0, 0], "{stream}");
        assert!(!server.output().contains("out-of-order") && !server.output().contains("net64"), "{}", server.output());
        let by_xdp = router.status().packets.received_by.xdp - before.received_by.xdp;
        assert!(direction.is_some() || by_xdp > stream["packets"].as_u64().unwrap() / 2, "{by_xdp} of {stream}");
    }
}
