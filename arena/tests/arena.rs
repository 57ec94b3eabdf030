//! The arena on the test kit, in simulated time. `e2e/tests/sdk/arena.rs` deploys it as real processes.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use net64_arena::client::Bot;
use net64_arena::game::{Request, TICK_RATE, View, encode};
use net64_arena::server::{Server, Settings};
use net64_node::NodeId;
use net64_testkit::{Conditions, Network};

const PORT: u16 = 7777;
const QUERY_PORT: u16 = 7778;

struct Arena {
    network: Network,
    master: SocketAddr,
    servers: Vec<(NodeId, Server)>,
    bots: Vec<(SocketAddr, Bot)>,
    ticks: u64,
}

impl Arena {
    /// Starts two nodes, and has `bots` bots play in `rooms` rooms.
    fn start(seed: u64, rooms: usize, bots: usize) -> Self {
        let mut network = Network::new(seed);
        let mut arena = Self { master: network.client(), network, servers: Vec::new(), bots: Vec::new(), ticks: 0 };
        arena.add_server();
        arena.add_server();
        for number in 0..bots {
            arena.add_bot(&format!("room {}", number % rooms));
        }
        arena.run(1);
        arena
    }

    fn add_server(&mut self) -> NodeId {
        let settings = Settings { port: PORT, query_port: QUERY_PORT, master: Some(self.master) };
        let server = self.network.attach(|node| Server::attach(node, settings));
        let id = *self.network.nodes().last().unwrap();
        self.servers.push((id, server));
        id
    }

    fn add_bot(&mut self, room: &str) {
        self.bots.push((self.network.client(), Bot::new(room, &format!("bot {}", self.bots.len()))));
    }

    fn end_server(&mut self, node: NodeId) {
        self.servers.retain(|(id, _)| *id != node);
    }

    fn tick(&mut self, bots_send: bool) {
        for (address, bot) in self.bots.iter_mut().filter(|_| bots_send) {
            self.network.send(*address, PORT, &bot.tick());
        }
        // A real node wakes for each event, so it has several turns between two ticks.
        for _ in 0..4 {
            self.network.advance(Duration::from_secs(1) / TICK_RATE / 4);
            self.servers.iter_mut().for_each(|(_, server)| server.receive(Instant::now()).unwrap());
        }
        self.servers.iter_mut().for_each(|(_, server)| server.tick(self.ticks));
        self.ticks += 1;
        self.network.advance(Duration::ZERO);
        for (address, bot) in &mut self.bots {
            while let Some(datagram) = self.network.recv(*address) {
                bot.receive(&datagram).inspect(|answer| self.network.send(*address, PORT, &answer[..]));
            }
        }
    }

    fn run(&mut self, seconds: u32) {
        (0..seconds * TICK_RATE).for_each(|_| self.tick(true));
    }

    fn view(&self, bot: usize) -> &View {
        self.bots[bot].1.view.as_ref().unwrap_or_else(|| panic!("bot {bot} is in no room"))
    }

    fn query(&mut self, padding: usize) -> Option<String> {
        let browser = self.network.client();
        self.network.send(browser, QUERY_PORT, &vec![0; padding]);
        self.tick(true);
        self.network.recv(browser).map(|names| String::from_utf8(names).unwrap())
    }

    /// Checks that each room has all its players, and has taken every step that they have sent.
    #[track_caller]
    fn assert_nothing_is_lost(&mut self, room_size: usize) {
        (0..TICK_RATE).for_each(|_| self.tick(false));
        for (number, (_, bot)) in self.bots.iter().enumerate() {
            let players = &self.view(number).players;
            assert_eq!(players.len(), room_size, "bot {number}");
            let own = players.iter().find(|player| player.name == format!("bot {number}")).unwrap();
            assert_eq!(own.steps, bot.steps_sent, "bot {number}");
        }
    }
}

#[test]
fn players_who_name_one_room_meet_whichever_node_they_came_to() {
    let mut arena = Arena::start(1, 3, 12);
    arena.run(3);
    arena.assert_nothing_is_lost(4);
    assert!(arena.view(0).players.iter().map(|player| player.coins).sum::<u32>() > 3);
}

