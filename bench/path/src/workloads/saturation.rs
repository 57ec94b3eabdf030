//! The most echoes a second that one server core can give.
//!
//! A fixed window of packets circulates between the server and the reflector, so the server always has work and is
//! never sent more than it can hold.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{Run, Verdict};
use crate::contenders::{Contender, Kind};
use crate::reflector::Reflector;
use crate::rig::{Rig, Usage};
use crate::stats::Summary;
use crate::system_calls::SystemCalls;
use crate::{hand_off, veth};

/// Net64's rate must be this many times that of the best socket server,
const TARGET_RATIO: f64 = 3.0;
/// with payloads of this size,
const TARGET_SIZE: u16 = 64;
/// from at least this many clients.
const TARGET_FLOWS: u16 = 1000;

/// Net64's router and node together must make fewer system calls than this for each packet received and echoed.
const TARGET_SYSTEM_CALLS: f64 = 0.1;

/// Time for the caches and the scheduler to settle after the previous contender, before a measurement starts.
const SETTLING_TIME: Duration = Duration::from_millis(30);
/// The length of a first turn that is not measured, in which sessions open and pages are first touched.
const WARM_UP_TIME: Duration = Duration::from_millis(300);
/// Above this share of the server core for other work, the report warns. The meter itself is good to a few per cent.
const TOLERABLE_DISTURBANCE: f64 = 0.1;

struct Entrant {
    reflector: Reflector,
    rig: Rig,
}

/// One contender's turn in one round.
struct Turn {
    echoes: u64,
    /// Packets of the window that never came home. They are replaced at the next turn.
    lost: u64,
    usage: Usage,
    /// How long a cache line took between the two cores, just afterwards.
    hand_off: Duration,
}

pub fn run(run: &Run) -> Result<Verdict> {
    run.sizes.iter().try_fold(Verdict::Passed, |verdict, &size| Ok(verdict.max(compare(run, size)?)))
}

fn compare(run: &Run, size: u16) -> Result<Verdict> {
    let Run { flows, window, rounds, round_time, .. } = run;
    println!("\n{size}-byte echoes over veth, {flows} flows, {window} packets under way");
    println!("{rounds} interleaved rounds of {round_time:?}; figures are medians, with the middle half in brackets\n");

    let mut entrants = Vec::new();
    for contender in &run.contenders {
        let entrant = Entrant::start(run, contender, size)?;
        println!("{:<15}{} (processes {:?})", contender.name, contender.description, entrant.rig.pids());
        entrants.push(entrant);
    }
    let turns = run.interleave(&mut entrants, |entrant| entrant.take_turn(run, *round_time))?;

    let calls = entrants.iter_mut().map(|entrant| entrant.system_calls_per_echo(run)).collect::<Result<Vec<_>>>()?;

    print_table(&run.contenders, &turns, &calls);
    for Entrant { rig, .. } in &entrants {
        rig.resume();
        let name = rig.contender.name;
        if let Some(remark) = rig.server.verify(*flows).with_context(|| format!("the figures of {name} are void"))? {
            println!("{name}: {remark}");
        }
    }
    print_warnings(run, &turns);
    Ok(judge(run, size, &turns).max(judge_system_calls(run, &calls)))
}

impl Entrant {
    fn start(run: &Run, contender: &'static Contender, size: u16) -> Result<Self> {
        let rig = Rig::start(contender, run.cores, run.net64.as_deref())?;
        let reflector = Reflector::attach(&rig.network, size)?;
        veth::receive_on(&rig.network.client, run.cores.client)?;
        veth::poll_on_timer(&rig.network.client, contender.kind.best_client_poll())?;
        let mut entrant = Self { reflector, rig };
        entrant.take_turn(run, WARM_UP_TIME)?;
        Ok(entrant)
    }

    /// In a turn of its own, because counting slows every call down.
    fn system_calls_per_echo(&mut self, run: &Run) -> Result<f64> {
        let (mut calls, echoes_before) = (SystemCalls::on_core(run.cores.server)?, self.reflector.reflected()?);
        self.take_turn(run, WARM_UP_TIME)?;
        Ok(calls.so_far()? as f64 / (self.reflector.reflected()? - echoes_before) as f64)
    }

    fn take_turn(&mut self, run: &Run, time: Duration) -> Result<Turn> {
        let Self { reflector, rig } = self;
        rig.resume();
        reflector.start(run.window, run.flows)?;
        run.sleep(SETTLING_TIME)?;

        let (before, echoes_before) = (rig.read()?, reflector.reflected()?);
        run.sleep(time)?;
        let (after, echoes_after) = (rig.read()?, reflector.reflected()?);

        let lost = reflector.stop(run.window)?;
        let echoes = echoes_after - echoes_before;
        if echoes == 0 {
            let remark = rig.server.verify(run.flows).unwrap_or_else(|error| Some(format!("{error:#}")));
            let hint = remark.as_deref().unwrap_or("on a busy machine, raise --round-ms");
            bail!("{} echoed nothing in {time:?}, and lost {lost} packets; {hint}", rig.contender.name);
        }
        rig.pause();
        Ok(Turn { echoes, lost, usage: after.since(&before), hand_off: hand_off::measure(run.cores)? })
    }
}

