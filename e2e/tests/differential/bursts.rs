//! The porting guide's loop sends a large snapshot to each of many players, with no pause, and every player gets it.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use net64_e2e::{TEST_TIMEOUT, random_bytes, until};
use net64_node::{Event, Inbox, Outbox, Session, Socket};

use crate::harness::{Client, Family, Lab, PORT, Router, compare_over};

/// So many players have addresses of their own, and share one port and one socket. That saves descriptors.
const PLAYERS_A_SOCKET: usize = 100;

/// The first tick goes through the kernel, and the later ones by XDP as far as they can.
const TICKS: usize = 3;

/// The server at one step of the guide. Like the guide's, it ignores the errors of its sends.
enum GameServer {
    Kernel(UdpSocket),
    Socket(Socket),
    BufferedSocket(Socket),
    Events(Inbox, Box<Outbox>, BTreeSet<Session>),
}

impl GameServer {
    fn start(lab: &Lab, router: Option<&Router>, step: u32) -> Self {
        // A child that another test is starting has the last step's descriptors until it calls exec.
        let Some(router) = router else {
            let address = (lab.wildcard(), PORT);
            until("the port to be free", || lab.on_server("ss -Huan sport = 7777").is_empty());
            let socket = lab.server().namespace.run(|| UdpSocket::bind(address)).unwrap();
            socket.set_nonblocking(true).unwrap();
            return Self::Kernel(socket);
        };
        until("the last step's node to leave", || router.status().nodes.is_empty());
        if step == 3 {
            let (inbox, out) = router.node().port(PORT).attach().unwrap();
            return Self::Events(inbox, Box::new(out), BTreeSet::new());
        }

        let socket = router.node().port(PORT).socket().unwrap();
        socket.set_nonblocking(true).unwrap();
        if step == 1 {
            return Self::Socket(socket);
        }
        socket.set_manual_accept(true);
        socket.set_buffered(true);
        Self::BufferedSocket(socket)
    }

    /// Reads all that has come, lets its senders join, and adds them to `players`.
    fn hear(&mut self, players: &mut BTreeSet<SocketAddr>) {
        let buffer = &mut [0; 64];
        match self {
            Self::Kernel(socket) => {
                while let Ok((_, peer)) = socket.recv_from(buffer) {
                    players.insert(peer);
                }
            }
            Self::Socket(socket) => {
                while let Ok((_, peer)) = socket.recv_from(buffer) {
                    players.insert(peer);
                }
            }
            Self::BufferedSocket(socket) => {
                while let Ok((_, peer)) = socket.recv_from(buffer) {
                    socket.accept(peer).unwrap();
                    players.insert(peer);
                }
            }
            Self::Events(inbox, out, sessions) => {
                for event in &inbox.try_recv().unwrap() {
                    if let Event::Packet { session, peer, .. } = event {
                        out.accept(session).unwrap();
                        sessions.insert(session);
                        players.insert(peer);
                    }
                }
                out.flush();
            }
        }
    }

    fn send_to_all(&mut self, players: &BTreeSet<SocketAddr>, snapshot: &[u8]) {
        match self {
            Self::Kernel(socket) => {
                for player in players {
                    _ = socket.send_to(snapshot, player);
                }
            }
            Self::Socket(socket) | Self::BufferedSocket(socket) => {
                for player in players {
                    _ = socket.send_to(snapshot, player);
                }
                socket.flush();
            }
            Self::Events(_, out, sessions) => {
                _ = out.broadcast(&Vec::from_iter(sessions.iter().copied()), snapshot);
                out.flush();
            }
        }
    }
}

/// The players that share a socket.
struct Group {
    client: Client,
    players: usize,
}

impl Group {
    /// Has each player send a packet.
    fn send(&self, lab: &Lab) {
        let mut datagram = lab.craft(&self.client);
        for number in 1..=self.players {
            datagram.source.set_ip(lab.far(number as u8));
            lab.send(&datagram);
        }
    }
}

fn every_player_gets_every_snapshot(players: usize, len: usize, flags: &str) {
    compare_over(&[Family::Ipv4], |lab| {
        lab.on_client("ip route add local ${far}0/$bits dev lo");
        lab.on_server("ip route add ${far}0/$bits via $client; ping -n -c 1 -w 60 $client");
        let group_from = |first: usize| Group {
            client: lab.client_on(&lab.clients().namespace, Ipv4Addr::UNSPECIFIED.into()),
            players: PLAYERS_A_SOCKET.min(players - first),
        };
        let groups: Vec<_> = (0..players).step_by(PLAYERS_A_SOCKET).map(group_from).collect();
        let router = Router::start(lab, flags);

        for step in 1..=3 {
            let mut server = GameServer::start(lab, router.as_ref(), step);
            for tick in 0..TICKS {
                let mut heard = BTreeSet::new();
                for group in &groups {
                    let expected = heard.len() + group.players;
                    group.send(lab);
                    until("the players' packets", || {
                        server.hear(&mut heard);
                        heard.len() == expected
                    });
                }

                let snapshot = random_bytes(len - tick);
                server.send_to_all(&heard, &snapshot);
                for group in &groups {
                    for _ in 0..group.players {
                        let reply = group.client.recv(TEST_TIMEOUT / 6);
                        let reply = reply.unwrap_or_else(|| panic!("a snapshot was lost in step {step}, tick {tick}"));
                        assert!(reply.payload.0 == snapshot, "a snapshot differs in step {step}, tick {tick}");
                    }
                }
            }
        }
    });
}

#[test]
fn sixty_four_players_get_snapshots_that_are_longer_than_a_frame() {
    every_player_gets_every_snapshot(64, 2500, "");
}

#[test]
fn eight_hundred_players_get_their_snapshots_from_one_of_many_nodes() {
    every_player_gets_every_snapshot(800, 1200, "--max-nodes 64");
}

#[test]
fn three_thousand_players_get_their_snapshots() {
    every_player_gets_every_snapshot(3000, 1200, "");
}

#[test]
fn a_burst_waits_for_a_slow_link() {
    const BURST: usize = 3000;

    compare_over(&[Family::Ipv4], |lab| {
        let mut server = lab.serve();
        let player = server.player();
        player.send(0);
        let request = server.endpoint.recv(TEST_TIMEOUT).unwrap();
        lab.on_server("tc qdisc add dev server0 root handle 1: tbf rate 50mbit burst 64k limit 1m");
        lab.on_server("tc qdisc add dev server0 parent 1:1 pfifo limit 1000");
        // The change has ended every lease.
        server.join(&player);

        // The longer datagrams are fragmented, so they join the queue even with XDP.
        for (count, len) in [(BURST, 1200), (BURST / 2, 2500)] {
            for _ in 0..count {
                server.endpoint.reply(&request, &vec![0; len], 0);
            }
            let arrived = (0..count).map_while(|_| player.recv(TEST_TIMEOUT / 10)).count();
            assert_eq!(arrived, count, "{len} bytes: {}", server.counters());
        }
    });
}
