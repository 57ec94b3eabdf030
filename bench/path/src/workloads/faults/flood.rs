//! A flood from a million forged addresses, beside players who are in and players who want to join.
//!
//! The forged addresses are the clients' host's own. On veth the server's XDP program and its kernel's receive path run
//! on the sender's core, as they would on the core of a NIC's interrupt, so neither is charged to the server.

use std::net::UdpSocket;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use net64_bench_kit::{Bound, Summary, Targets, print_table};
use net64_testbed::{Network, Process};

use super::{JOIN, connect, join};
use crate::interfaces::transmit_drops;
use crate::servers::Program;
use crate::workloads::Bench;
use crate::workloads::flooder::{Flooder, SOURCES};
use crate::workloads::trial::Trial;

const PLAYERS: usize = 200;
/// The packets a second of all players together.
const PLAYER_RATE: u32 = 30 * PLAYERS as u32;
/// How often a new player comes, and how often it tries again.
const JOIN_INTERVAL: Duration = Duration::from_millis(100);

/// One flood of Net64.
struct Case {
    name: &'static str,
    backend: &'static str,
    /// Whether the node accepts every first packet, and so the flood's flows too.
    accepts_all: bool,
    sources: u32,
}

const CASES: [Case; 4] = [
    Case { name: "xdp", backend: "xdp", accepts_all: false, sources: SOURCES },
    Case { name: "xdp, accepting all", backend: "xdp", accepts_all: true, sources: SOURCES },
    Case { name: "xdp, one accepted source", backend: "xdp", accepts_all: true, sources: 1 },
    Case { name: "socket", backend: "socket", accepts_all: false, sources: SOURCES },
];

/// What the clients' host saw of one flood.
#[derive(Default)]
struct Outcome {
    flood_packets: u32,
    /// How many packets the players sent, and how many of those were answered.
    sent: u32,
    answered: u32,
    /// How many packets the link dropped, of the players' in either direction and of the replies to the flood.
    link_drops: u64,
    /// The milliseconds that each new player took to join, which are infinite for one who never got in.
    join_times: Vec<f64>,
    /// The megabytes by which the server grew after the first quarter of the flood.
    growth: f64,
}

impl Outcome {
    fn loss_percent(&self) -> Summary {
        Summary::of([100.0 * f64::from(self.sent - self.answered) / f64::from(self.sent)])
    }

    fn joined(&self) -> usize {
        self.join_times.iter().filter(|time| time.is_finite()).count()
    }

    fn row(&self, server: String, time: Duration) -> Vec<String> {
        vec![
            server,
            format!("{:.0}", f64::from(self.flood_packets) / time.as_secs_f64()),
            self.loss_percent().to_string(),
            self.link_drops.to_string(),
            format!("{} of {}", self.joined(), self.join_times.len()),
            Summary::of(self.join_times.iter().copied()).to_string(),
            Summary::of([self.growth]).to_string(),
        ]
    }
}

pub fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let time = bench.several_leases();
    println!("\n## {time:?} of flood from {SOURCES} sources, beside {PLAYERS} players at 30 Hz");

    let mut rows = Vec::new();
    for case in &CASES {
        let outcome = flood_net64(bench, case, time, targets)?;
        rows.push(outcome.row(format!("net64, {}", case.name), time));
    }
    let outcome = flood_plain_socket(bench, time, targets)?;
    rows.push(outcome.row("recvfrom".to_owned(), time));

    let header = ["server", "flood a second", "players' loss, %", "link drops", "joined", "ms to join", "growth, MB"];
    print_table(&header, &rows);
    Ok(())
}

fn flood_net64(bench: &Bench<'_>, case: &Case, time: Duration, targets: &mut Targets) -> Result<Outcome> {
    let Case { name, backend, accepts_all, sources } = *case;
    let trial = Trial::new(bench)?;
    let router = trial.start_router(backend, "")?;
    let _node = trial.start_net64(if accepts_all { "echo" } else { "echo --accept-prefix join" }, "echoing")?;
    let outcome = flood(trial.network(), &router, sources, time)?;

    let status = trial.status()?;
    let drops = status.drops.iter().filter(|&(_, &count)| count > 0);
    let drops: Vec<String> = drops.map(|(reason, count)| format!("{count} {reason}")).collect();
    println!("{name} dropped: {}", drops.join(", "));

    if backend == "xdp" {
        let mut judge = |what: &str, figure: Summary, most: f64| {
            targets.judge(&format!("flood: {what}, {name}"), &figure, Bound::AtMost(most));
        };
        judge("per cent of players' packets lost", outcome.loss_percent(), 0.1);
        judge("MB of growth after its first quarter", Summary::of([outcome.growth]), 1.0);
        if !accepts_all {
            let evicted = (PLAYERS + outcome.joined()).saturating_sub(status.sessions.accepted as usize);
            judge("players evicted", Summary::of([evicted as f64]), 0.0);
        }
    }
    Ok(outcome)
}

