//! What a player does in one tick.

use glam::DVec3;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// The push forward, left and up. On foot, the last does nothing.
    pub thrust: [i8; 3],
    /// The turn about the same three axes: roll right, pitch down and turn left. On foot, only the last does anything.
    pub turn: [i8; 3],
    pub buttons: u8,
}

impl Input {
    /// This button is held for as long as the player wants to fly.
    pub const FLY: u8 = 1;
    pub const JUMP: u8 = 2;
    pub const FIRE: u8 = 4;
    pub const INTERACT: u8 = 8;

    pub fn has(self, button: u8) -> bool {
        self.buttons & button != 0
    }

    /// Converts an input's axes to numbers from -1 to 1.
    pub fn stick(axes: [i8; 3]) -> DVec3 {
        DVec3::from_array(axes.map(|axis| f64::from(axis.max(-127)) / 127.0))
    }

    /// Converts numbers from -1 to 1 to an input's axes.
    pub fn axes(stick: DVec3) -> [i8; 3] {
        stick.to_array().map(|axis| (axis.clamp(-1.0, 1.0) * 127.0) as i8)
    }
}
