//! The game that every contender plays: sleep until the tick, read all input, and send each player a snapshot.
//!
//! Sleeping through the input is the cheapest way to run on a socket, since the kernel then never has to wake the
//! server. One contender reads its input as that comes instead. A packet names its player, so no server pays for looking
//! up an address.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::{READY, Transport};
use crate::clients::Probe;

pub const SNAPSHOT_BYTES: usize = 400;

/// A player who sends nothing gets this many snapshots, so that a turn's traffic ends with its input.
const SNAPSHOTS_AFTER_INPUT: u32 = 2;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct GameRules {
    pub players: u32,
    pub ticks_per_second: u32,
}

impl GameRules {
    pub fn period(self) -> Duration {
        Duration::from_secs(1) / self.ticks_per_second
    }
}

#[derive(Clone, Copy)]
struct Player<Peer> {
    peer: Peer,
    /// The input that the next snapshot answers.
    unanswered: Probe,
    snapshots_left: u32,
}

/// Plays the game over `transport`, until that fails.
pub(super) fn play<T: Transport>(rules: GameRules, phase: Duration, mut transport: T) -> Result<Infallible> {
    let mut players: Vec<Option<Player<T::Peer>>> = vec![None; rules.players as usize];
    println!("{READY}");
    loop {
        let tick = next_tick(rules.period(), phase);
        loop {
            let is_early = transport.wait_for_input(tick)?;
            transport.drain(|peer, payload| note_input(&mut players, peer, payload))?;
            if !is_early {
                break;
            }
        }

        for player in players.iter_mut().flatten().filter(|player| player.snapshots_left > 0) {
            player.snapshots_left -= 1;
            let answer = std::mem::take(&mut player.unanswered);
            transport.send(player.peer, |snapshot| write_snapshot(snapshot, answer))?;
        }
        transport.flush()?;
    }
}

#[inline]
fn note_input<Peer: Copy>(players: &mut [Option<Player<Peer>>], peer: Peer, payload: &[u8]) {
    let Some(input) = read_probe(payload) else { return };
    let Some(slot) = players.get_mut(input.player as usize) else { return };
    // One snapshot answers all of a tick's inputs, and carries the time of the oldest.
    let unanswered = match slot.map(|player| player.unanswered) {
        Some(earlier @ Probe { requests: 1.., .. }) => Probe { requests: earlier.requests + 1, ..earlier },
        _ => input,
    };
    *slot = Some(Player { peer, unanswered, snapshots_left: SNAPSHOTS_AFTER_INPUT });
}

/// The time by the clock that all of a host's processes share.
pub(super) fn clock() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// The time of the next tick, by [`clock`], so that the servers keep their phases. A tick that was missed is skipped.
fn next_tick(period: Duration, phase: Duration) -> Instant {
    let into_period = (clock() + period - phase).as_nanos() % period.as_nanos();
    Instant::now() + (period - Duration::from_nanos(into_period as u64))
}

pub(super) fn read_probe(payload: &[u8]) -> Option<Probe> {
    let (due, rest) = payload.split_first_chunk()?;
    let (requests, rest) = rest.split_first_chunk()?;
    let player = u32::from_ne_bytes(*rest.first_chunk()?);
    Some(Probe { due: u64::from_ne_bytes(*due), requests: u32::from_ne_bytes(*requests), player })
}

fn write_snapshot(snapshot: &mut [u8], answer: Probe) {
    let (probe, state) = snapshot.split_at_mut(size_of::<Probe>());
    probe.copy_from_slice(&answer.to_bytes());
    state.fill(answer.player as u8);
}