/// Floods a plain socket server. Its target is a least loss, which shows that the flood is strong enough to matter.
fn flood_plain_socket(bench: &Bench<'_>, time: Duration, targets: &mut Targets) -> Result<Outcome> {
    let trial = Trial::new(bench)?;
    let server = trial.start_server(Program::Recvfrom)?;
    let outcome = flood(trial.network(), &server, SOURCES, time)?;
    targets.judge("flood: per cent lost by the plain socket server", &outcome.loss_percent(), Bound::AtLeast(5.0));
    Ok(outcome)
}

/// Floods the server for `time`, and watches the memory of its process `watched`.
fn flood(network: &Network, watched: &Process, sources: u32, time: Duration) -> Result<Outcome> {
    network.client.namespace.run(|| send_traffic(network, watched, sources, time))
}

/// Sends the flood, the players' packets and the new players' requests, all from one thread on the clients' host.
fn send_traffic(network: &Network, watched: &Process, sources: u32, time: Duration) -> Result<Outcome> {
    let players: Vec<UdpSocket> = (0..PLAYERS).map(|_| join(network)).collect::<Result<_>>()?;
    let mut flooder = Flooder::new(network, sources)?;
    let mut new_players = NewPlayers::default();
    let mut outcome = Outcome::default();
    let mut memory_at_first_quarter = None;

    let start = Instant::now();
    let mut next_join_check = Duration::ZERO;
    loop {
        let now = start.elapsed();
        if now >= time {
            break;
        }

        outcome.flood_packets += flooder.keep_up(now, outcome.flood_packets);
        while f64::from(outcome.sent) < now.as_secs_f64() * f64::from(PLAYER_RATE) {
            let player = &players[outcome.sent as usize % PLAYERS];
            outcome.answered += drain(player);
            player.send(&[0; 64])?;
            outcome.sent += 1;
        }

        if now >= next_join_check {
            next_join_check = now + JOIN_INTERVAL / 20;
            // New players come in the second quarter, when the flood has filled all that it can. They have the rest of the
            // time to get in.
            if now >= time / 4 + JOIN_INTERVAL * new_players.arrived() && now < time / 2 {
                if memory_at_first_quarter.is_none() {
                    memory_at_first_quarter = Some(resident_megabytes(watched));
                }
                new_players.add(connect(network)?, now)?;
            }
            new_players.poll(now);
        }
    }

    let memory_at_end = resident_megabytes(watched);
    let memory_before = memory_at_first_quarter.context("the flood is too short: raise --rounds or --round-ms")?;
    outcome.growth = memory_at_end - memory_before;
    outcome.join_times = new_players.join_times();

    // The last replies may still be on their way.
    thread::sleep(Duration::from_millis(500));
    outcome.answered += players.iter().map(drain).sum::<u32>();

    let Network { server, client } = network;
    let all_drops = transmit_drops(&client.iface)? + server.namespace.run(|| transmit_drops(&server.iface))?;
    outcome.link_drops = all_drops.saturating_sub(flooder.dropped());
    Ok(outcome)
}

/// The players who try to join during the flood. Times count from the start of the flood.
#[derive(Default)]
struct NewPlayers {
    waiting: Vec<WaitingPlayer>,
    /// The milliseconds that each player who is in took to join.
    joined: Vec<f64>,
    /// The sockets of those players, which stay open so that no later player gets the same port and session.
    sockets: Vec<UdpSocket>,
}

struct WaitingPlayer {
    socket: UdpSocket,
    first_try: Duration,
    tries: u32,
}

impl NewPlayers {
    /// How many have come so far, whether or not they are in.
    fn arrived(&self) -> u32 {
        (self.waiting.len() + self.joined.len()) as u32
    }

    fn add(&mut self, socket: UdpSocket, now: Duration) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        self.waiting.push(WaitingPlayer { socket, first_try: now, tries: 0 });
        Ok(())
    }

    /// Notes who has been answered, and has the others try again if that is due.
    fn poll(&mut self, now: Duration) {
        let got_in = self.waiting.extract_if(.., |player| {
            let is_in = drain(&player.socket) > 0;
            if is_in {
                self.joined.push(1e3 * (now - player.first_try).as_secs_f64());
            } else if now >= player.first_try + JOIN_INTERVAL * player.tries {
                _ = player.socket.send(JOIN);
                player.tries += 1;
            }
            is_in
        });
        self.sockets.extend(got_in.map(|player| player.socket));
    }

    /// The milliseconds that each player took to join, which are infinite for one who is still waiting.
    fn join_times(&self) -> Vec<f64> {
        let never = self.waiting.iter().map(|_| f64::INFINITY);
        self.joined.iter().copied().chain(never).collect()
    }
}

/// Reads all the datagrams that are waiting, and returns how many there were.
fn drain(socket: &UdpSocket) -> u32 {
    let mut count = 0;
    while socket.recv(&mut [0; 64]).is_ok() {
        count += 1;
    }
    count
}

/// The resident memory of a process. It is not a number if the kernel does not say, which misses the target.
fn resident_megabytes(process: &Process) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
    kibibytes.and_then(|text| text.parse::<f64>().ok()).map_or(f64::NAN, |kibibytes| kibibytes * 1024e-6)
}
