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

#[derive(Default)]
struct Outcome {
    flood_packets: u32,
    /// How many packets the server missed of the client's, and the client of the server's, as each of them reported.
    lost_in: u32,
    lost_out: u32,
    questions: u32,
    answers: u32,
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
            format!("{} of {}", outcome.answers, outcome.questions),
        ]);
        if way == Way::Exec {
            targets.judge("openarena: per cent of the client's packets lost", &loss, Bound::AtMost(0.1));
            let put_out = Summary::of([f64::from(u8::from(!outcome.is_still_in))]);
            targets.judge("openarena: clients put out", &put_out, Bound::AtMost(0.0));
        }
    }
    let header =
        ["server", "flood a second", "inputs lost, %", "snapshots lost, %", "still in", "queries and rcon answered"];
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
    let console = network.client.namespace.run(|| ask(address, &format!("rcon {PASSWORD} status")))?;
    let players = wait_until("the server's console", || answer(&console)).context("rcon failed after the flood")?;
    outcome.is_still_in =
        players.contains(&network.client.ipv4.to_string()) && !server.output().contains("ClientDisconnect");
    Ok(outcome)
}

/// Sends the flood and the questions. Call it in the clients' namespace.
fn send_traffic(network: &Network, server: SocketAddr, time: Duration) -> Result<Outcome> {
    let mut flooder = Flooder::new(network, SOURCES)?;
    let mut askers = Vec::new();
    let mut outcome = Outcome::default();
    let start = Instant::now();
    while let now = start.elapsed()
        && now < time
    {
        outcome.flood_packets += flooder.keep_up(now, outcome.flood_packets);
        if now >= QUESTION_INTERVAL * outcome.questions + QUESTION_INTERVAL / 2 {
            let is_query = outcome.questions % 2 == 0;
            askers.push(ask(server, &if is_query { "getinfo 1".into() } else { format!("rcon {PASSWORD} status") })?);
            outcome.questions += 1;
        }
    }
    outcome.answers = askers.iter().filter_map(answer).count() as u32;
    Ok(outcome)
}

/// Puts a question once, from a new socket.
fn ask(server: SocketAddr, question: &str) -> Result<UdpSocket> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.set_nonblocking(true)?;
    socket.send_to(&quake_request(question), server)?;
    Ok(socket)
}

fn answer(socket: &UdpSocket) -> Option<String> {
    let mut buffer = [0; 1500];
    let len = socket.recv(&mut buffer).ok()?;
    Some(String::from_utf8_lossy(&buffer[..len]).into_owned())
}

/// Adds up the gaps that one side has reported, in lines such as `192.0.2.2:Dropped 3 packets at 410`.
fn packets_missed(side: &Process) -> u32 {
    let gap = |rest: &str| rest.split_once(" packets at ")?.0.parse::<u32>().ok();
    side.output().split("Dropped ").skip(1).filter_map(gap).sum()
}
