//! `net64-world node`: a shard's loop.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use net64_node::{Event, Inbox, Node, Outbox};
use net64_world::messages::SHARD_PREFIX;
use net64_world::shard::{SaveProblem, Shard};
use net64_world::sim::Tick;
use net64_world::space::MAX_SHARDS;

use super::election::ShardElection;
use super::exit::{LAST_SAVE_TIMEOUT, LINGER_TIMEOUT};
use super::health::Health;
use super::meter::TickMeter;
use super::options::Options;
use super::replacement::{Prospect, Replacement, is_heir};
use super::stop::StopFlag;
use super::store_process::StoreProcess;
use super::ticker::Ticker;
use super::{local_shards, log};

/// How long a tick waits for the router to fence the players who are being handed off.
const FENCE_TIMEOUT: Duration = Duration::from_millis(2);

/// A shard moves to another host once it has been empty, and assigned to that host, for this many ticks.
const TICKS_BEFORE_MOVING: u32 = Tick::RATE / 2;

/// How long a shard whose lease has ended tries to save. If another has taken its place, the fences refuse the save.
const LATE_SAVE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// Which shard this is, from zero
    #[arg(long, value_name = "N", env = "NET64_NODE_INDEX")]
    index: u8,
    /// How many there are
    #[arg(long, value_name = "N", env = "NET64_NODE_COUNT")]
    shards: u8,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> Result<()> {
    let Args { index, shards, .. } = args;
    ensure!(
        index < shards && shards <= MAX_SHARDS,
        "the index must be below the number of shards, and that at most {MAX_SHARDS}"
    );
    let stop = StopFlag::on_signals()?;
    if args.options.postgres.is_some() { run_in_cluster(&args, &stop) } else { run_on_one_host(&args, &stop) }
}

/// Runs the shard until it has been replaced. The first signal to end asks for a replacement. The shard ends with its
/// players if there is nobody to ask, or at the next signal.
fn run_on_one_host(args: &Args, stop: &StopFlag) -> Result<()> {
    let (mut replacement, mut has_tried) = (None, false);
    let must_end = |shard: &Shard| {
        if stop.take() {
            let is_news =
                replacement.is_none() && !has_tried && shard.is_open() && !shard.has_heir() && !shard.has_predecessor();
            replacement = is_news.then(|| Replacement::ask_for(args.index)).flatten();
            if replacement.is_none() {
                return Ok(Some(Ending::Stopped));
            }
        }
        Ok(match replacement.as_mut().map(Replacement::prospect) {
            _ if shard.is_replaced() => Some(Ending::Replaced),
            Some(Prospect::None) => Some(Ending::Stopped),
            Some(Prospect::Failed) => {
                log(format_args!("shard {} plays on, because its next build has failed", args.index));
                (replacement, has_tried) = (None, true);
                None
            }
            _ => None,
        })
    };
    run_shard(args, None, stop, must_end).map(drop)
}

/// Why a shard ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    /// The process has been asked to end.
    Stopped,
    /// Another process of this host has the shard and its players.
    Replaced,
    /// The shard is empty, and assigned to another host.
    Moving,
    /// The host's lease has ended, and all its shards are free for other hosts.
    LeaseEnded,
}

/// Takes part in the shard's election until `stop` is set.
fn run_in_cluster(args: &Args, stop: &StopFlag) -> Result<()> {
    let mut election = ShardElection::join(args.index)?;
    log(format_args!("shard {} stands by, until `net64-cluster` says that it is this host's", args.index));
    let outcome = run_whenever_elected(args, &mut election, stop);
    let left = election.leave();
    outcome.and(left)
}

/// Runs the shard whenever this host is elected to, and stands by in between.
fn run_whenever_elected(args: &Args, election: &mut ShardElection, stop: &StopFlag) -> Result<()> {
    let index = args.index;
    while let Some(fence) = election.wait_until_elected(stop)? {
        log(format_args!("shard {index} runs here, under fence {fence}"));
        let mut movable_ticks = 0;
        let ending = run_shard(args, Some(fence), stop, |shard| {
            if stop.is_set() {
                return Ok(Some(Ending::Stopped));
            }
            if !election.still_owns(fence)? {
                log(format_args!("shard {index} is no longer this host's, whose lease has ended"));
                return Ok(Some(Ending::LeaseEnded));
            }
            let could_move = shard.is_empty() && !election.is_assigned_here();
            movable_ticks = if could_move { movable_ticks + 1 } else { 0 };
            Ok((movable_ticks >= TICKS_BEFORE_MOVING).then_some(Ending::Moving))
        })?;
        match ending {
            Ending::Stopped | Ending::Replaced => return Ok(()),
            Ending::Moving => election.resign(),
            Ending::LeaseEnded => {}
        }
    }
    if index == 0 { stand_by_with_store(args, election) } else { Ok(()) }
}

/// Stays in the first shard's election while this host's shards make their last saves, and runs the store if elected.
/// The store's host may be stopping too.
fn stand_by_with_store(args: &Args, election: &mut ShardElection) -> Result<()> {
    let deadline = Instant::now() + LINGER_TIMEOUT;
    let mut store: Option<StoreProcess> = None;
    let are_gone = local_shards::wait_until_gone(deadline, || {
        if let Some(store) = &mut store {
            store.keep_running()?;
        } else if let Some(fence) = election.compete()? {
            log(format_args!("the store runs here for the last saves, under fence {fence}"));
            store = Some(StoreProcess::start(&args.options, fence, args.shards)?);
        }
        Ok(())
    })?;
    store.filter(|_| are_gone).map_or(Ok(()), |store| store.stop(deadline))
}

