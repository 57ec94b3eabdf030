//! The HTTP endpoint: metrics, liveness and readiness.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use net64_e2e::{
    Sandbox, Setup, TEST_TIMEOUT, TestRouter, assert_fails_saying, events, freeze, on_every_backend, run_on, succeed,
    until,
};
use net64_testbed::wait_until;

on_every_backend!(metrics_say_what_happened_and_pass_promtool);

pub const METRICS: &str = "--metrics 127.0.0.1:0";

/// A router's HTTP endpoint.
pub struct Endpoint<'a> {
    router: &'a TestRouter,
    address: SocketAddr,
}

#[derive(Debug, PartialEq)]
pub struct Response {
    pub code: u16,
    pub body: String,
}

impl<'a> Endpoint<'a> {
    pub fn of(router: &'a TestRouter) -> Self {
        Self { router, address: router.status().metrics.unwrap() }
    }

    fn connect(&self) -> TcpStream {
        let stream = self.router.on_server(|| TcpStream::connect(self.address)).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream
    }

    fn ask(&self, request: &[u8]) -> Response {
        let mut stream = self.connect();
        let mut response = String::new();
        stream.write_all(request).unwrap();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        Response { code: head[9..12].parse().unwrap(), body: body.to_owned() }
    }

    pub fn get(&self, path: &str) -> Response {
        self.ask(format!("GET {path} HTTP/1.1\r\nHost: net64\r\n\r\n").as_bytes())
    }

    fn wait_for(&self, path: &str, code: u16) {
        until(&format!("{path} to give {code}"), || self.get(path).code == code);
    }

    /// Scrapes until a series has this value. Returns the page, and each series with its value.
    fn scrape_until(&self, series: &str, value: f64) -> (String, BTreeMap<String, f64>) {
        let scrape = || {
            let page = self.get("/metrics").body;
            let samples = page.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
            let all: BTreeMap<_, _> = samples.map(|(name, value)| (name.to_owned(), value.parse().unwrap())).collect();
            (all.get(series) == Some(&value)).then_some((page, all))
        };
        wait_until(series, scrape).unwrap_or_else(|error| panic!("{error}: {}", self.get("/metrics").body))
    }
}

fn metrics_say_what_happened_and_pass_promtool(setup: Setup) {
    let router = TestRouter::start(setup, &format!("{METRICS} --length 0-100 --pending-timeout off"));
    let endpoint = Endpoint::of(&router);
    let client = router.client();
    let (mut inbox, mut out) = router.node().name(crate::HOSTILE_NAME).attach().unwrap();

    client.send(&[0; 101]);
    router.wait_for("a drop", |status| status.drops["length"] == 1);
    router.deliver(&client, 200);
    let (_, all) = endpoint.scrape_until("net64_node_inbox_frames{slot=\"0\"}", 200.0);
    assert_eq!(all["net64_sessions{state=\"pending\"}"], 1.0);

    // This is the wait that is measured.
    std::thread::sleep(Duration::from_millis(30));
    let session = events(&mut inbox, 201)[0].session();
    out.accept(session).unwrap();
    for _ in 0..7 {
        out.send(session, b"reply").unwrap();
    }
    out.flush();
    // The session has had no lease.
    let (page, all) = endpoint.scrape_until("net64_packets_sent_total{way=\"socket\"}", 7.0);

    for (series, value) in [
        ("net64_packets_received_total{way=\"socket\"}", 201.0),
        ("net64_packets_dropped_total{reason=\"length\"}", 1.0),
        ("net64_packets_dropped_total{reason=\"denied\"}", 0.0),
        ("net64_sessions{state=\"accepted\"}", 1.0),
        ("net64_sessions_opened_total", 1.0),
        ("net64_nodes{state=\"serving\"}", 1.0),
        ("net64_node_packets_received_total{slot=\"0\"}", 200.0),
        ("net64_node_inbox_frames{slot=\"0\"}", 0.0),
        ("net64_node_wait_seconds_bucket{slot=\"0\",le=\"0.025\"}", 0.0),
        ("net64_node_wait_seconds_bucket{slot=\"0\",le=\"+Inf\"}", 4.0),
    ] {
        assert_eq!(all.get(series), Some(&value), "{series} in {page}");
    }
    assert!(all["net64_node_wait_seconds_sum{slot=\"0\"}"] >= 4.0 * 0.03);
    assert_eq!(all.contains_key("net64_xsk_rx_ring_full_total{queue=\"3\"}"), setup.is_xdp());
    assert_eq!(
        all.get("net64_queue_fill_ring_entries{queue=\"0\"}").is_some_and(|&frames| frames > 0.0),
        setup.is_xdp()
    );

    crate::assert_inert(&page);
    let path = router.path("metrics");
    std::fs::write(&path, page).unwrap();
    succeed(Command::new("promtool").args(["check", "metrics"]).stdin(std::fs::File::open(path).unwrap()));
}

