//! A game in which each player walks along a line, and everybody sees everybody.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(16);

/// What a datagram calls for.
pub enum Verdict {
    Nothing,
    /// Send this cookie, for the client to return.
    Challenge([u8; 8]),
    /// The client has returned its cookie, and is now a player.
    Joined,
}

/// The state of the game. `Id` is whatever names a player.
pub struct Game<Id> {
    secret: RandomState,
    positions: BTreeMap<Id, u8>,
}

impl<Id: Copy + Ord> Game<Id> {
    pub fn new() -> Self {
        Self { secret: RandomState::new(), positions: BTreeMap::new() }
    }

    pub fn hear(&mut self, id: Id, address: SocketAddr, datagram: &[u8]) -> Verdict {
        let cookie = self.secret.hash_one(address).to_le_bytes();
        match (datagram, self.positions.get_mut(&id)) {
            (b"hello", _) => return Verdict::Challenge(cookie),
            (b"step", Some(position)) => *position = position.wrapping_add(1),
            (answer, _) if answer == cookie => {
                self.positions.entry(id).or_default();
                return Verdict::Joined;
            }
            _ => {}
        }
        Verdict::Nothing
    }

    pub fn leave(&mut self, id: Id) {
        self.positions.remove(&id);
    }

    pub fn players(&self) -> Vec<Id> {
        self.positions.keys().copied().collect()
    }

    pub fn snapshot(&self) -> Vec<u8> {
        self.positions.values().copied().collect()
    }
}
