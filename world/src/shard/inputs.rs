//! The queue in which a player's inputs wait for their tick.
//!
//! Every input is applied once and in order, so the client's prediction is exact. When the next input is late the body
//! waits for it, which leaves the queue that much longer. So each client ends up with the jitter buffer that its link
//! needs.

use serde::{Deserialize, Serialize};

use crate::sim::{Input, Tick};
use crate::wire::InputRun;

const CAPACITY: u32 = 32;

/// How many inputs must have come before the first is applied: two packets' worth.
const INITIAL_BACKLOG: u32 = 6;

/// While more inputs than this are waiting, the body takes an extra step in each tick.
const MAX_BACKLOG: u32 = 20;

/// The body also takes one extra step after each window of this many ticks in which the queue never ran low.
const WINDOW_TICKS: u16 = 10 * Tick::RATE as u16;

/// After this many ticks with no input, the body moves on as if the player had let go of the controls.
const INPUT_TIMEOUT: u8 = 30;

/// The most skipped ticks that are made up for at once.
pub const MAX_CATCH_UP: i32 = 4;

#[derive(Serialize, Deserialize)]
pub struct InputQueue {
    /// A ring of inputs, indexed by their numbers.
    ring: [Input; CAPACITY as usize],
    /// The number of the last input that was applied.
    applied: u32,
    /// The number of the last input that has come.
    newest: u32,
    last_tick: Tick,
    /// The steps that the body has missed, and so may take later. No client gets more steps than there have been ticks.
    credit: u8,
    /// For how many ticks the body has been waiting for an input.
    starved_ticks: u8,
    /// The shortest that the queue has been in the current window.
    shortest_len: u8,
    /// The ticks of the current window so far.
    window_ticks: u16,
}

impl InputQueue {
    pub fn new(now: Tick) -> Self {
        Self {
            ring: Default::default(),
            applied: 0,
            newest: 0,
            last_tick: now,
            credit: 0,
            starved_ticks: 0,
            shortest_len: 0,
            window_ticks: 0,
        }
    }

    /// The number of the last input that was applied.
    pub fn last_applied(&self) -> u32 {
        self.applied
    }

    /// The last tick for which the body has taken its steps.
    pub fn last_tick(&self) -> Tick {
        self.last_tick
    }

    fn len(&self) -> u32 {
        self.newest.wrapping_sub(self.applied)
    }

    fn last_applied_input(&self) -> Input {
        self.ring[(self.applied % CAPACITY) as usize]
    }

    /// Queues the inputs of a packet that have not come before. The last input of `runs` has the number `newest`. Returns
    /// how many inputs are skipped.
    pub fn receive(&mut self, newest: u32, runs: &[InputRun]) -> u32 {
        let Ok(fresh @ 1..) = u32::try_from(newest.wrapping_sub(self.newest) as i32) else { return 0 };

        let latest_first = runs.iter().rev().flat_map(|run| std::iter::repeat_n(run.input, run.count.into()));
        let mut stored = 0;
        for input in latest_first.take(fresh.min(CAPACITY) as usize) {
            self.ring[(newest.wrapping_sub(stored) % CAPACITY) as usize] = input;
            stored += 1;
        }

        // Inputs that are lost for good, or that do not fit, are skipped. A snapshot will correct the client.
        let len = if stored < fresh { stored } else { (self.len() + fresh).min(CAPACITY) };
        let skipped = self.len() + fresh - len;
        self.applied = newest.wrapping_sub(len);
        self.newest = newest;
        skipped
    }

    /// Calls `step` with the number and the value of each input that is due by `now`.
    #[inline]
    pub fn take_due(&mut self, now: Tick, mut step: impl FnMut(u32, Input)) {
        let owed = now.since(self.last_tick).clamp(0, MAX_CATCH_UP) as u8;
        if owed == 0 {
            return;
        }
        self.last_tick = now;
        self.credit = self.credit.saturating_add(owed);

        let extra = u8::from(self.update_window());
        for _ in 0..self.credit.min(owed + extra) {
            let needed = if self.applied == 0 { INITIAL_BACKLOG } else { 1 };
            if self.len() >= needed {
                self.applied = self.applied.wrapping_add(1);
                self.credit -= 1;
                self.starved_ticks = 0;
                step(self.applied, self.last_applied_input());
            } else if self.starved_ticks < INPUT_TIMEOUT {
                self.starved_ticks += 1;
            } else if self.applied > 0 {
                let buttons = self.last_applied_input().buttons & Input::FLY;
                self.credit -= 1;
                step(self.applied, Input { buttons, ..Input::default() });
            }
        }
    }

    /// Adds a tick to the current window, and returns whether the queue is so long that an extra step is called for.
    #[inline]
    fn update_window(&mut self) -> bool {
        self.window_ticks += 1;
        self.shortest_len = self.shortest_len.min(self.len() as u8);

        let mut is_too_long = self.len() > MAX_BACKLOG;
        if self.window_ticks >= WINDOW_TICKS {
            is_too_long |= self.shortest_len > 1;
            self.window_ticks = 0;
            self.shortest_len = u8::MAX;
        }
        is_too_long
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_client_gets_more_steps_than_there_have_been_ticks() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let start = Tick(u32::MAX - 50);
            let mut inputs = InputQueue::new(start);
            let mut newest = 0_u32;
            let mut steps = 0;
            let max_jump = *random.choice(&[2, 10, u32::MAX]).unwrap();
            for ticks in 1..1000 {
                newest = newest.wrapping_add(random.u32(..=max_jump));
                inputs.receive(newest, &[InputRun { count: random.u8(..), input: Input::default() }]);
                inputs.take_due(start.plus(ticks), |_, _| steps += 1);
                assert!(steps <= ticks && inputs.len() <= CAPACITY, "seed {seed}");
            }
            assert!(steps > 500, "seed {seed}");
        }
    }
}
