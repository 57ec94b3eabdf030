//! `net64-quinn`, with quinn's client on a plain socket and with ngtcp2's.

#![allow(deprecated, reason = "rustls prefers its aws-lc provider, which takes far longer to build than ring")]

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use net64_e2e::{Client, Sandbox, Setup, TEST_TIMEOUT, TestRouter, freeze, random_bytes, run_on};
use net64_quinn::Transport;
use net64_testbed::{Process, wait_until};
use quinn::crypto::rustls::{HandshakeData, QuicClientConfig, QuicServerConfig};
use quinn::rustls::crypto::ring::default_provider;
use quinn::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use quinn::rustls::{self, RootCertStore};
use quinn::{
    ClientConfig, Connecting, Connection, Endpoint, EndpointConfig, Incoming, Runtime as _, ServerConfig, TokioRuntime,
};
use rustix::process::Signal;
use tokio::runtime::{Builder, Runtime};

use crate::common::{
    KEEP_PENDING, SHORT_IDLE, Ticker, assert_answered_and_pending, assert_carries, carried, deliver_all, junk,
    session_counts, wait_for_accepted,
};
use crate::ecn_counter::EcnCounter;

on_xdp_and_sockets!(
    a_client_is_pending_then_accepted_then_closed,
    ngtcp2s_client_is_accepted_and_exchanges_data,
    junk_and_unfinished_handshakes_are_never_accepted,
    a_certificate_past_the_allowance_gets_through,
    a_connection_moves_and_keeps_two_sessions_at_most,
    a_session_closes_with_the_last_connection_that_uses_it,
    a_fresh_packet_renews_a_closed_session_and_a_replay_does_not,
    a_connection_outlives_the_router,
    ecn_stays_on_in_both_directions,
    quinn_knows_the_local_address_and_finds_the_mtu_of_the_path,
);

const ECHO: &[u8] = b"echo";
const HTTP: &[u8] = b"h3";
const NAME: &str = "server.test";

type Error = Box<dyn std::error::Error + Send + Sync>;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs a runtime's tasks until something outside it holds.
fn run_until(runtime: &Runtime, what: &str, mut holds: impl FnMut() -> bool) {
    run(runtime, what, async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    });
}

fn run<T>(runtime: &Runtime, what: &str, work: impl Future<Output = T>) -> T {
    let outcome = runtime.block_on(async { tokio::time::timeout(TEST_TIMEOUT, work).await });
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// An echo server that is attached, and has yet to run.
struct Server {
    endpoint: Endpoint,
    runtime: Runtime,
    certificate: CertificateDer<'static>,
    /// Gets a report for each request.
    paths: mpsc::Receiver<PathReport>,
}

/// What the server's quinn knows of a connection's path.
struct PathReport {
    local_ip: Option<IpAddr>,
    /// The longest UDP payload that quinn now sends.
    mtu: u16,
    lost_probes: u64,
}

impl Server {
    fn new(router: &TestRouter) -> Self {
        Self::with_aliases(router, 0)
    }

    /// Makes a server whose certificate has more names. Each alias adds about 20 bytes to the certificate.
    fn with_aliases(router: &TestRouter, aliases: usize) -> Self {
        let names = (0..aliases).map(|alias| format!("a{alias:05}.{NAME}")).chain([NAME.to_owned()]);
        let identity = rcgen::generate_simple_self_signed(Vec::from_iter(names)).unwrap();
        let certificate = identity.cert.der().clone();
        let key = identity.signing_key.serialize_der();
        let tls = rustls::ServerConfig::builder_with_provider(default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut tls = tls.with_single_cert(vec![certificate.clone()], PrivatePkcs8KeyDer::from(key).into()).unwrap();
        tls.alpn_protocols = vec![ECHO.into(), HTTP.into()];
        let config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).unwrap()));

        let runtime = runtime();
        let _context = runtime.enter();
        let endpoint = Transport::attach(router.node()).unwrap().endpoint(EndpointConfig::default(), config).unwrap();
        let listener = endpoint.clone();
        let (report, paths) = mpsc::channel();

        tokio::spawn(async move {
            while let Some(incoming) = listener.accept().await {
                tokio::spawn(echo(incoming, report.clone()));
            }
        });
        Self { endpoint, runtime, certificate, paths }
    }

    fn start(self) -> Ticker {
        self.start_reporting().0
    }

    fn start_reporting(self) -> (Ticker, mpsc::Receiver<PathReport>) {
        let tick = move || self.runtime.block_on(async { tokio::time::sleep(Duration::from_millis(50)).await });
        (Ticker::start(tick), self.paths)
    }
}