#[test]
fn a_forged_join_opens_nothing_and_brings_back_no_more_than_a_challenge() {
    let mut arena = Arena::start(1, 1, 0);
    let victim = arena.network.client();
    arena.network.send(victim, PORT, &encode(&Request::Join { room: "hall", name: "forger" }));
    arena.run(1);
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| arena.network.recv(victim)).map(|it| it.len())), [16]);
    assert_eq!(arena.query(100).unwrap(), "");
}

#[test]
fn a_query_lists_the_rooms_of_both_nodes_until_their_last_players_leave() {
    let mut arena = Arena::start(1, 2, 2);
    assert_eq!(arena.query(400).unwrap(), "room 0\nroom 1");
    assert_eq!(arena.query(1).unwrap(), "roo");

    let (address, _) = arena.bots.remove(0);
    arena.network.send(address, PORT, &encode(&Request::Leave));
    arena.run(1);
    assert_eq!(arena.query(400).unwrap(), "room 1");
}

#[test]
fn each_node_sends_its_heartbeats_from_the_query_port() {
    let mut arena = Arena::start(1, 1, 0);
    arena.run(10);
    let heartbeats = Vec::from_iter(std::iter::from_fn(|| arena.network.recv_with_info(arena.master)));
    assert_eq!(heartbeats.len(), 2 * 3);
    assert!(heartbeats.iter().all(|it| it.payload == b"heartbeat" && it.from.port() == QUERY_PORT));
}

#[test]
fn a_rolling_deploy_loses_no_step_and_holds_no_room_up_for_long() {
    let mut arena = Arena::start(1, 10, 200);
    for old in arena.network.nodes() {
        arena.add_server();
        arena.network.set_draining(old, true);
        let before = Vec::from_iter((0..200).map(|bot| arena.view(bot).tick));
        arena.run(1);
        assert!((0..200).all(|bot| arena.view(bot).tick + 2 >= before[bot] + u64::from(TICK_RATE)));
        arena.end_server(old);
    }
    arena.assert_nothing_is_lost(20);
}

#[test]
fn rooms_stay_while_the_new_build_hangs_and_move_when_it_goes_on() {
    let mut arena = Arena::start(1, 2, 6);
    let old = arena.network.nodes();
    let new = arena.add_server();
    arena.network.set_stalled(new, true);
    old.iter().for_each(|&node| arena.network.set_draining(node, true));
    arena.run(5);
    arena.network.set_stalled(new, false);
    arena.run(3);
    old.iter().for_each(|&node| arena.end_server(node));
    arena.run(1);
    assert!((0..6).all(|bot| arena.view(bot).players.len() == 3 && arena.view(bot).tick > 200));
}

#[test]
fn the_players_of_a_node_that_crashes_meet_again_on_the_other() {
    let mut arena = Arena::start(1, 4, 8);
    arena.end_server(arena.network.nodes()[0]);
    arena.run(3);
    assert!((0..8).all(|bot| arena.view(bot).players.len() == 2));
}

/// Whatever happens in the middle of a move, no room is split, run twice, or started again.
#[test]
fn rooms_outlast_any_mix_of_drains_stalls_and_restarts_of_the_router() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut arena = Arena::start(seed, 3, 12);
        arena.add_server();
        arena.network.set_conditions(Conditions::new().delay(Duration::from_millis(random.u64(..40))));
        let nodes = arena.network.nodes();
        for _ in 0..40 {
            let node = nodes[random.usize(..nodes.len())];
            match random.u8(..8) {
                0 => arena.network.restart_router(),
                1 => {
                    arena.network.set_stalled(node, true);
                    (0..random.u8(..8)).for_each(|_| arena.tick(true));
                    arena.network.set_stalled(node, false);
                }
                _ => arena.network.set_draining(node, random.bool()),
            }
            (0..random.u8(1..4)).for_each(|_| arena.tick(true));
        }
        nodes.iter().for_each(|&node| arena.network.set_draining(node, node != nodes[0]));
        arena.run(20);
        nodes[1..].iter().for_each(|&node| arena.end_server(node));
        arena.run(2);
        for bot in 0..12 {
            let view = arena.view(bot);
            assert!(view.players.len() == 4 && view.tick > 20 * u64::from(TICK_RATE), "seed {seed}: {view:?}");
        }
    }
}
