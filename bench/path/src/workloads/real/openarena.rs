//! OpenArena's own client in a match, during a flood from a million forged addresses.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_bench_kit::{Bound, Summary, Targets, print_table};
use net64_testbed::games::{self, PASSWORD, quake_request};
use net64_testbed::{Network, Process, wait_until};

use super::host::{Host, Way};
use crate::clients::SERVER_PORT;
use crate::workloads::Bench;
use crate::workloads::flooder::{Flooder, SOURCES};

/// The packets a second that the client sends, and that the server sends to it.
const CLIENT_RATE: f64 = 30.0;
const SERVER_RATE: f64 = 20.0;

/// How long the client plays before the flood. A player must have been in for a while to be safe from one.
const PLAY_BEFORE: Duration = Duration::from_secs(3);

/// How often a question is put, by a server browser and by an administrator in turn. The game allows an address one a second.
const QUESTION_INTERVAL: Duration = Duration::from_millis(1100);

/// How often a question is repeated, until it is answered or the next is due.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Outcome {
    flood_packets: u32,
    /// How many packets the server missed of the client's, and the client of the server's, as each of them reported.
    lost_in: u32,
    lost_out: u32,
    /// For each question, how often it was put until it was answered. That is infinite if it never was.
    tries: Vec<f64>,
    is_still_in: bool,
}

pub fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let time = bench.several_leases();
    println!("\n## openarena: its own client in a match, during {time:?} of flood from {SOURCES} sources");

    let mut rows = Vec::new();
    for way in Way::BOTH {
        let outcome = flood(bench, way, time)?;
        let percent = |lost: u32, rate: f64| Summary::of([100.0 * f64::from(lost) / (rate * time.as_secs_f64())]);
        let loss = percent(outcome.lost_in + outcome.lost_out, CLIENT_RATE + SERVER_RATE);
        rows.push(vec![
            way.name().to_owned(),
            format!("{:.0}", f64::from(outcome.flood_packets) / time.as_secs_f64()),
            percent(outcome.lost_in, CLIENT_RATE).to_string(),
            percent(outcome.lost_out, SERVER_RATE).to_string(),
            if outcome.is_still_in { "yes" } else { "no" }.to_owned(),
            outcome.tries.len().to_string(),
            outcome.tries.iter().filter(|&&tries| tries == 1.0).count().to_string(),
            outcome.tries.iter().filter(|tries| tries.is_finite()).count().to_string(),
        ]);
        if way == Way::Exec {
            targets.judge("openarena: per cent of the client's packets lost", &loss, Bound::AtMost(0.1));
            let put_out = Summary::of([f64::from(u8::from(!outcome.is_still_in))]);
            targets.judge("openarena: clients put out", &put_out, Bound::AtMost(0.0));
        }
    }
    let header = [
        "server",
        "flood a second",
        "inputs lost, %",
        "snapshots lost, %",
        "still in",
        "queries and rcon",
        "answered at once",
        "within a second",
    ];
    print_table(&header, &rows);
    Ok(())
}

fn flood(bench: &Bench<'_>, way: Way, time: Duration) -> Result<Outcome> {
    let host = Host::start(bench, way, SERVER_PORT..=SERVER_PORT, games::openarena_server, "InitGame")?;
    let (server, network) = (&host.servers[0], host.trial.network());
    let address = SocketAddr::from((network.server.ipv4, SERVER_PORT));
    let [client, _screen] = host.home.start_client(&network.client.namespace, &games::openarena_client(address))?;
    server.wait_for_output("ClientBegin")?;
    host.wait_until_served()?;
    bench.run.sleep(PLAY_BEFORE)?;

    let lost_before = [server, &client].map(packets_missed);
    let mut outcome = network.client.namespace.run(|| send_traffic(network, address, time))?;

    // A gap is noticed only when a later packet arrives.
    bench.run.sleep(QUESTION_INTERVAL)?;
    outcome.lost_in = packets_missed(server) - lost_before[0];
    outcome.lost_out = packets_missed(&client) - lost_before[1];
    let console = network.client.namespace.run(|| Question::new(address, &rcon_status()))?;
    let players = wait_until("the server's console", || console.answer()).context("rcon failed after the flood")?;
    outcome.is_still_in =
        players.contains(&network.client.ipv4.to_string()) && !server.output().contains("ClientDisconnect");
    Ok(outcome)
}

/// Sends the flood and the questions. Call it in the clients' namespace.
fn send_traffic(network: &Network, server: SocketAddr, time: Duration) -> Result<Outcome> {
    let mut flooder = Flooder::new(network, SOURCES)?;
    let mut outcome = Outcome::default();
    let mut open: Option<Question> = None;
    let start = Instant::now();
    while let now = start.elapsed()
        && now < time
    {
        outcome.flood_packets += flooder.keep_up(now, outcome.flood_packets);
        let number = outcome.tries.len();
        let due = QUESTION_INTERVAL * number as u32;
        if now >= due && due + QUESTION_INTERVAL <= time {
            open = Some(Question::new(server, ["getinfo 1", &rcon_status()][number % 2])?);
            outcome.tries.push(f64::INFINITY);
        } else if let Some(question) = open.as_mut().filter(|question| question.is_due()) {
            match question.answer() {
                Some(_) => {
                    outcome.tries[number - 1] = open.take().map_or(f64::INFINITY, |question| question.tries.into())
                }
                None => question.put()?,
            }
        }
    }
    Ok(outcome)
}

fn rcon_status() -> String {
    format!("rcon {PASSWORD} status")
}

/// A request that needs no connection, from a socket of its own.
struct Question {
    socket: UdpSocket,
    request: Vec<u8>,
    tries: u32,
    last_try: Instant,
}

impl Question {
    fn new(server: SocketAddr, text: &str) -> Result<Self> {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        socket.connect(server)?;
        socket.set_nonblocking(true)?;
        let mut question = Self { socket, request: quake_request(text), tries: 0, last_try: Instant::now() };
        question.put()?;
        Ok(question)
    }

    fn put(&mut self) -> Result<()> {
        self.socket.send(&self.request)?;
        self.tries += 1;
        self.last_try = Instant::now();
        Ok(())
    }

    fn is_due(&self) -> bool {
        self.last_try.elapsed() >= RETRY_INTERVAL
    }

    fn answer(&self) -> Option<String> {
        let mut buffer = [0; 1500];
        let len = self.socket.recv(&mut buffer).ok()?;
        Some(String::from_utf8_lossy(&buffer[..len]).into_owned())
    }
}

/// Adds up the gaps that one side has reported, in lines such as `192.0.2.2:Dropped 3 packets at 410`.
fn packets_missed(side: &Process) -> u32 {
    let gap = |rest: &str| rest.split_once(" packets at ")?.0.parse::<u32>().ok();
    side.output().split("Dropped ").skip(1).filter_map(gap).sum()
}
