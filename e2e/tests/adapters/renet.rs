//! `net64-renet`, with `renet_netcode`'s client.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use net64_e2e::{Setup, TestRouter, random_bytes, until};
use net64_renet::ServerTransport;
use renet::{ConnectionConfig, DefaultChannel, RenetClient, RenetServer};
use renet_netcode::{ClientAuthentication, ConnectToken, NetcodeClientTransport, ServerAuthentication, ServerConfig};
use renetcode::NetcodeClient;

use crate::common::{
    KEEP_PENDING, SHORT_IDLE, Ticker, assert_answered_and_pending, assert_carries, deliver_all, junk, session_counts,
    wait_for_accepted,
};

on_xdp_and_sockets!(
    a_client_is_pending_then_accepted_then_closed,
    junk_a_wrong_key_and_half_a_handshake_are_never_accepted,
    a_broadcast_message_reaches_everyone_and_a_kick_closes_one_session,
    a_keep_alive_renews_a_closed_session_and_junk_does_not,
    a_connection_outlives_the_router,
    a_server_that_ends_tells_every_client,
    a_slice_out_of_range_costs_only_its_sender,
);

const KEY: [u8; 32] = [64; 32];
const PROTOCOL: u64 = 64;
const RELIABLE: u8 = 2;

/// Starts a server that echoes on every channel, but obeys the messages "all", "kick" and "end".
fn serve(router: &TestRouter) -> Ticker {
    let config = ServerConfig {
        current_time: Duration::ZERO,
        max_clients: 8,
        protocol_id: PROTOCOL,
        public_addresses: vec![router.address()],
        authentication: ServerAuthentication::Secure { private_key: KEY },
    };

    let mut transport = ServerTransport::new(config, router.node()).unwrap();
    let mut server = RenetServer::new(ConnectionConfig::default());
    let mut clock = Instant::now();
    Ticker::start(move || {
        let elapsed = advance(&mut clock);
        server.update(elapsed);
        transport.update(elapsed, &mut server).unwrap();
        for (id, channel) in server.clients_id().into_iter().flat_map(|id| (0..3).map(move |channel| (id, channel))) {
            while let Some(message) = server.receive_message(id, channel) {
                match &message[..] {
                    b"all" => server.broadcast_message(channel, message),
                    b"kick" => server.disconnect(id),
                    b"end" => transport.disconnect_all(&mut server),
                    _ => server.send_message(id, channel, message),
                }
            }
        }
        transport.send_packets(&mut server);
    })
}

/// Moves a clock to the present, and returns by how much.
fn advance(clock: &mut Instant) -> Duration {
    let elapsed = clock.elapsed();
    *clock += elapsed;
    elapsed
}

fn authentication(router: &TestRouter, id: u64, key: &[u8; 32]) -> ClientAuthentication {
    let token = ConnectToken::generate(Duration::ZERO, PROTOCOL, 600, id, 120, vec![router.address()], None, key);
    ClientAuthentication::Secure { connect_token: token.unwrap() }
}

/// A stock client, which does nothing between calls.
struct Player {
    client: RenetClient,
    transport: NetcodeClientTransport,
    clock: Instant,
}

impl Player {
    /// Starts a client, which sends the connection request.
    fn start(authentication: ClientAuthentication, socket: UdpSocket) -> Self {
        let transport = NetcodeClientTransport::new(Duration::ZERO, authentication, socket).unwrap();
        let mut player =
            Self { client: RenetClient::new(ConnectionConfig::default()), transport, clock: Instant::now() };
        player.tick();
        player
    }

    fn join(router: &TestRouter, id: u64) -> Self {
        let mut player = Self::start(authentication(router, id, &KEY), router.unconnected_socket(false));
        player.run_until("a connection", |client| client.is_connected());
        player
    }

    fn tick(&mut self) {
        let elapsed = advance(&mut self.clock);
        self.client.update(elapsed);
        _ = self.transport.update(elapsed, &mut self.client);
        _ = self.transport.send_packets(&mut self.client);
    }

    fn run_until(&mut self, what: &str, mut holds: impl FnMut(&mut RenetClient) -> bool) {
        until(what, || {
            self.tick();
            holds(&mut self.client)
        });
    }

    fn expect(&mut self, channel: u8, message: &[u8]) {
        self.run_until("a message", |client| {
            let Some(received) = client.receive_message(channel) else { return false };
            assert!(received == message);
            true
        });
    }

    fn assert_echo(&mut self, channel: u8, len: usize) {
        self.client.send_message(channel, random_bytes(len));
        self.expect(channel, &random_bytes(len));
    }
}

