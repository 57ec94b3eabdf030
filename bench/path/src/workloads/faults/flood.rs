//! A flood from a million forged addresses, beside players who are in and players who want to join.
//!
//! The forged addresses are the clients' host's own. On veth the server's XDP program and its kernel's receive path run
//! on the sender's core, as they would on the core of a NIC's interrupt, so neither is charged to the server.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use net64_abi::packet::{FRAME_BYTES, Span};
use net64_attach::umem::Umem;
use net64_bench_kit::{Bound, Summary, Targets, print_table};
use net64_testbed::{Network, Process};
use net64_userspace::interface::Interface;
use net64_userspace::xdp::{BindMode, Socket};

use super::{BACKENDS, Bench, Stage};
use crate::clients::{SERVER_PORT, sum};
use crate::link::{self, transmit_drops};
use crate::servers::Program;

const SOURCES: u32 = 1_000_000;
const FIRST_SOURCE: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const FORGED: &str = "10.0.0.0/12";
/// Packets a second, if the clients' core can.
const FLOOD_RATE: u32 = 400_000;
const BURST: u32 = 64;

const PLAYERS: usize = 200;
const PLAYER_RATE: u32 = 30 * PLAYERS as u32;
/// How often a new player comes, and how often it tries again.
const JOIN_PAUSE: Duration = Duration::from_millis(100);
const JOIN: &[u8] = b"join";

#[derive(Default)]
struct Outcome {
    flood: u32,
    sent: u32,
    answered: u32,
    /// Of the players' packets, either way, and of the replies to the flood.
    link_drops: u64,
    /// Milliseconds. Infinite for one who never got in.
    joins: Vec<f64>,
}

pub fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let time = bench.run.round_time * bench.run.rounds * 4;
    println!("\n## {time:?} of flood from {SOURCES} sources, beside {PLAYERS} players at 30 Hz");
    let mut rows = Vec::new();
    for backend in BACKENDS.map(Some).into_iter().chain([None]) {
        let stage = Stage::new(bench)?;
        let processes = match backend {
            Some(backend) => vec![stage.router(backend, "")?, stage.net64("echo --accept-prefix join", "echoing")?],
            None => vec![stage.server(Program::Recvfrom)?],
        };
        let mut memory = Vec::new();
        let outcome = stage.network.client.namespace.run(|| {
            play(&stage.network, time, || memory.push(resident_megabytes(&processes[0]).unwrap_or(f64::NAN)))
        })?;
        let loss = Summary::of([100.0 * f64::from(outcome.sent - outcome.answered) / f64::from(outcome.sent)]);
        let (joins, growth) = (Summary::of(outcome.joins.iter().copied()), Summary::of([memory[1] - memory[0]]));
        let joined = outcome.joins.iter().filter(|time| time.is_finite()).count();
        if let Some(backend) = backend {
            let drops = stage.status()?.drops.into_iter().filter(|&(_, count)| count > 0);
            println!(
                "{backend} dropped: {}",
                Vec::from_iter(drops.map(|(why, count)| format!("{count} {why}"))).join(", ")
            );
        }
        if backend == Some("xdp") {
            let closed = (PLAYERS + joined).saturating_sub(stage.status()?.sessions.accepted as usize);
            targets.judge("flood: per cent of players' packets lost, xdp", &loss, Bound::AtMost(0.1));
            targets.judge("flood: players evicted, xdp", &Summary::of([closed as f64]), Bound::AtMost(0.0));
            targets.judge("flood: MB of growth after its first quarter, xdp", &growth, Bound::AtMost(1.0));
        } else if backend.is_none() {
            targets.judge("flood: per cent lost by the plain socket server", &loss, Bound::AtLeast(5.0));
        }
        rows.push(vec![
            backend.map_or("recvfrom".to_owned(), |backend| format!("net64, {backend}")),
            format!("{:.0}", f64::from(outcome.flood) / time.as_secs_f64()),
            loss.to_string(),
            outcome.link_drops.to_string(),
            format!("{joined} of {}", outcome.joins.len()),
            joins.to_string(),
            growth.to_string(),
        ]);
    }
    let header = ["server", "flood a second", "players' loss, %", "link drops", "joined", "ms to join", "growth, MB"];
    print_table(&header, &rows);
    Ok(())
}

fn resident_megabytes(process: &Process) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).ok()?;
    Some(
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"))?.parse::<f64>().ok()?
            * 1024e-6,
    )
}

