//! Players on real sockets, whom a test can watch and steer.

use std::collections::HashSet;
use std::net::UdpSocket;
use std::time::{Duration, Instant, SystemTime};

use net64_e2e::TEST_TIMEOUT;
use net64_world::client::{Connection, Habits, Pilot};
use net64_world::sim::{Body, Input, ItemId, Kind, Tick};
use net64_world::wire::Secret;

use crate::folder::WorldFolder;

pub struct Player {
    socket: UdpSocket,
    pub connection: Connection,
    pilot: Option<Pilot>,
    pub reconnections: u32,
}

impl Player {
    /// Opens a new connection for the character with this number. The player stands still until it is given a pilot.
    fn connect(folder: &WorldFolder, number: usize) -> Self {
        let secret = Secret::from_hex(&std::fs::read_to_string(folder.path("world-data/secret")).unwrap()).unwrap();
        let ticket = secret.issue(format!("p{number}").parse().unwrap(), SystemTime::now() + Duration::from_secs(600));

        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(("127.0.0.1", folder.port)).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { socket, connection: Connection::new(ticket), pilot: None, reconnections: 0 }
    }
}

/// Walkers who place and pick up all the time, where four regions meet.
pub struct Party<'a> {
    pub folder: &'a WorldFolder,
    pub players: Vec<Player>,
}

impl<'a> Party<'a> {
    pub const SIZE: usize = 8;

    pub fn new(folder: &'a WorldFolder) -> Self {
        Self { folder, players: (0..Self::SIZE).map(|number| Player::connect(folder, number)).collect() }
    }

    pub fn reconnect(&mut self, number: usize) {
        let pilot = self.players[number].pilot.take();
        let reconnections = self.players[number].reconnections + 1;
        self.players[number] = Player { pilot, reconnections, ..Player::connect(self.folder, number) };
    }

    /// Has the last player say goodbye, and returns its connection.
    pub fn log_out_last(&mut self) -> Connection {
        let Player { socket, mut connection, .. } = self.players.pop().unwrap();
        socket.send(connection.leave().unwrap()).unwrap();
        connection
    }

    /// Has the player who logged out last log in again.
    pub fn add_player(&mut self) {
        self.players.push(Player::connect(self.folder, self.players.len()));
    }

    /// Gives each player a pilot made from this seed or, given `None`, has them all stand still.
    pub fn set_busy(&mut self, seed: Option<u64>) {
        let habits = Habits { flies: false, roam: 14.0, fires: 0.0, places: 4.0 };
        for (number, player) in (0..).zip(&mut self.players) {
            player.pilot = seed.map(|seed| Pilot::new(habits, seed * 100 + number));
        }
    }

    /// Plays at the pace of a game, until a condition holds.
    pub fn play_until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        let deadline = Instant::now() + TEST_TIMEOUT;
        while !holds(self) {
            assert!(Instant::now() < deadline, "waited in vain for {what}: {:?}", self.places());
            for number in 0..self.players.len() {
                let Player { socket, connection, pilot, .. } = &mut self.players[number];
                let mut buffer = [0; 1500];
                while let Ok(len) = socket.recv(&mut buffer) {
                    connection.receive(&buffer[..len]);
                }
                let input =
                    pilot.as_mut().map_or(Input::default(), |pilot| pilot.steer(&{ connection.body }, connection, 1));
                if let Some(datagram) = connection.tick(input) {
                    _ = socket.send(datagram);
                }
                if connection.has_timed_out() {
                    self.reconnect(number);
                }
            }
            std::thread::sleep(Tick::PERIOD);
        }
    }

    pub fn play_for(&mut self, time: Duration) {
        let end = Instant::now() + time;
        self.play_until("time to pass", |_| Instant::now() >= end);
    }

    /// Plays until every player has been paused for a second's snapshots. A busy machine can cause shorter pauses.
    pub fn wait_for_lasting_pause(&mut self) {
        let snapshots = |party: &Self| Vec::from_iter(party.players.iter().map(|player| player.connection.snapshots));
        let mut at_start = snapshots(self);
        self.play_until("a lasting pause", |party| {
            if party.players.iter().any(|player| !player.connection.is_paused) {
                at_start = snapshots(party);
            }
            snapshots(party).iter().zip(&at_start).all(|(&now, &before)| now > before + 20)
        });
    }

    pub fn bodies(&self) -> Vec<Body> {
        self.players.iter().map(|player| player.connection.body).collect()
    }

    /// Returns each player's items, and last those that the first sees on the ground.
    pub fn places(&self) -> Vec<Vec<ItemId>> {
        let seen = self.players[0]
            .connection
            .entities()
            .filter(|(id, _)| id.kind() == Kind::Item)
            .map(|(id, _)| ItemId(id.number()));
        let mut places: Vec<Vec<_>> =
            self.players.iter().map(|it| it.connection.inventory.to_vec()).chain([seen.collect()]).collect();
        for items in &mut places {
            items.sort();
        }
        places
    }

    /// Plays until no item is missing or duplicated. A duplicate would never go away, so it fails the test.
    pub fn wait_until_each_item_is_in_one_place(&mut self) {
        self.play_until("each item to be in one place", |party| {
            let all = party.places().concat();
            let is_quiet = party.players.iter().all(|it| it.connection.snapshots > 10 && it.connection.unanswered == 0);
            is_quiet && all.len() == 3 * Self::SIZE && all.iter().collect::<HashSet<_>>().len() == all.len()
        });
    }
}
