//! Players who send numbered packets through several leases, to see how many stay on XDP and whether any is reordered.

use std::net::UdpSocket;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use net64_bench_kit::{Bound, Summary, Targets, print_table};
use net64_testbed::Network;

use super::join;
use crate::workloads::Bench;
use crate::workloads::trial::Trial;

const PLAYERS: usize = 200;
const TICK: Duration = Duration::from_micros(16_667);
/// How many packets every other player sends on each tick, back to back. Only such packets can overtake each other.
const BURST: u32 = 4;

struct Player {
    socket: UdpSocket,
    burst: u32,
    sent: u32,
    answered: u32,
    highest_answer: u32,
    reordered: u32,
}

impl Player {
    fn send_burst(&mut self) -> Result<()> {
        for _ in 0..self.burst {
            self.sent += 1;
            self.socket.send(&self.sent.to_ne_bytes())?;
        }
        Ok(())
    }

    fn read_answers(&mut self) {
        let mut bytes = [0; 4];
        while self.socket.recv(&mut bytes).is_ok() {
            let number = u32::from_ne_bytes(bytes);
            self.answered += 1;
            self.reordered += u32::from(number < self.highest_answer);
            self.highest_answer = self.highest_answer.max(number);
        }
    }
}

pub fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let time = bench.several_leases();
    println!("\n## {time:?} of {PLAYERS} steady players at 60 Hz, half of whom send {BURST} packets at a time");

    let trial = Trial::new(bench)?;
    let _router = trial.start_router("xdp", "")?;
    let _node = trial.start_net64("echo", "echoing")?;
    let network = trial.network();
    let players = network.client.namespace.run(|| play(network, time))?;

    let packets = trial.status()?.packets;
    let percent = |part: u64, whole: u64| Summary::of([100.0 * part as f64 / whole as f64]);
    let total = |count: fn(&Player) -> u32| Summary::of([players.iter().map(count).sum::<u32>().into()]);
    let received = percent(packets.received_by.xdp, packets.received);
    let sent = percent(packets.sent_by.xdp, packets.sent);
    let reordered = total(|player| player.reordered);
    let lost = total(|player| player.sent.saturating_sub(player.answered));

    let row = vec!["net64".to_owned(), received.to_string(), sent.to_string(), reordered.to_string(), lost.to_string()];
    print_table(&["server", "received by XDP, %", "sent by XDP, %", "out of order", "lost"], &[row]);
    targets.judge("steady: per cent received by XDP", &received, Bound::AtLeast(99.0));
    targets.judge("steady: per cent sent by XDP", &sent, Bound::AtLeast(99.0));
    targets.judge("steady: packets out of order", &reordered, Bound::AtMost(0.0));
    Ok(())
}

/// Has the players send for `time`, spread evenly over each tick.
fn play(network: &Network, time: Duration) -> Result<Vec<Player>> {
    let mut players = Vec::new();
    for number in 0..PLAYERS {
        let burst = if number % 2 == 0 { 1 } else { BURST };
        players.push(Player { socket: join(network)?, burst, sent: 0, answered: 0, highest_answer: 0, reordered: 0 });
    }

    let start = Instant::now();
    let turns = (time.div_duration_f64(TICK) * PLAYERS as f64) as u32;
    for turn in 0..turns {
        thread::sleep((TICK * turn / PLAYERS as u32).saturating_sub(start.elapsed()));
        let player = &mut players[turn as usize % PLAYERS];
        player.read_answers();
        player.send_burst()?;
    }

    // The last replies may still be on their way.
    thread::sleep(Duration::from_millis(500));
    for player in &mut players {
        player.read_answers();
    }
    Ok(players)
}