/// Sends each stream back. To an HTTP/3 client it is the body of a response.
async fn echo(incoming: Incoming, report: mpsc::Sender<PathReport>) -> Result<(), Error> {
    let connection = incoming.await?;
    let handshake = connection.handshake_data().unwrap().downcast::<HandshakeData>().unwrap();
    let mut control = None;
    if handshake.protocol.unwrap() == HTTP {
        // A control stream, with empty settings.
        control.insert(connection.open_uni().await?).write_all(&[0, 4, 0]).await?;
    }
    loop {
        let (mut send, mut receive) = connection.accept_bi().await?;
        let request = receive.read_to_end(usize::MAX).await?;
        let path = connection.stats().path;
        let local_ip = connection.local_ip();
        _ = report.send(PathReport { local_ip, mtu: path.current_mtu, lost_probes: path.lost_plpmtud_probes });
        if control.is_some() {
            // A HEADERS frame that says 200, and the start of a DATA frame.
            send.write_all(&[1, 3, 0, 0, 0xd9, 0]).await?;
            send.write_all(&(request.len() as u32 | 1 << 31).to_be_bytes()).await?;
        }
        send.write_all(&request).await?;
    }
}

/// quinn's client, which does nothing between calls.
struct Player {
    endpoint: Endpoint,
    runtime: Runtime,
    server: SocketAddr,
    marks: Arc<EcnCounter>,
}

impl Player {
    fn new(router: &TestRouter, trusted: &Server) -> Self {
        Self::over(router, trusted, false)
    }

    /// Makes a client that uses IPv4 or IPv6.
    fn over(router: &TestRouter, trusted: &Server, ipv6: bool) -> Self {
        let socket = router.unconnected_socket(ipv6);
        let mut roots = RootCertStore::empty();
        roots.add(trusted.certificate.clone()).unwrap();
        let tls = rustls::ClientConfig::builder_with_provider(default_provider().into());
        let mut tls =
            tls.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
        tls.alpn_protocols = vec![ECHO.into()];
        let runtime = runtime();
        let _context = runtime.enter();
        let marks = Arc::new(EcnCounter::new(TokioRuntime.wrap_udp_socket(socket).unwrap()));
        let mut endpoint =
            Endpoint::new_with_abstract_socket(EndpointConfig::default(), None, marks.clone(), Arc::new(TokioRuntime))
                .unwrap();
        endpoint.set_default_client_config(ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap())));
        Self { endpoint, runtime, server: (router.server_ip(ipv6), router.port).into(), marks }
    }

    fn dial(&self, name: &str) -> Connecting {
        let _context = self.runtime.enter();
        self.endpoint.connect(self.server, name).unwrap()
    }

    /// Sends the first packet. The server must not be running, or the handshake may go further.
    fn start_handshake(&self, router: &TestRouter) -> Connecting {
        let pending = session_counts(router).0;
        let connecting = self.dial(NAME);
        run_until(&self.runtime, "the first packet", || session_counts(router).0 > pending);
        connecting
    }

    fn join(&self) -> Connection {
        let connection = run(&self.runtime, "a connection", self.dial(NAME)).unwrap();
        self.assert_echo(&connection, 10);
        connection
    }

    fn assert_echo(&self, connection: &Connection, len: usize) {
        let echo = run(&self.runtime, "an echo", async {
            let (mut send, mut receive) = connection.open_bi().await.unwrap();
            send.write_all(&random_bytes(len)).await.unwrap();
            send.finish().unwrap();
            receive.read_to_end(len).await.unwrap()
        });
        assert!(echo == random_bytes(len));
    }

    fn wait_for_accepted(&self, router: &TestRouter, count: u32) {
        run_until(&self.runtime, &format!("{count} accepted sessions"), || session_counts(router).1 == count);
    }
}

fn a_client_is_pending_then_accepted_then_closed(setup: Setup) {
    let router = TestRouter::start(setup, &format!("{KEEP_PENDING} --idle-timeout off"));
    let server = Server::new(&router);
    let player = Player::new(&router, &server);
    let connecting = player.start_handshake(&router);
    let _server = server.start();
    assert_answered_and_pending(&router);

    let connection = run(&player.runtime, "a connection", connecting).unwrap();
    player.wait_for_accepted(&router, 1);
    assert_eq!(session_counts(&router), (0, 1));
    assert_carries(&router, 600, || player.assert_echo(&connection, 1_000_000));

    connection.close(0_u8.into(), b"");
    player.wait_for_accepted(&router, 0);
}

