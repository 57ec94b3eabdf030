//! `net64-world bots`: many simulated players in one process.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use net64_world::client::{Connection, Habits, Pilot};
use net64_world::sim::Tick;
use net64_world::wire::{DisconnectReason, Name, Secret, TICKS_PER_PACKET};
use rustix::process::{Resource, Rlimit};

use super::folder::Folder;
use super::socket::{ClientSocket, Server};
use super::stop::StopFlag;
use super::ticker::Ticker;
use super::ticket::fresh_ticket;
use super::{log, parse_metres};

/// How many bots may begin to log in in each tick.
const LOGINS_PER_TICK: usize = 16;

const REPORT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// How many. Each has a socket and a character of its own
    #[arg(value_parser = clap::value_parser!(u32).range(1..=25_000))]
    count: u32,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// How many in a hundred fly
    #[arg(long, value_name = "PER_CENT", default_value_t = 50, value_parser = clap::value_parser!(u32).range(..=100))]
    flying: u32,
    /// How far each strays from where it logs in
    #[arg(long, value_name = "METRES", default_value_t = 200.0, value_parser = parse_metres)]
    roam: f64,
    /// How many times in a minute each fires, and places an item
    #[arg(long, value_name = "N", default_value_t = 2)]
    actions: u16,
    /// Their names are this and a number
    #[arg(long, value_name = "TEXT", default_value = "bot")]
    prefix: String,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    folder: Folder,
}

impl Args {
    fn name_of(&self, number: u32) -> Result<Name> {
        format!("{}{number}", self.prefix).parse().map_err(|reason| anyhow!("--prefix: {reason}"))
    }

    fn habits_of(&self, number: u32) -> Habits {
        // This spreads the flyers evenly over the numbers.
        let flies = (number + 1) * self.flying / 100 > number * self.flying / 100;
        let per_second = f64::from(self.actions) / 60.0;
        Habits { flies, roam: self.roam, fires: per_second, places: per_second }
    }
}

/// Counts over all bots.
#[derive(Default)]
struct Totals {
    snapshots: u64,
    unreadable: u64,
    logins: u64,
    /// The most ticks from one of a bot's snapshots to its next.
    longest_gap: i32,
}

struct Bot {
    name: Name,
    pilot: Pilot,
    /// The number of the current try to connect. It starts at the bot's own number, to spread bots over a cluster's
    /// hosts.
    attempt: usize,
    socket: ClientSocket,
    connection: Connection,
    last_snapshot: Option<Tick>,
}

impl Bot {
    fn new(number: u32, args: &Args, secret: &Secret) -> Result<Self> {
        let name = args.name_of(number)?;
        let attempt = number as usize;
        Ok(Self {
            name,
            pilot: Pilot::new(args.habits_of(number), number.into()),
            attempt,
            socket: ClientSocket::open(args.server.for_attempt(attempt))?,
            connection: Connection::new(fresh_ticket(secret, name)),
            last_snapshot: None,
        })
    }

    /// Plays a packet's worth of ticks at once, which takes a third of the system calls.
    fn play(&mut self, secret: &Secret, server: &Server, totals: &mut Totals) -> Result<()> {
        self.receive(totals);
        if self.connection.disconnect_reason == Some(DisconnectReason::Replaced) {
            return Ok(());
        }

        let body = self.connection.body;
        let input = self.pilot.steer(&body, &mut self.connection, TICKS_PER_PACKET as u32);
        for _ in 0..TICKS_PER_PACKET {
            if let Some(datagram) = self.connection.tick(input) {
                self.socket.send(datagram);
            }
        }

        if self.connection.has_timed_out() {
            self.attempt += 1;
            self.socket = ClientSocket::open(server.for_attempt(self.attempt))?;
            self.connection = Connection::new(fresh_ticket(secret, self.name));
        }
        Ok(())
    }

