//! `net64-enet`, with a C client of the system's libenet.

use std::process::Command;
use std::sync::LazyLock;

use net64_e2e::{Client, Setup, TestRouter, succeed, until};
use net64_enet::Host;
use net64_testbed::Process;
use rustix::process::Signal;
use rusty_enet::{Event, HostSettings, RangeCoder};

use crate::common::{
    KEEP_PENDING, SHORT_IDLE, Ticker, assert_answered_and_pending, assert_carries, deliver_all, junk, session_counts,
    wait_for_accepted,
};

on_xdp_and_sockets!(
    a_client_is_pending_then_accepted_then_closed,
    a_client_that_compresses_and_checksums_is_pending_then_accepted_then_closed,
    junk_and_half_a_handshake_are_never_accepted,
    a_broadcast_packet_reaches_everyone_and_a_kick_closes_one_session,
    a_silent_peer_is_still_reached_after_the_router_has_ended_its_session,
    junk_from_a_kicked_peers_address_renews_nothing,
    a_connection_outlives_the_router,
    a_connected_peers_random_commands_cost_the_others_nothing,
);

/// Whether both ends compress and checksum their datagrams.
#[derive(Clone, Copy, PartialEq)]
enum Wire {
    Plain,
    Packed,
}

/// Starts a server that echoes, but obeys the packets "all" and "kick".
fn serve(router: &TestRouter, wire: Wire) -> Ticker {
    let mut settings = HostSettings { peer_limit: 64, ..Default::default() };
    if wire == Wire::Packed {
        settings.compressor = Some(Box::new(RangeCoder::new()));
        settings.checksum = Some(Box::new(rusty_enet::crc32));
    }

    let mut host = Host::new(router.node(), settings).unwrap();
    Ticker::start(move || {
        while let Some(event) = host.service().unwrap() {
            match event {
                Event::Connect { peer, .. } => peer.set_timeout(0, 60_000, 60_000),
                Event::Receive { peer, channel_id, packet } => match packet.data() {
                    b"all" => host.broadcast(channel_id, &packet),
                    b"kick" => peer.disconnect_now(0),
                    _ => _ = peer.send(channel_id, &packet),
                },
                Event::Disconnect { .. } => {}
            }
        }
    })
}

/// The C client.
struct Player {
    process: Process,
    rounds: u32,
}

impl Player {
    /// Starts a client, which sends the connection request and no more.
    fn start(router: &TestRouter, wire: Wire) -> Self {
        static PROGRAM: LazyLock<&str> = LazyLock::new(|| {
            let program = concat!(env!("CARGO_TARGET_TMPDIR"), "/enet_client");
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/adapters/enet_client.c");
            // The program is renamed into place, because another run may be using the last one.
            let fresh = format!("{program}.{}", std::process::id());
            succeed(Command::new("cc").args(["-Wall", "-o", &fresh, source, "-lenet"]));
            std::fs::rename(fresh, program).unwrap();
            program
        });

        let mut command = router.client_command(*PROGRAM);
        command.args([router.server_ip(false).to_string(), router.port.to_string()]);
        command.arg(if wire == Wire::Packed { "packed" } else { "plain" });
        let process = Process::spawn(command).unwrap();
        process.wait_for_output("started").unwrap();
        Self { process, rounds: 0 }
    }

    fn join(router: &TestRouter, wire: Wire) -> Self {
        let player = Self::start(router, wire);
        player.command(Signal::USR1, "connected");
        player
    }

    /// Gives the client a command, which is a signal, and waits for it to print the answer.
    fn command(&self, signal: Signal, answer: &str) {
        self.process.signal(signal);
        self.process.wait_for_output(answer).unwrap();
    }

    /// Checks the echoes of a small packet and of one of 300,000 bytes.
    fn assert_echoes(&mut self) {
        self.rounds += 1;
        self.command(Signal::USR1, &format!("round {}", self.rounds));
    }
}

/// A peer that is made by hand, so that it can send what libenet would not.
struct RawPeer {
    socket: Client,
    header: [u8; 4],
}

impl RawPeer {
    fn join(router: &TestRouter) -> Self {
        let socket = router.client();
        // No peer id and a time; then a CONNECT with its MTU, window, channels, bandwidths, throttle, id and data.
        let start = [0x8f, 0xff, 0, 0, 0x82, 0xff, 0, 1, 0, 0, 0xff, 0xff];
        let fields = [1392_u32, 65_536, 2, 0, 0, 5000, 2, 2, 64, 0].map(u32::to_be_bytes);
        socket.send(&[&start, fields.as_flattened()].concat());
        let verify = socket.recv();
        let time = &verify[2..4];
        let id = &verify[8..10];
        let session = verify[11];
        let peer = Self { socket, header: [0x80 | session << 4 | id[0], id[1], 0, 0] };
        peer.socket.send(&peer.datagram(&[1, 0xff, 0, 0, 0, 1, time[0], time[1]]));
        peer
    }

    fn datagram(&self, commands: &[u8]) -> Vec<u8> {
        [&self.header, commands].concat()
    }

