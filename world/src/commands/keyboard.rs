//! Turning key presses into a player's inputs and commands, for `net64-world play`.

use net64_world::client::Client;
use net64_world::sim::{Input, ItemId, Kind};
use net64_world::wire::{Command, REACH};
use ratatui::crossterm::event::KeyCode;

pub const KEYS_ON_FOOT: &str = "w/s speed  a/d turn  space jump  f fly  x fire  p place  e pick up";
pub const KEYS_IN_FLIGHT: &str = "w/s speed  a/d turn  i/k pitch  j/l roll  r/v rise  f land  x fire";

/// A terminal does not say when a key is let go, so each press holds its control for this many ticks.
const HOLD_TICKS: u8 = 9;

/// A control that a key press pushes all the way for a while.
#[derive(Default)]
struct Axis {
    /// Either 1 or -1.
    direction: i8,
    ticks_left: u8,
}

impl Axis {
    fn held(direction: i8) -> Self {
        Self { direction, ticks_left: HOLD_TICKS }
    }

    /// Returns the control's position for the next tick.
    fn tick(&mut self) -> i8 {
        self.ticks_left = self.ticks_left.saturating_sub(1);
        if self.ticks_left > 0 { self.direction * 127 } else { 0 }
    }
}

#[derive(Default)]
pub struct Keyboard {
    /// The forward thrust, from -1 to 2 in halves of full thrust. It stays as it is set.
    throttle: i8,
    is_flying: bool,
    roll: Axis,
    pitch: Axis,
    turn: Axis,
    rise: Axis,
    /// The buttons that were pressed since the last tick.
    buttons: u8,
    /// The item that was placed last. It stays in the inventory until the shard has answered.
    last_placed: Option<ItemId>,
}

impl Keyboard {
    pub fn new(is_flying: bool) -> Self {
        Self { is_flying, ..Self::default() }
    }

    pub fn press(&mut self, key: KeyCode, client: &mut Client) {
        match key {
            KeyCode::Char('w') | KeyCode::Up => self.throttle = (self.throttle + 1).min(2),
            KeyCode::Char('s') | KeyCode::Down => self.throttle = (self.throttle - 1).max(-1),
            KeyCode::Char('j') => self.roll = Axis::held(-1),
            KeyCode::Char('l') => self.roll = Axis::held(1),
            KeyCode::Char('i') => self.pitch = Axis::held(-1),
            KeyCode::Char('k') => self.pitch = Axis::held(1),
            KeyCode::Char('a') | KeyCode::Left => self.turn = Axis::held(1),
            KeyCode::Char('d') | KeyCode::Right => self.turn = Axis::held(-1),
            KeyCode::Char('r') => self.rise = Axis::held(1),
            KeyCode::Char('v') => self.rise = Axis::held(-1),
            KeyCode::Char('f') => {
                self.is_flying = !self.is_flying;
                // This lifts a new flyer clear of the ground.
                self.rise = Axis { direction: 1, ticks_left: 4 * HOLD_TICKS };
            }
            KeyCode::Char(' ') => self.buttons |= Input::JUMP,
            KeyCode::Char('x') | KeyCode::Enter => self.buttons |= Input::FIRE,
            KeyCode::Char('p') => {
                self.last_placed = self.next_to_place(&client.connection.inventory);
                if let Some(item) = self.last_placed {
                    self.send(Command::Place(item), client);
                }
            }
            KeyCode::Char('e') => {
                if let Some(item) = nearest_item(client) {
                    self.send(Command::PickUp(item), client);
                }
            }
            _ => {}
        }
    }

    /// Returns the last item of the inventory, or the one before an item whose placing has not been answered yet.
    fn next_to_place(&self, inventory: &[ItemId]) -> Option<ItemId> {
        match inventory.iter().position(|&item| Some(item) == self.last_placed) {
            Some(index @ 1..) => Some(inventory[index - 1]),
            _ => inventory.last().copied(),
        }
    }

    fn send(&mut self, command: Command, client: &mut Client) {
        if client.connection.command(command) {
            self.buttons |= Input::INTERACT;
        }
    }

    /// Returns the input for the next tick.
    pub fn tick(&mut self) -> Input {
        let mut buttons = std::mem::take(&mut self.buttons);
        if self.is_flying {
            buttons |= Input::FLY;
        }
        Input {
            thrust: [self.throttle * 63, 0, self.rise.tick()],
            turn: [self.roll.tick(), self.pitch.tick(), self.turn.tick()],
            buttons,
        }
    }
}

/// Returns the nearest item that is within the player's reach.
fn nearest_item(client: &Client) -> Option<ItemId> {
    let position = client.body()?.position();
    let items = client.others().filter(|(id, _)| id.kind() == Kind::Item);
    let (id, distance) =
        items.map(|(id, pose)| (id, pose.position.distance(position))).min_by(|a, b| a.1.total_cmp(&b.1))?;
    (distance < REACH).then_some(ItemId(id.number()))
}
