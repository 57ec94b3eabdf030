//! A bot that runs for the coin. It has no socket of its own, so that a test can put it on a simulated wire.

use crate::game::{Request, View, encode};

/// A bot that has seen nothing for so many ticks joins again, as after the crash of its node.
const PATIENCE: u32 = 30;

pub struct Bot {
    room: String,
    name: String,
    /// The newest view that has come.
    pub view: Option<View>,
    pub steps_sent: u32,
    silent_ticks: u32,
}

impl Bot {
    pub fn new(room: &str, name: &str) -> Self {
        Self { room: room.to_owned(), name: name.to_owned(), view: None, steps_sent: 0, silent_ticks: 0 }
    }

    /// Takes in a datagram from the server, and returns one to send back at once.
    pub fn receive(&mut self, datagram: &[u8]) -> Option<[u8; 16]> {
        if let Some(answer) = net64_node::answer_challenge(datagram) {
            return Some(answer);
        }
        let view: View = postcard::from_bytes(datagram).ok()?;
        if self.view.as_ref().is_none_or(|last| view.tick > last.tick) {
            (self.view, self.silent_ticks) = (Some(view), 0);
        }
        None
    }

    /// Returns this tick's datagram.
    pub fn tick(&mut self) -> Vec<u8> {
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        self.view.take_if(|_| self.silent_ticks > PATIENCE);
        let Some(view) = &self.view else { return encode(&Request::Join { room: &self.room, name: &self.name }) };
        self.steps_sent = self.steps_sent.wrapping_add(1);
        encode(&Request::Step { towards: view.coin })
    }
}