    /// Sends text unreliably, on the first channel.
    fn say(&self, text: &[u8]) {
        self.socket.send(&self.datagram(&[&[7, 0, 0, 0, 0, 1, 0, text.len() as u8], text].concat()));
    }
}

fn a_client_is_pending_then_accepted_then_closed(setup: Setup) {
    follow_a_client(setup, Wire::Plain);
}

fn a_client_that_compresses_and_checksums_is_pending_then_accepted_then_closed(setup: Setup) {
    follow_a_client(setup, Wire::Packed);
}

fn follow_a_client(setup: Setup, wire: Wire) {
    let router = TestRouter::start(setup, KEEP_PENDING);
    let _server = serve(&router, wire);
    let mut player = Player::start(&router, wire);
    assert_answered_and_pending(&router);

    player.command(Signal::USR1, "connected");
    wait_for_accepted(&router, 1);
    assert_eq!(session_counts(&router), (0, 1));
    assert_carries(&router, 200, || player.assert_echoes());

    player.command(Signal::USR2, "disconnected");
    router.wait_for("the session to close", |status| status.sessions.accepted == 0);
}

fn junk_and_half_a_handshake_are_never_accepted(setup: Setup) {
    for wire in [Wire::Plain, Wire::Packed] {
        let router = TestRouter::start(setup, KEEP_PENDING);
        let _server = serve(&router, wire);
        let _half = Player::start(&router, wire);
        assert_answered_and_pending(&router);
        deliver_all(&router, &router.client(), junk());

        let mut player = Player::join(&router, wire);
        player.assert_echoes();
        assert_eq!(session_counts(&router), (2, 1));
    }
}

fn a_broadcast_packet_reaches_everyone_and_a_kick_closes_one_session(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _server = serve(&router, Wire::Plain);
    let first = Player::join(&router, Wire::Plain);
    let mut second = Player::join(&router, Wire::Plain);

    wait_for_accepted(&router, 2);
    RawPeer::join(&router).say(b"all");
    for player in [&first, &second] {
        player.process.wait_for_output("heard all").unwrap();
    }

    wait_for_accepted(&router, 3);
    first.command(Signal::HUP, "disconnected");
    wait_for_accepted(&router, 2);
    second.assert_echoes();
}

fn a_silent_peer_is_still_reached_after_the_router_has_ended_its_session(setup: Setup) {
    let router = TestRouter::start(setup, SHORT_IDLE);
    let _server = serve(&router, Wire::Plain);
    let silent = RawPeer::join(&router);
    // The server goes on pinging, so the session is soon replaced.
    router.wait_for("the session to end", |status| status.sessions.opened > 1);

    until("the broadcast", || {
        RawPeer::join(&router).say(b"all");
        silent.socket.recv().windows(3).any(|bytes| bytes == b"all")
    });
}

fn junk_from_a_kicked_peers_address_renews_nothing(setup: Setup) {
    let router = TestRouter::start(setup, KEEP_PENDING);
    let _server = serve(&router, Wire::Plain);
    let peer = RawPeer::join(&router);
    wait_for_accepted(&router, 1);
    succeed(&mut router.net64(["kick", &peer.socket.address().to_string()]));
    wait_for_accepted(&router, 0);

    let has_other_ids = |junk: &Vec<u8>| junk.len() < 2 || [junk[0] & 0x3f | 0x80, junk[1]] != peer.header[..2];
    deliver_all(&router, &peer.socket, junk().filter(has_other_ids));
    let _half = Player::start(&router, Wire::Plain);
    let sent = router.status().packets.sent;
    router.wait_for("the server to send again", |status| status.packets.sent > sent);
    assert_eq!(session_counts(&router), (2, 0));

    peer.say(b"back");
    wait_for_accepted(&router, 1);
}

fn a_connection_outlives_the_router(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let _server = serve(&router, Wire::Plain);
    let mut player = Player::join(&router, Wire::Plain);
    player.assert_echoes();
    for restart in [TestRouter::crash_and_restart, TestRouter::exit_and_restart] {
        restart(&mut router, &setup.flags(""));
        player.assert_echoes();
        assert_eq!(session_counts(&router), (0, 1));
    }
}

fn a_connected_peers_random_commands_cost_the_others_nothing(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _server = serve(&router, Wire::Plain);
    let mut bystander = Player::join(&router, Wire::Plain);
    let mut random = fastrand::Rng::with_seed(64);

    for _ in 0..8 {
        let peer = RawPeer::join(&router);
        let commands = (0..1000).map(|_| {
            // Any command but DISCONNECT is sent, with fields mostly small enough to pass the first checks.
            let command = random.choice([1, 2, 3, 5, 6, 7, 8, 8, 8, 9, 10, 11, 12, 12]).unwrap() | random.u8(..) & 0xc0;
            let fields = (0..60).map(|at| match random.u8(..32) {
                0 => random.u8(..),
                1..24 if at % 2 == 0 && at > 0 => random.u8(..4),
                _ => 0,
            });
            peer.datagram(&Vec::from_iter([command].into_iter().chain(fields)))
        });
        deliver_all(&router, &peer.socket, commands);
    }
    bystander.assert_echoes();
}
