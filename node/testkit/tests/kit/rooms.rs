//! Rooms that are too large for one offer or one round of hand-offs, and those that must stay. `arena/tests` has the rest.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use net64_node::{Event, Inbox, Outbox, Room, Rooms, Session};
use net64_testkit::Network;

/// Counts each player's packets, which must come once each and in order.
struct Tally {
    counts: BTreeMap<Session, u8>,
    ballast: usize,
}

impl Room for Tally {
    fn enter(&mut self, session: Session, _: &[u8]) {
        self.counts.insert(session, 0);
    }

    fn receive(&mut self, session: Session, payload: &[u8]) {
        let count = self.counts.get_mut(&session).unwrap();
        assert_eq!(payload, [*count]);
        *count += 1;
    }

    fn leave(&mut self, session: Session) {
        self.counts.remove(&session);
    }

    fn save(&self) -> Vec<u8> {
        let entries =
            self.counts.iter().flat_map(|(session, &count)| session.to_bits().to_le_bytes().into_iter().chain([count]));
        entries.chain(std::iter::repeat_n(0, self.ballast)).collect()
    }
}

struct Game {
    inbox: Inbox,
    out: Outbox,
    rooms: Rooms<Tally>,
}

struct Play {
    network: Network,
    games: Vec<Game>,
    clients: Vec<SocketAddr>,
    sent: u8,
}

impl Play {
    /// Fills a room whose state has `ballast` further bytes.
    fn start(players: usize, ballast: usize) -> Self {
        let mut network = Network::new(1);
        let clients = Vec::from_iter((0..players).map(|_| network.client()));
        let mut play = Self { network, games: Vec::new(), clients, sent: 0 };
        play.add_build(move |_| Some(Tally { counts: BTreeMap::new(), ballast }));
        play.clients.iter().for_each(|&client| play.network.send(client, 7777, b"join"));
        play.run(5, false);
        play
    }

    fn add_build(&mut self, open: impl Fn(Option<&[u8]>) -> Option<Tally> + Send + Sync + 'static) {
        let (inbox, mut out) = self.network.attach(|node| node.port(7777).takeover().attach());
        let rooms = Rooms::new(&mut out, move |_, saved| open(saved)).unwrap();
        self.games.push(Game { inbox, out, rooms });
    }

    fn run(&mut self, ticks: u32, players_send: bool) {
        for _ in 0..ticks {
            if players_send {
                self.clients.iter().for_each(|&client| self.network.send(client, 7777, &[self.sent]));
                self.sent += 1;
            }
            self.network.advance(Duration::from_millis(10));
            for Game { inbox, out, rooms } in &mut self.games {
                for event in &inbox.try_recv().unwrap() {
                    match (rooms.handle(out, &event), event) {
                        (_, Event::Packet { session, payload: b"join", .. }) => {
                            rooms.join(out, session, "hall", b"").unwrap()
                        }
                        (_, Event::Packet { session, payload, .. }) => rooms.deliver(out, session, payload),
                        _ => {}
                    }
                }
                rooms.tick(out);
                out.flush();
            }
        }
    }

    /// Plays on, and checks that the room is then on this node, and has had every packet.
    #[track_caller]
    fn assert_ends_up_on(&mut self, owner: usize) {
        self.run(100, true);
        self.run(50, false);
        let (room, _) = self.games[owner].rooms.iter_mut().next().expect("the room is elsewhere");
        assert_eq!(Vec::from_iter(room.counts.values().copied()), vec![self.sent; self.clients.len()]);
        assert!(self.games[1 - owner].rooms.is_empty());
    }
}

fn load(saved: Option<&[u8]>) -> Option<Tally> {
    let entries = saved?.as_chunks::<9>().0.iter();
    let entries = entries.map(|&[ref bits @ .., count]| (Session::from_bits(u64::from_le_bytes(*bits)), count));
    Some(Tally { counts: entries.filter(|(session, _)| session.to_bits() != 0).collect(), ballast: 0 })
}

#[test]
fn a_room_of_more_players_than_can_be_handed_off_at_once_loses_no_packet() {
    let mut play = Play::start(400, 0);
    play.add_build(load);
    play.assert_ends_up_on(1);
}

#[test]
fn a_state_of_a_megabyte_moves() {
    let mut play = Play::start(4, 1 << 20);
    play.add_build(load);
    play.assert_ends_up_on(1);
}

#[test]
fn a_room_that_the_next_build_cannot_read_or_that_is_too_large_stays_and_loses_no_packet() {
    let mut play = Play::start(200, 0);
    play.add_build(|_| None);
    play.assert_ends_up_on(0);

    let mut play = Play::start(4, 17 << 20);
    play.add_build(load);
    play.assert_ends_up_on(0);
}