fn ngtcp2s_client_is_accepted_and_exchanges_data(setup: Setup) {
    let router = TestRouter::start(setup, &format!("{KEEP_PENDING} --idle-timeout off"));
    let server = Server::new(&router);
    let folder = tempfile::tempdir().unwrap();
    let upload = random_bytes(1_000_000);

    std::fs::write(folder.path().join("upload"), &upload).unwrap();
    let mut command = router.client_command("gtlsclient");
    command.current_dir(&folder).args(["--quiet", "--data=upload", "--download=.", "--handshake-timeout=60s"]);
    command.args([router.server_ip(false).to_string(), router.port.to_string(), format!("https://{NAME}/echo")]);
    let client = Process::spawn(command).unwrap();
    router.wait_for("the first packet", |status| status.sessions.pending == 1);
    freeze(&client);
    let _server = server.start();
    assert_answered_and_pending(&router);

    let download = || std::fs::read(folder.path().join("echo")).ok().filter(|body| body.ends_with(&upload));
    let ways = carried(&router, || {
        client.signal(Signal::CONT);
        wait_until("the upload to come back", download).unwrap();
    });
    // This is the connection's only exchange, so its first packets go through the kernel.
    assert!(ways.iter().all(|way| way.usual_way >= 200 && way.usual_way > way.other_way), "{ways:?}");
    assert_eq!(session_counts(&router), (0, 1));

    client.signal(Signal::INT);
    client.wait_for_exit().unwrap();
    wait_for_accepted(&router, 0);
}

fn junk_and_unfinished_handshakes_are_never_accepted(setup: Setup) {
    let router = TestRouter::start(setup, KEEP_PENDING);
    let server = Server::new(&router);
    let half = Player::new(&router, &server);
    let refuser = Player::new(&router, &server);
    let player = Player::new(&router, &server);
    let _connecting = half.start_handshake(&router);
    let _server = server.start();

    deliver_all(&router, &router.client(), junk());
    // This client hears the server, and gives up at the certificate.
    let refusal = refuser.dial("other.test");
    run(&refuser.runtime, "the refusal", refusal).unwrap_err();

    run_until(&refuser.runtime, "the refuser to finish", || {
        assert_eq!(session_counts(&router).1, 0);
        refuser.endpoint.open_connections() == 0
    });

    let _connection = player.join();
    assert!(matches!(session_counts(&router), (2.., 1)));
}

fn a_certificate_past_the_allowance_gets_through(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let server = Server::with_aliases(&router, 1500);
    let player = Player::new(&router, &server);
    let connecting = player.start_handshake(&router);
    let _server = server.start();
    assert_answered_and_pending(&router);

    player.assert_echo(&run(&player.runtime, "a connection", connecting).unwrap(), 10);
    assert_eq!(session_counts(&router), (0, 1));
}

fn a_connection_moves_and_keeps_two_sessions_at_most(setup: Setup) {
    let router = TestRouter::start(setup, "--idle-timeout off");
    let server = Server::new(&router);
    let player = Player::new(&router, &server);
    let _server = server.start();
    let connection = player.join();
    for _ in 0..3 {
        run(&player.runtime, "a move", async { player.endpoint.rebind(router.unconnected_socket(false)) }).unwrap();
        connection.force_key_update();
        player.assert_echo(&connection, 100_000);
        assert_eq!(session_counts(&router), (0, 2));
    }
    connection.close(0_u8.into(), b"");
    player.wait_for_accepted(&router, 0);
}

fn a_session_closes_with_the_last_connection_that_uses_it(setup: Setup) {
    let router = TestRouter::start(setup, "--idle-timeout off");
    let server = Server::new(&router);
    let player = Player::new(&router, &server);
    let endpoint = server.endpoint.clone();
    let _server = server.start();
    let first = player.join();
    let second = player.join();

    first.close(0_u8.into(), b"");
    run_until(&player.runtime, "the server to forget one", || endpoint.open_connections() == 1);
    assert_eq!(session_counts(&router), (0, 1));
    player.assert_echo(&second, 10);

    second.close(0_u8.into(), b"");
    player.wait_for_accepted(&router, 0);
}

/// Carries a client's packets as a NAT would, and keeps copies.
struct Relay {
    inside: UdpSocket,
    outside: Client,
    client: SocketAddr,
    copies: Vec<Vec<u8>>,
}

impl Relay {
    fn pass_on(&mut self) {
        let mut buffer = [0; 2048];
        while let Ok(len) = self.inside.recv(&mut buffer) {
            self.outside.send(&buffer[..len]);
            self.copies.push(buffer[..len].to_vec());
        }
        while let Ok(len) = self.outside.0.recv(&mut buffer) {
            self.inside.send_to(&buffer[..len], self.client).unwrap();
        }
    }
}