/// Runs on the clients' host. `sample` is called a quarter of the way through, and at the end.
fn play(network: &Network, time: Duration, mut sample: impl FnMut()) -> Result<Outcome> {
    let Network { server, client } = network;
    link::run(&client.namespace, "ip", &format!("route add local {FORGED} dev lo"))?;
    link::run(&server.namespace, "ip", &format!("route add {FORGED} via {}", client.ipv4))?;
    // So that the replies to the flood cost the clients' core as little as they can.
    link::run(&client.namespace, "nft", "add table t ; add chain t c { type filter hook prerouting priority -400 ; }")?;
    link::run(&client.namespace, "nft", &format!("add rule t c ip daddr {FORGED} drop"))?;
    let connect =
        || UdpSocket::bind((client.ipv4, 0)).and_then(|it| it.connect((server.ipv4, SERVER_PORT)).map(|()| it));
    let join = || {
        let socket = connect()?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        socket.send(JOIN).and_then(|_| socket.recv(&mut [0; 8])).context("a player could not join before the flood")?;
        socket.set_nonblocking(true)?;
        Ok(socket)
    };
    let players: Vec<UdpSocket> = (0..PLAYERS).map(|_| join()).collect::<Result<_>>()?;
    let hear = |socket: &UdpSocket| std::iter::from_fn(|| socket.recv(&mut [0; 64]).ok()).count() as u32;

    let (mut flooder, mut outcome) = (Flooder::new(network)?, Outcome::default());
    // Each has its socket, when it first tried, and how often it has.
    let (mut joiners, mut arrivals, mut has_sampled) = (Vec::<(UdpSocket, Duration, u32)>::new(), 0, false);
    let (start, mut next_look) = (Instant::now(), Duration::ZERO);
    while let Some(now) = Some(start.elapsed()).filter(|&now| now < time) {
        if f64::from(outcome.flood) < now.as_secs_f64() * f64::from(FLOOD_RATE) {
            outcome.flood += flooder.burst();
        }
        while f64::from(outcome.sent) < now.as_secs_f64() * f64::from(PLAYER_RATE) {
            let player = &players[outcome.sent as usize % PLAYERS];
            outcome.answered += hear(player);
            player.send(&[0; 64])?;
            outcome.sent += 1;
        }
        if now < next_look {
            continue;
        }
        next_look = now + JOIN_PAUSE / 20;
        // They come in the second quarter, when the flood has filled all that it can, and have the rest to get in.
        if now >= time / 4 + JOIN_PAUSE * arrivals && now < time / 2 {
            if !std::mem::replace(&mut has_sampled, true) {
                sample();
            }
            joiners.push((connect()?, now, 0));
            joiners.last().map(|(socket, ..)| socket.set_nonblocking(true)).transpose()?;
            arrivals += 1;
        }
        joiners.retain_mut(|(socket, first, tries)| {
            let is_in = hear(socket) > 0;
            if is_in {
                outcome.joins.push(1e3 * (now - *first).as_secs_f64());
            } else if now >= *first + JOIN_PAUSE * *tries {
                _ = socket.send(JOIN);
                *tries += 1;
            }
            !is_in
        });
    }
    sample();
    outcome.joins.extend(joiners.iter().map(|_| f64::INFINITY));
    ensure!(has_sampled, "the flood is too short: raise --rounds or --round-ms");
    std::thread::sleep(Duration::from_millis(500));
    outcome.answered += players.iter().map(hear).sum::<u32>();
    let all_drops = transmit_drops(&client.iface)? + server.namespace.run(|| transmit_drops(&server.iface))?;
    outcome.link_drops = all_drops.saturating_sub(flooder.dropped);
    Ok(outcome)
}

struct Flooder {
    socket: Socket,
    umem: Umem,
    free: Vec<u32>,
    frame: Vec<u8>,
    sent: u32,
    dropped: u64,
}

impl Flooder {
    fn new(Network { server, client }: &Network) -> Result<Self> {
        let umem = Umem::new(4 * BURST * FRAME_BYTES, 0, 0)?;
        let mut socket = Socket::with_umem(&umem, FRAME_BYTES, false)?;
        socket.bind(Interface::by_name(&client.iface)?.index, 0, BindMode::Copy)?;
        let ip = [0x45, 0, 0, 20 + 8 + 64, 0, 0, 0, 0, 64, 17, 0, 0, 0, 0, 0, 0];
        let udp = [40_000, SERVER_PORT, 8 + 64, 0].map(u16::to_be_bytes);
        let frame = [&server.mac[..], &client.mac, &[8, 0], &ip, &server.ipv4.octets(), udp.as_flattened(), &[0; 64]];
        let free = (0..4 * BURST).map(|n| n * FRAME_BYTES).collect();
        Ok(Self { socket, umem, free, frame: frame.concat(), sent: 0, dropped: 0 })
    }

    /// Returns how many packets the link took.
    fn burst(&mut self) -> u32 {
        self.socket.transmitter.reap(|frame| self.free.push(frame));
        let count = BURST.min(self.free.len() as u32);
        for offset in self.free.drain(..count as usize) {
            self.frame[24..26].fill(0);
            self.frame[26..30].copy_from_slice(&(FIRST_SOURCE.to_bits() + self.sent % SOURCES).to_be_bytes());
            let checksum = !sum(&self.frame[14..34]);
            self.frame[24..26].copy_from_slice(&checksum.to_be_bytes());
            self.umem.memory().write_bytes(offset, &self.frame);
            self.socket.transmitter.submit(&[Span { offset, len: self.frame.len() as u32 }]);
            self.sent += 1;
        }
        let dropped = self.socket.transmitter.kick();
        self.dropped += u64::from(dropped);
        count.saturating_sub(dropped)
    }
}