    fn receive(&mut self, totals: &mut Totals) {
        let snapshots_before = self.connection.snapshots;
        let unreadable_before = self.connection.unreadable;
        self.socket.drain(|datagram| {
            if let Some(snapshot) = self.connection.receive(datagram)
                && let Some(last) = self.last_snapshot.replace(snapshot.tick)
            {
                totals.longest_gap = totals.longest_gap.max(snapshot.tick.since(last));
            }
        });

        totals.logins += u64::from(snapshots_before == 0 && self.connection.snapshots > 0);
        totals.snapshots += self.connection.snapshots - snapshots_before;
        totals.unreadable += self.connection.unreadable - unreadable_before;
    }

    fn is_playing(&self) -> bool {
        self.connection.welcome.is_some() && self.connection.disconnect_reason.is_none()
    }
}

fn count_playing(bots: &[Bot]) -> usize {
    bots.iter().filter(|bot| bot.is_playing()).count()
}

/// Logs how the bots are doing. Between them they got `snapshots` in the time `elapsed`.
fn report(bots: &[Bot], wanted: u32, snapshots: u64, elapsed: Duration) {
    let playing = count_playing(bots);
    let rate = snapshots as f64 / elapsed.as_secs_f64() / playing.max(1) as f64;
    let mean_trip_ticks = bots.iter().map(|bot| bot.connection.round_trip).sum::<f64>() / bots.len() as f64;
    let trip_ms = 1e3 * mean_trip_ticks / f64::from(Tick::RATE);
    log(format_args!("{playing} of {wanted} are playing, at {rate:.1} snapshots a second and {trip_ms:.0} ms"));

    let paused = bots.iter().filter(|bot| bot.connection.is_paused).count();
    if paused > 0 {
        log(format_args!("{paused} are paused until the world can be saved"));
    }
}

pub fn run(args: Args) -> Result<()> {
    let secret = args.folder.secret()?;
    let stop = StopFlag::on_signals()?;
    // Each bot has a socket.
    let limit = rustix::process::getrlimit(Resource::Nofile);
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    // If the longest name will do, so will the others.
    args.name_of(args.count)?;

    let mut bots = Vec::new();
    let mut totals = Totals::default();
    let mut ticker = Ticker::new();
    let mut ticks_run = 0;
    let start = Instant::now();
    let mut last_report = start;
    let mut snapshots_reported = 0;
    while !stop.is_set() && args.duration.is_none_or(|duration| start.elapsed() < duration) {
        // Missed ticks are made up for, as far as a packet's worth, or the bots would move more slowly than people.
        for _ in 0..ticker.wait().elapsed.min(TICKS_PER_PACKET as u32) {
            for number in (bots.len() as u32..args.count).take(LOGINS_PER_TICK) {
                bots.push(Bot::new(number, &args, &secret)?);
            }
            let period = TICKS_PER_PACKET as usize;
            for bot in bots.iter_mut().skip(ticks_run % period).step_by(period) {
                bot.play(&secret, &args.server, &mut totals)?;
            }
            ticks_run += 1;
        }

        if last_report.elapsed() >= REPORT_INTERVAL {
            report(&bots, args.count, totals.snapshots - snapshots_reported, last_report.elapsed());
            last_report = Instant::now();
            snapshots_reported = totals.snapshots;
        }
    }

    let playing = count_playing(&bots);
    for bot in &mut bots {
        if let Some(datagram) = bot.connection.leave() {
            bot.socket.send(datagram);
        }
    }
    let Totals { snapshots, unreadable, logins, longest_gap } = totals;
    let gap_ms = longest_gap.unsigned_abs().saturating_mul(1000) / Tick::RATE;
    writeln!(
        io::stdout(),
        "playing={playing} logins={logins} snapshots={snapshots} unreadable={unreadable} longest_gap_ms={gap_ms}"
    )?;
    ensure!(
        logins > 0,
        "no bot got in at {}; is the world of {} served there?",
        args.server.for_attempt(0),
        args.folder.path.display()
    );
    Ok(())
}