fn a_fresh_packet_renews_a_closed_session_and_a_replay_does_not(setup: Setup) {
    let router = TestRouter::start(setup, &format!("{KEEP_PENDING} {SHORT_IDLE}"));
    let server = Server::new(&router);
    let mut player = Player::new(&router, &server);
    let other = Player::new(&router, &server);
    let _server = server.start();
    let client = player.endpoint.local_addr().unwrap();
    let mut relay =
        Relay { inside: router.unconnected_socket(false), outside: router.client(), client, copies: Vec::new() };

    for socket in [&relay.inside, &relay.outside.0].iter() {
        socket.set_nonblocking(true).unwrap();
    }
    player.server = relay.inside.local_addr().unwrap();
    let connecting = player.runtime.spawn(player.dial(NAME));

    run_until(&player.runtime, "a packet of the connection", || {
        relay.pass_on();
        relay.copies.last().is_some_and(|copy| copy[0] < 0x80) && session_counts(&router) == (0, 1)
    });
    let connection = run(&player.runtime, "a connection", connecting).unwrap().unwrap();
    wait_for_accepted(&router, 0);

    let replays = || relay.copies.iter().filter(|copy| copy[0] < 0x80).cloned();
    deliver_all(&router, &router.client(), replays());
    let _other = other.join();
    assert!(matches!(session_counts(&router), (1, _)));

    let _relay = Ticker::start(move || relay.pass_on());
    player.assert_echo(&connection, 100_000);
    assert_eq!(session_counts(&router).0, 1);
}

fn a_connection_outlives_the_router(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let server = Server::new(&router);
    let player = Player::new(&router, &server);
    let _server = server.start();
    let connection = player.join();
    for restart in [TestRouter::crash_and_restart, TestRouter::exit_and_restart] {
        restart(&mut router, &setup.flags(""));
        player.assert_echo(&connection, 100_000);
        assert_eq!(session_counts(&router), (0, 1));
    }
}

/// quinn stops marking its packets if its peer's acknowledgements do not count every mark.
fn ecn_stays_on_in_both_directions(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let server = Server::new(&router);
    let players = [false, true].map(|ipv6| Player::over(&router, &server, ipv6));
    let _server = server.start();
    for player in players {
        player.assert_echo(&player.join(), 200_000);
        player.marks.sent.assert_all_marked();
        player.marks.received.assert_all_marked();
    }
}

fn quinn_knows_the_local_address_and_finds_the_mtu_of_the_path(setup: Setup) {
    if !Setup::Xdp.can_run() {
        return;
    }
    std::thread::scope(|scope| {
        // The narrow link is first the server's own, and then one that drops long packets without a word.
        for (server_mtu, client_mtu) in [(1500, 1500), (1350, 1350), (1500, 1350)] {
            scope.spawn(move || assert_finds_mtu(setup, server_mtu, client_mtu));
        }
    });
}

fn assert_finds_mtu(setup: Setup, server_mtu: u16, client_mtu: u16) {
    /// The longest UDP payload that quinn tries by default.
    const QUINNS_LONGEST: u16 = 1452;
    /// quinn's search ends when it is this close to the limit.
    const PRECISION: u16 = 40;
    /// A veth takes a frame that is longer than its MTU allows by the length of a VLAN tag.
    const VETH_SLACK: u16 = 4;

    let sandbox = Sandbox::new(Setup::Xdp.network());
    // A veth lets a train of datagrams through whatever their length, so the server must send each on its own.
    run_on(
        sandbox.server(),
        &format!("ip link set server0 mtu {server_mtu}; ethtool -K server0 tx-udp-segmentation off"),
    );
    run_on(sandbox.client_host(), &format!("ip link set client0 mtu {client_mtu}"));
    let router = sandbox.start_router(&setup.flags(if setup.is_xdp() { "" } else { "--iface server0" }));
    let server = Server::new(&router);
    let players = [(false, 28), (true, 48)].map(|(ipv6, headers)| (Player::over(&router, &server, ipv6), headers));
    let (_server, paths) = server.start_reporting();

    for (player, header_bytes) in players {
        let limit = (client_mtu - header_bytes).min(QUINNS_LONGEST);
        let connection = player.join();
        let path = wait_until("the search to end", || {
            player.assert_echo(&connection, 20_000);
            let path = paths.try_iter().last()?;
            let has_met_limit = path.mtu == QUINNS_LONGEST || path.lost_probes > 0;
            (has_met_limit && path.mtu + PRECISION >= limit).then_some(path)
        });
        let path = path.unwrap();
        assert!(path.mtu <= limit + VETH_SLACK, "{} on a path that takes {limit}", path.mtu);
        assert_eq!(path.local_ip, Some(player.server.ip()));
        player.assert_echo(&connection, 100_000);
    }
}