fn a_client_is_pending_then_accepted_then_closed(setup: Setup) {
    let router = TestRouter::start(setup, KEEP_PENDING);
    let _server = serve(&router);
    let mut player = Player::start(authentication(&router, 1, &KEY), router.unconnected_socket(false));
    assert_answered_and_pending(&router);

    player.run_until("a connection", |client| client.is_connected());
    assert_eq!(session_counts(&router), (0, 1));
    player.assert_echo(DefaultChannel::Unreliable.into(), 100);
    player.assert_echo(DefaultChannel::ReliableUnordered.into(), 5000);
    assert_carries(&router, 200, || player.assert_echo(RELIABLE, 300_000));

    player.transport.disconnect();
    router.wait_for("the session to close", |status| status.sessions.accepted + status.sessions.pending == 0);
}

fn junk_a_wrong_key_and_half_a_handshake_are_never_accepted(setup: Setup) {
    let router = TestRouter::start(setup, KEEP_PENDING);
    let _server = serve(&router);
    // Netcode parses further for an address that has sent a good request.
    let half = router.client();
    let _half = Player::start(authentication(&router, 1, &KEY), half.0.try_clone().unwrap());
    assert_answered_and_pending(&router);
    let _wrong_key = Player::start(authentication(&router, 2, &[0; 32]), router.unconnected_socket(false));
    deliver_all(&router, &half, junk());
    deliver_all(&router, &router.client(), junk());

    Player::join(&router, 3).assert_echo(RELIABLE, 10);
    assert_eq!(session_counts(&router), (3, 1));
}

fn a_broadcast_message_reaches_everyone_and_a_kick_closes_one_session(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _server = serve(&router);
    let mut first = Player::join(&router, 1);
    let mut second = Player::join(&router, 2);
    first.client.send_message(RELIABLE, "all");
    first.expect(RELIABLE, b"all");
    second.expect(RELIABLE, b"all");

    first.client.send_message(RELIABLE, "kick");
    first.run_until("the kick", |client| client.is_disconnected());
    assert_eq!(first.transport.disconnect_reason(), Some(renetcode::DisconnectReason::DisconnectedByServer));
    wait_for_accepted(&router, 1);
    second.assert_echo(RELIABLE, 10);
}

fn a_keep_alive_renews_a_closed_session_and_junk_does_not(setup: Setup) {
    let router = TestRouter::start(setup, &format!("{KEEP_PENDING} {SHORT_IDLE}"));
    let _server = serve(&router);
    let socket = router.client();
    let mut player = Player::start(authentication(&router, 1, &KEY), socket.0.try_clone().unwrap());
    player.run_until("a connection", |client| client.is_connected());
    wait_for_accepted(&router, 0);

    deliver_all(&router, &socket, junk());
    Player::join(&router, 2).transport.disconnect();
    wait_for_accepted(&router, 0);
    assert_eq!(session_counts(&router), (1, 0));

    // The player has never had a message to send or to acknowledge.
    player.run_until("the new session's accept", |_| session_counts(&router) == (0, 1));
    player.assert_echo(RELIABLE, 50_000);
}

fn a_server_that_ends_tells_every_client(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _server = serve(&router);
    let mut first = Player::join(&router, 1);
    let mut second = Player::join(&router, 2);
    first.client.send_message(RELIABLE, "end");
    first.run_until("its disconnection", |client| client.is_disconnected());
    second.run_until("the other's", |client| client.is_disconnected());
    wait_for_accepted(&router, 0);
}

fn a_connection_outlives_the_router(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let _server = serve(&router);
    let mut player = Player::join(&router, 1);
    for restart in [TestRouter::crash_and_restart, TestRouter::exit_and_restart] {
        restart(&mut router, &setup.flags(""));
        player.assert_echo(RELIABLE, 50_000);
        assert_eq!(session_counts(&router), (0, 1));
    }
}

fn a_slice_out_of_range_costs_only_its_sender(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _server = serve(&router);
    let mut bystander = Player::join(&router, 1);
    let socket = router.client();
    let mut netcode = NetcodeClient::new(Duration::ZERO, authentication(&router, 2, &KEY)).unwrap();

    while !netcode.is_connected() {
        socket.send(netcode.update(Duration::from_secs(1)).unwrap().0);
        netcode.process_packet(&mut socket.recv());
    }
    wait_for_accepted(&router, 2);

    // Slice 9 of a reliable message of 2, with its 1,200 bytes.
    let slice = [&[2, 0, RELIABLE, 0, 9, 2, 0x44, 0xb0][..], &[0; 1200]].concat();
    socket.send(netcode.generate_payload_packet(&slice).unwrap().1);
    while !netcode.is_disconnected() {
        netcode.process_packet(&mut socket.recv());
    }
    wait_for_accepted(&router, 1);
    bystander.assert_echo(RELIABLE, 10);
}
