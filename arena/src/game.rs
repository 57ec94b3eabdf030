//! The rules, and what goes over the wire.

use std::collections::BTreeMap;

use net64_node::{Room, Session};
use serde::{Deserialize, Serialize};

pub const TICK_RATE: u32 = 30;

/// The field is a square with so many cells on a side.
const SIDE: u8 = 32;

/// So many players keep a [`View`] well within one datagram.
const SEATS: usize = 32;
const MAX_NAME_BYTES: usize = 16;

/// A datagram from a client.
#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    Join {
        room: &'a str,
        name: &'a str,
    },
    /// Asks for one step towards a cell.
    Step {
        towards: [u8; 2],
    },
    Leave,
}

/// All that there is to see in a room. Its players get it on every tick.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct View {
    pub tick: u64,
    pub coin: [u8; 2],
    pub players: Vec<Player>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Player {
    pub name: String,
    pub cell: [u8; 2],
    pub steps: u32,
    pub coins: u32,
}

/// One room. The next build must be able to read what this one saves, or the room stays with this build until it ends.
#[derive(Default, Serialize, Deserialize)]
pub struct Match {
    tick: u64,
    coin: [u8; 2],
    /// By session, which stays the same when the room moves. Those who come when all seats are taken only watch.
    players: BTreeMap<u64, Player>,
}

impl Match {
    /// Makes a new match, or goes on with one that has come from another node.
    pub fn open(saved: Option<&[u8]>) -> Option<Self> {
        saved.map_or(Some(Self::default()), |saved| postcard::from_bytes(saved).ok())
    }

    pub fn tick(&mut self) -> View {
        self.tick += 1;
        View { tick: self.tick, coin: self.coin, players: self.players.values().cloned().collect() }
    }
}

impl Room for Match {
    fn enter(&mut self, session: Session, name: &[u8]) {
        if self.players.len() < SEATS {
            let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into_owned();
            self.players.insert(session.to_bits(), Player { name, ..Player::default() });
        }
    }

    fn receive(&mut self, session: Session, payload: &[u8]) {
        let Ok(Request::Step { towards }) = postcard::from_bytes(payload) else { return };
        let Some(player) = self.players.get_mut(&session.to_bits()) else { return };
        for (now, wanted) in player.cell.iter_mut().zip(towards) {
            *now = wanted.clamp(now.saturating_sub(1), (*now + 1).min(SIDE - 1));
        }
        player.steps = player.steps.wrapping_add(1);
        if player.cell == self.coin {
            player.coins = player.coins.wrapping_add(1);
            self.coin = [(self.coin[0] + 13) % SIDE, (self.coin[1] + 7) % SIDE];
        }
    }

    fn leave(&mut self, session: Session) {
        self.players.remove(&session.to_bits());
    }

    fn save(&self) -> Vec<u8> {
        encode(self)
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("these types can all be encoded")
}
