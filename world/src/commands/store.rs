//! `net64-world store`: the store's loop. It is a node of its own, which gets no players.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use net64_node::Node;
use net64_world::messages::STORE_NAME;
use net64_world::space::MAX_SHARDS;
use net64_world::store::{Fault, Store};
use rustix::process::Signal;

use super::exit::{LINGER_TIMEOUT, with_exit_status};
use super::local_shards::has_local_shards;
use super::log;
use super::options::{OpenDatabase, Options};
use super::stop::StopFlag;

/// The store runs at a lower priority, because it may share a core with the first shard, whose ticks come first.
const NICENESS: i32 = 5;

/// The time between two tries to open a database that is locked, full or away.
const OPEN_RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// How long the store waits for the database to close, once all play is on disk.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The longest that the store sleeps while it has answers to wait for or messages to send.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The longest that the store sleeps otherwise.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// How many shards the world has
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_SHARDS)))]
    shards: u8,
    /// The fence under which to take the database over
    #[arg(long, value_name = "N")]
    fence: u64,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> Result<()> {
    let stop = StopFlag::on_signals()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // On Linux this applies to the calling thread and to those that it starts.
    _ = rustix::process::nice(NICENESS);

    let _lock = args.options.lock_store()?;
    let mut failure_log = FailureLog::default();
    match open(&args, &stop, &mut failure_log)? {
        Some(store) => serve(store, &stop, &mut failure_log),
        None => Ok(()),
    }
}

/// Takes the database over, however long it is out of order. Returns `None` if `stop` is set first.
fn open(args: &Args, stop: &StopFlag, failure_log: &mut FailureLog) -> Result<Option<Store>> {
    let try_to_open = || {
        let OpenDatabase { database, secret } = args.options.open_database()?;
        Store::new(database, args.fence, secret, args.shards)
    };
    while !stop.is_set() {
        match try_to_open() {
            Ok(store) => return Ok(Some(store)),
            Err(error) if Fault::of(&error) == Fault::Temporary => failure_log.update(Some(&format!("{error:#}"))),
            Err(error) => return Err(with_exit_status(error)),
        }
        std::thread::sleep(OPEN_RETRY_INTERVAL);
    }
    Ok(None)
}

fn serve(mut store: Store, stop: &StopFlag, failure_log: &mut FailureLog) -> Result<()> {
    let (mut inbox, mut out) = Node::builder().name(STORE_NAME).draining().attach()?;
    let mut stopped_at = None;
    loop {
        let pause = if store.is_busy() { BUSY_POLL_INTERVAL } else { IDLE_POLL_INTERVAL };
        for event in &inbox.recv_until(Instant::now() + pause)? {
            store.handle(event);
        }
        store.poll(&mut out).map_err(with_exit_status)?;
        out.flush();
        failure_log.update(store.failure());

        if stop.is_set() {
            if !store.has_unwritten_changes() && !has_local_shards(&mut out) {
                break;
            }
            if stopped_at.get_or_insert_with(Instant::now).elapsed() >= LINGER_TIMEOUT {
                match store.failure().filter(|_| store.has_unwritten_changes()) {
                    Some(reason) => bail!("the database did not take the last changes: {}", one_line(reason)),
                    None => break,
                }
            }
        }
    }

    // Closing folds SQLite's log into its file. A server that does not answer is not worth waiting for.
    let (closed_sender, closed) = mpsc::channel();
    std::thread::spawn(move || {
        store.close();
        closed_sender.send(())
    });
    _ = closed.recv_timeout(CLOSE_TIMEOUT);
    Ok(())
}

/// Logs when saving fails, whenever the reason changes, and when it works again.
#[derive(Default)]
struct FailureLog {
    last: Option<String>,
}

impl FailureLog {
    fn update(&mut self, failure: Option<&str>) {
        if failure == self.last.as_deref() {
            return;
        }
        match failure {
            Some(reason) => log(format_args!("the store cannot save, and keeps trying: {}", one_line(reason))),
            None => log(format_args!("the store saves again")),
        }
        self.last = failure.map(str::to_owned);
    }
}

/// Replaces the control characters in a database server's message, which may have several lines.
fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
