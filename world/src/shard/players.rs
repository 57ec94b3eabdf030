//! The table of a shard's players. A player's *seat* is its index in the table, and in the simulation's arrays.

use std::ops::{Index, IndexMut, Range};

use foldhash::HashMap;
use net64_node::Session;

use super::player::{Phase, Player};
use super::view::View;

/// The players, by seat. Indexing panics unless the seat is taken.
pub struct Players {
    seats: Vec<Option<Player>>,
    /// Each seat's view. They are kept apart because most passes over the players need none of these kilobytes.
    views: Vec<View>,
    free_seats: Vec<u32>,
    limit: usize,
    by_session: HashMap<Session, u32>,
    by_character: HashMap<u32, u32>,
    /// How many players are in [`Phase::Leaving`].
    leaving: u32,
}

impl Players {
    pub fn new(limit: usize) -> Self {
        Self {
            seats: Vec::with_capacity(limit),
            views: Vec::with_capacity(limit),
            free_seats: Vec::with_capacity(limit),
            limit,
            by_session: HashMap::default(),
            by_character: HashMap::default(),
            leaving: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.by_session.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= self.limit
    }

    /// Whether any player is in [`Phase::Leaving`].
    pub fn any_leaving(&self) -> bool {
        self.leaving > 0
    }

    pub fn seat_of(&self, session: Session) -> Option<u32> {
        self.by_session.get(&session).copied()
    }

    pub fn seat_of_character(&self, character: u32) -> Option<u32> {
        self.by_character.get(&character).copied()
    }

    /// Returns a range that includes every seat that is taken. It may include free ones too.
    pub fn seats(&self) -> Range<u32> {
        0..self.seats.len() as u32
    }

    pub fn get(&self, seat: u32) -> Option<&Player> {
        self.seats[seat as usize].as_ref()
    }

    pub fn get_mut(&mut self, seat: u32) -> Option<&mut Player> {
        self.seats[seat as usize].as_mut()
    }

    pub fn with_view(&mut self, seat: u32) -> Option<(&mut Player, &mut View)> {
        Some((self.seats[seat as usize].as_mut()?, &mut self.views[seat as usize]))
    }

    /// Returns every player, including those who are on offer to another shard.
    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Player> {
        self.seats.iter_mut().flatten()
    }

    /// Returns the players that this shard simulates, each with its seat.
    pub fn simulated(&self) -> impl Iterator<Item = (u32, &Player)> {
        let taken = (0..).zip(&self.seats).filter_map(|(seat, player)| Some((seat, player.as_ref()?)));
        taken.filter(|(_, player)| player.is_simulated())
    }

    /// Returns the players that this shard simulates, each with its seat, for changing them.
    pub fn simulated_mut(&mut self) -> impl Iterator<Item = (u32, &mut Player)> {
        let taken = (0..).zip(&mut self.seats).filter_map(|(seat, player)| Some((seat, player.as_mut()?)));
        taken.filter(|(_, player)| player.is_simulated())
    }

    pub fn set_phase(&mut self, seat: u32, phase: Phase) {
        let before = self[seat].replace_phase(phase);
        self.leaving += u32::from(phase == Phase::Leaving);
        self.leaving -= u32::from(before == Phase::Leaving);
    }

    /// Adds a player, and returns its seat.
    pub fn insert(&mut self, session: Session, mut player: Player, view: View) -> u32 {
        let seat = self.free_seats.pop().unwrap_or_else(|| self.add_seat());
        player.session = session;
        self.by_session.insert(session, seat);
        self.by_character.insert(player.character, seat);
        self.seats[seat as usize] = Some(player);
        self.views[seat as usize] = view;
        seat
    }

    fn add_seat(&mut self) -> u32 {
        self.seats.push(None);
        self.views.push(View::default());
        self.seats.len() as u32 - 1
    }

    pub fn remove(&mut self, seat: u32) -> Player {
        let player = self.seats[seat as usize].take().expect("the seat is taken");
        self.leaving -= u32::from(player.phase() == Phase::Leaving);
        self.by_session.remove(&player.session);
        self.by_character.remove(&player.character);
        self.free_seats.push(seat);
        player
    }
}

impl Index<u32> for Players {
    type Output = Player;

    fn index(&self, seat: u32) -> &Player {
        self.get(seat).expect("the seat is taken")
    }
}

impl IndexMut<u32> for Players {
    fn index_mut(&mut self, seat: u32) -> &mut Player {
        self.get_mut(seat).expect("the seat is taken")
    }
}