impl Turn {
    fn rate(&self) -> f64 {
        self.echoes as f64 / self.usage.elapsed.as_secs_f64()
    }

    fn cpu_nanos_per_echo(&self) -> f64 {
        self.usage.server_cpu.as_nanos() as f64 / self.echoes as f64
    }
}

fn summarise(turns: &[Turn], figure: impl Fn(&Turn) -> f64) -> Summary {
    Summary::of(turns.iter().map(figure))
}

fn print_table(contenders: &[&Contender], turns: &[Vec<Turn>], calls: &[f64]) {
    let row = |[name, rate, cpu, calls, clients, lost]: [&str; 6]| {
        println!("{name:<15}{rate:<22}{cpu:<22}{calls:<19}{clients:<13}{lost}");
    };
    println!();
    row(["", "million echoes/s", "server CPU, ns/echo", "system calls/echo", "client core", "packets lost"]);
    for ((contender, turns), calls) in contenders.iter().zip(turns).zip(calls) {
        row([
            contender.name,
            &summarise(turns, |turn| turn.rate() / 1e6).show(3),
            &summarise(turns, Turn::cpu_nanos_per_echo).show(0),
            &format!("{calls:.3}"),
            &format!("{:.0}% busy", 100.0 * summarise(turns, |turn| turn.usage.client_load).median),
            &turns.iter().map(|turn| turn.lost).sum::<u64>().to_string(),
        ]);
    }
    println!("\nServer CPU counts user and kernel time, the NAPI thread's included.");
}

fn print_warnings(run: &Run, turns: &[Vec<Turn>]) {
    if run.cores.are_siblings() {
        println!("Note: the two cores are threads of one physical core, so the clients slow every server down.");
    }
    for (contender, turns) in run.contenders.iter().zip(turns) {
        let disturbance = summarise(turns, |turn| turn.usage.disturbance).median;
        if disturbance > TOLERABLE_DISTURBANCE {
            let (name, percent) = (contender.name, 100.0 * disturbance);
            println!("Warning: other work took {percent:.0}% of the server core from {name}; use a quieter machine.");
        }
        if turns.iter().any(|turn| turn.lost > 0) {
            println!("Warning: {} lost packets, and finished those rounds with a smaller window.", contender.name);
        }
    }
}

fn judge_system_calls(run: &Run, calls: &[f64]) -> Verdict {
    let ours = run.contenders.iter().zip(calls).filter(|(contender, _)| contender.kind == Kind::Net64);
    let Some(most) = ours.map(|(_, &calls)| calls).reduce(f64::max) else { return Verdict::Passed };
    let (verdict, word) =
        if most < TARGET_SYSTEM_CALLS { (Verdict::Passed, "met") } else { (Verdict::Missed, "MISSED") };
    println!("  Target of under {TARGET_SYSTEM_CALLS} system calls an echo: {word}");
    verdict
}

/// Compares Net64, round by round, with the socket server whose median rate is highest.
fn judge(run: &Run, size: u16, turns: &[Vec<Turn>]) -> Verdict {
    let best = |kind| {
        let of_kind = run.contenders.iter().zip(turns).filter(|(contender, _)| contender.kind == kind);
        of_kind.max_by(|(_, a), (_, b)| summarise(a, Turn::rate).median.total_cmp(&summarise(b, Turn::rate).median))
    };
    let (Some((net64, ours)), Some((rival, theirs))) = (best(Kind::Net64), best(Kind::SocketServer)) else {
        return Verdict::Passed;
    };
    let ratio = |figure: fn(&Turn) -> f64| Summary::of(ours.iter().zip(theirs).map(|(a, b)| figure(a) / figure(b)));
    let (rate, cpu) = (ratio(Turn::rate), ratio(Turn::cpu_nanos_per_echo));
    println!("\n{} beside {}, the best socket server, as medians of the ratios in each round:", net64.name, rival.name);
    println!("  {} times the rate, at {} times the CPU an echo", rate.show(2), cpu.show(2));

    for (near, words) in [(true, "shared a cache"), (false, "did not")] {
        let pairs = ours.iter().zip(theirs).filter(|(ours, _)| (ours.hand_off < hand_off::SHARED_CACHE) == near);
        let rounds = pairs.clone().count();
        if rounds > 0 {
            let nanos = Summary::of(pairs.clone().map(|(ours, _)| ours.hand_off.as_nanos() as f64)).median;
            let ratio = Summary::of(pairs.map(|(ours, theirs)| ours.rate() / theirs.rate())).show(2);
            println!("  {ratio} in the {rounds} rounds when the two cores {words} ({nanos:.0} ns a hand-off)");
        }
    }

    if size != TARGET_SIZE || run.flows < TARGET_FLOWS {
        println!("  No target: it is set for {TARGET_SIZE} bytes and at least {TARGET_FLOWS} flows");
        Verdict::Passed
    } else if rate.median >= TARGET_RATIO {
        println!("  Target of {TARGET_RATIO} times the rate: met");
        Verdict::Passed
    } else {
        println!("  Target of {TARGET_RATIO} times the rate: MISSED");
        Verdict::Missed
    }
}