#[test]
fn a_full_queues_drops_are_counted_before_the_kernel_has_any() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, &format!("{METRICS} --session-rate 100000000"));
    let _echo = router.echo("--accept-prefix join");
    let client = router.client();
    // Only an established session can fill the whole queue.
    for step in [b"knock", b"join!"] {
        client.send(step);
        client.recv();
    }
    until("a full queue", || {
        // The lease may end just before the router stops.
        router.assert_echoes_by_xdp(&client);
        freeze(&router.process);
        for _ in 0..6000 {
            client.send(b"too many");
        }
        router.process.signal(rustix::process::Signal::CONT);
        router.status().drops["queue_full"] > 0
    });

    let endpoint = Endpoint::of(&router);
    let dropped = router.status().drops["queue_full"];
    let (_, all) = endpoint.scrape_until("net64_packets_dropped_total{reason=\"queue_full\"}", dropped as f64);
    assert_eq!(all["net64_xsk_rx_dropped_total{queue=\"0\"}"], 0.0);
    assert!(all["net64_packets_received_total{way=\"xdp\"}"] >= 20.0);
    assert!(all["net64_packets_sent_total{way=\"xdp\"}"] >= 20.0);
}

#[test]
fn readiness_follows_the_link_and_the_nodes() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, METRICS);
    let endpoint = Endpoint::of(&router);
    assert_eq!(["/live", "/ready", "/ready?nodes=1"].map(|path| endpoint.get(path).code), [200, 200, 503]);

    let _echo = router.echo("");
    endpoint.wait_for("/ready?nodes=1", 200);
    succeed(&mut router.net64(["drain", "echo"]));
    endpoint.wait_for("/ready?nodes=1", 503);
    run_on(router.server(), "ip link set server0 down");
    endpoint.wait_for("/ready", 503);
    assert_eq!(endpoint.get("/live").code, 200);

    run_on(router.server(), "ip link set server0 up");
    endpoint.wait_for("/ready", 200);
    run_on(router.client_host(), &format!("ip link set {} down", router.client_host().iface));
    endpoint.wait_for("/ready", 503);
}

#[test]
fn a_node_that_is_not_ready_is_not_counted_by_this_router_or_the_next() {
    let mut router = TestRouter::start(Setup::Socket, METRICS);
    let wait_for_codes = |router: &TestRouter, codes: [u16; 3]| {
        let ask = || ["/ready", "/ready?nodes=1", "/ready?nodes=2"].map(|path| Endpoint::of(router).get(path).code);
        until(&format!("the probes to give {codes:?}"), || ask() == codes);
    };
    let (mut inbox, mut out) = router.attach();
    let other = router.attach();
    wait_for_codes(&router, [200, 200, 200]);
    out.set_ready(false);
    wait_for_codes(&router, [200, 200, 503]);
    drop(other);
    wait_for_codes(&router, [503, 503, 503]);

    router.crash_and_restart(METRICS);
    until("the node to tell the next router", || {
        drop(inbox.try_recv().unwrap());
        out.flush();
        router.status().nodes[0].state.to_string() == "not-ready"
    });
    out.set_ready(true);
    wait_for_codes(&router, [200, 200, 503]);
}

#[test]
fn bad_requests_and_silent_callers_keep_nobody_out() {
    let router = TestRouter::start(Setup::Socket, METRICS);
    let endpoint = Endpoint::of(&router);
    let _silent: Vec<_> = (0..100).map(|_| endpoint.connect()).collect();
    assert_eq!([endpoint.get("/").code, endpoint.get("/ready?nodes=x").code], [404, 400]);
    assert_eq!(endpoint.ask(b"POST /live HTTP/1.1\r\n\r\n").code, 405);
    assert_eq!(endpoint.ask(b"\x16\x03\x01\x02\0").code, 400);
    assert_eq!(endpoint.ask(&[b'A'; 8192]).code, 400);
    assert_eq!(endpoint.ask(b"HEAD /metrics HTTP/1.0\r\n\r\n"), Response { code: 200, body: String::new() });
    assert_eq!(endpoint.get("/live"), Response { code: 200, body: "live\n".to_owned() });
}

#[test]
fn a_takeover_can_widen_the_address() {
    if Setup::Xdp.can_run() {
        let mut router = TestRouter::start(Setup::Xdp, "--metrics 127.0.0.1:9464");
        router.take_over(&Setup::Xdp.flags("--metrics 0.0.0.0:9464"));
        let endpoint = Endpoint { router: &router, address: (router.server_ip(false), 9464).into() };
        assert_eq!(endpoint.get("/live").code, 200);
    }
}

#[test]
fn the_address_passes_to_a_router_that_takes_over_and_to_no_other() {
    let mut router = TestRouter::start(Setup::Socket, METRICS);
    let address = router.status().metrics.unwrap();
    let other = Sandbox::new(None);
    assert_fails_saying(&other.spawn_router(&format!("--metrics {address}")), &["cannot serve metrics", "in use"]);
    router.take_over(&format!("--metrics {address} --max-nodes 5"));
    Endpoint { router: &router, address }.scrape_until("net64_max_nodes", 5.0);
}