/// Runs the shard, and with the first shard the store, until `must_end` gives a reason.
fn run_shard(
    args: &Args,
    fence: Option<u64>,
    stop: &StopFlag,
    mut must_end: impl FnMut(&Shard) -> Result<Option<Ending>>,
) -> Result<Ending> {
    let &Args { index, shards, ref options } = args;
    let mut shard = Shard::new(options.settings(index, shards, fence), options.open_journal(index)?);
    let mut meter = TickMeter::new(index, options.ticks_between_reports())?;
    let mut health = Health::new(index);
    let node = Node::builder().name(format!("{SHARD_PREFIX}{index}"));
    // In a cluster, the election says who runs a shard.
    let takes_over = fence.is_none() && is_heir();
    let (mut inbox, mut out) = if takes_over { node.takeover() } else { node }.attach()?;
    if takes_over {
        shard.find_predecessor(&mut out);
    }
    let mut store: Option<StoreProcess> = None;
    // The first shard runs the store, once any predecessor has ended its own.
    let tend_store = |store: &mut Option<StoreProcess>, shard: &Shard| match store {
        Some(store) => store.keep_running(),
        None if index != 0 || shard.has_predecessor() => Ok(()),
        None => StoreProcess::start(options, fence.unwrap_or(0), shards).map(|started| *store = Some(started)),
    };
    tend_store(&mut store, &shard)?;
    let mut ticker = if fence.is_some() { Ticker::for_cluster() } else { Ticker::new() };

    let mut play = || loop {
        if let Some(ending) = must_end(&shard)? {
            return anyhow::Ok(ending);
        }
        health.report(&shard, &mut out);
        tend_store(&mut store, &shard)?;
        let wake = ticker.wait();
        let start = Instant::now();
        tick(wake.now, &mut shard, &mut inbox, &mut out)?;
        meter.record(start.elapsed(), wake.elapsed, &mut shard);
    };
    let ending = play().with_context(|| format!("shard {index} ends without a last save"))?;

    let (save_timeout, store_timeout) = match ending {
        Ending::Stopped | Ending::Replaced | Ending::Moving => (LAST_SAVE_TIMEOUT, LINGER_TIMEOUT),
        Ending::LeaseEnded => (LATE_SAVE_TIMEOUT, LATE_SAVE_TIMEOUT),
    };
    if let Some(problem) = shard.save_problem().filter(|_| shard.is_open()) {
        log(format_args!("shard {index} waits for the store for up to {save_timeout:?}, because {problem}"));
    }
    if ending == Ending::Stopped {
        out.set_draining(true);
    }
    let start = Instant::now();

    // Each of these steps is taken even if an earlier one has failed.
    let saved = save_all(&mut shard, |shard| tend_store(&mut store, shard), &mut inbox, &mut out, start + save_timeout)
        .with_context(|| format!("shard {index} has lost its last play"));
    if ending == Ending::Replaced {
        log(format_args!("shard {index} has passed to its next process"));
        // The heir starts its store as soon as this node has left.
        store = None;
    }
    drop((inbox, out));
    // If only this shard ends, the others keep their changes for the next store.
    let store = store.filter(|_| ending != Ending::Moving || stop.is_set());
    let stopped = store.map_or(Ok(()), |store| match ending {
        Ending::LeaseEnded => store.kill_after_local_shards(start + store_timeout),
        _ => store.stop_after_local_shards(start + store_timeout),
    });
    let finished = shard.finish().context("cannot write the journal");
    saved.and(stopped).and(finished).map(|()| ending)
}

/// Reads all that has come since the last tick, and runs the next. Sleeping between ticks like this, instead of waking
/// for each packet, is the cheapest way to run a node.
fn tick(now: Tick, shard: &mut Shard, inbox: &mut Inbox, out: &mut Outbox) -> Result<()> {
    for event in &inbox.try_recv()? {
        shard.handle(event, out)?;
    }
    shard.tick(now, SystemTime::now(), out);
    out.flush();

    let deadline = Instant::now() + FENCE_TIMEOUT;
    while shard.expects_fence() && Instant::now() < deadline {
        for event in &inbox.recv_until(deadline)? {
            shard.handle(event, out)?;
        }
        out.flush();
    }
    Ok(())
}

/// Waits until the store has everything. Players' packets are ignored meanwhile, so that nothing more changes.
fn save_all(
    shard: &mut Shard,
    mut tend_store: impl FnMut(&Shard) -> Result<()>,
    inbox: &mut Inbox,
    out: &mut Outbox,
    deadline: Instant,
) -> Result<()> {
    while !shard.save_all(out) {
        ensure!(Instant::now() < deadline, shard.save_problem().unwrap_or(SaveProblem::StoreIsSlow));
        tend_store(shard)?;
        out.flush();
        for event in &inbox.recv_until(Instant::now() + Tick::PERIOD)? {
            if matches!(event, Event::Message { .. } | Event::NodeLeft { .. }) {
                shard.handle(event, out)?;
            }
        }
    }
    out.flush();
    Ok(())
}
