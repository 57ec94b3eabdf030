//! Full Teeworlds servers, whose players are scripted. Most of such a server's time goes on the game, whatever the way.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_bench_kit::{Summary, print_table};
use net64_testbed::games;
use rustix::process::Signal;

use super::host::{Host, Way};
use super::tee::Tee;
use crate::clients::SERVER_PORT;
use crate::workloads::Bench;

const MATCHES: u16 = 16;
/// The most players that Teeworlds has in a match.
const PLAYERS: u16 = 16;
/// The game's tick. Each player sends one input in each.
const TICK: Duration = Duration::from_millis(20);
const TURN: Duration = Duration::from_secs(1);
/// A turn begins with this much play that is not measured, in which the servers catch up on the ticks that they missed.
const LEAD_IN: Duration = Duration::from_millis(400);
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
const CLIENT_POLL: Duration = Duration::from_micros(50);

/// The servers of one way, and their players.
struct Matches<'a> {
    tees: Vec<Tee>,
    host: Host<'a>,
}

struct Turn {
    percent_of_core: f64,
    /// How many snapshots a player got in a second, on average.
    snapshot_rate: f64,
}

pub fn run(bench: &Bench<'_>) -> Result<()> {
    println!("\n## teeworlds: {MATCHES} x {PLAYERS} scripted players, with an input every {TICK:?}");
    let mut both = Way::BOTH.into_iter().map(|way| Matches::start(bench, way)).collect::<Result<Vec<_>>>()?;
    let turns = bench.run.interleave(&mut both, Matches::take_turn)?;

    let mut rows = Vec::new();
    for (Matches { host, .. }, turns) in both.iter().zip(&turns) {
        host.signal(Signal::CONT);
        rows.push(vec![
            host.way.name().to_owned(),
            Summary::by(turns, |turn| turn.percent_of_core).to_string(),
            Summary::by(turns, |turn| turn.snapshot_rate).to_string(),
            host.share_on_xdp()?,
        ]);
    }
    print_table(&["server", "per cent of a core", "snapshots a second", "on XDP"], &rows);
    println!("CPU, net64 exec over socket: {}", Summary::ratio(&turns[0], &turns[1], |turn| turn.percent_of_core));
    Ok(())
}

impl<'a> Matches<'a> {
    /// Starts the servers, has every player join, and stops the servers until their first turn.
    fn start(bench: &'a Bench<'a>, way: Way) -> Result<Self> {
        let settings = format!(
            "sv_map dm2; sv_scorelimit 0; sv_max_clients {PLAYERS}; sv_max_clients_per_ip {PLAYERS}; sv_player_slots {PLAYERS}"
        );
        let command = |port| games::teeworlds_server("teeworlds-server", port, &settings);
        let host = Host::start(bench, way, SERVER_PORT..=SERVER_PORT + MATCHES - 1, command, "server name is")?;
        host.clients_napi.poll_every(CLIENT_POLL)?;

        let network = host.trial.network();
        let join = |number: u16| Tee::new((network.server.ipv4, SERVER_PORT + number % MATCHES).into(), number.into());
        let tees = network.client.namespace.run(|| (0..MATCHES * PLAYERS).map(join).collect::<Result<_>>())?;
        let mut matches = Self { tees, host };

        let start = Instant::now();
        while matches.tees.iter().any(|tee| tee.snapshots == 0) {
            ensure!(start.elapsed() < JOIN_TIMEOUT, "a player could not join:\n{}", matches.host.servers[0].output());
            matches.play(TICK)?;
        }
        matches.host.wait_until_served()?;
        matches.host.signal(Signal::STOP);
        Ok(matches)
    }

    fn take_turn(&mut self) -> Result<Turn> {
        self.host.signal(Signal::CONT);
        self.play(LEAD_IN)?;

        let snapshots = |tees: &[Tee]| tees.iter().map(|tee| tee.snapshots).sum::<u64>();
        let snapshots_before = snapshots(&self.tees);
        let cpu_before = self.host.cpu_time()?;
        let time = self.play(TURN)?;
        let cpu = self.host.cpu_time()? - cpu_before;
        self.host.signal(Signal::STOP);

        let each = (snapshots(&self.tees) - snapshots_before) as f64 / self.tees.len() as f64;
        Ok(Turn { percent_of_core: 100.0 * cpu.div_duration_f64(time), snapshot_rate: each / time.as_secs_f64() })
    }

    /// Has the players play for about so long, and returns how long it took. Their inputs are spread evenly over each tick.
    fn play(&mut self, time: Duration) -> Result<Duration> {
        let start = Instant::now();
        let gap = TICK / self.tees.len() as u32;
        for step in 0..time.div_duration_f64(gap) as u32 {
            thread::sleep((gap * step).saturating_sub(start.elapsed()));
            let next = step as usize % self.tees.len();
            self.tees[next].step()?;
        }
        Ok(start.elapsed())
    }
}
