//! `net64 router`.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use net64_router::{Config, Signal, Supervisor};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR2};
use tracing::{info, warn};

use crate::logging;
use crate::settings::{self, Layer, RELOADABLE, Settings, Sources};
use crate::signals::Signals;

/// The signal by which `net64 run` stops its router, once the nodes have ended.
pub const STOP_UNDER_RUN: rustix::process::Signal = rustix::process::Signal::USR1;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: Sources,
    /// Leave it to `net64 run` when to stop. SIGINT and SIGTERM are passed on to it, as a byte on the socket that is
    /// standard input. So the router outlasts the nodes even if all get SIGTERM at once
    #[arg(long, hide = true)]
    under_run: bool,
}

pub fn run(Args { sources, under_run }: Args) -> Result<()> {
    let mut caught = vec![SIGINT, SIGTERM, SIGHUP, SIGUSR2];
    caught.extend(under_run.then_some(STOP_UNDER_RUN.as_raw()));
    let signals = Signals::catch(&caught)?;
    let Settings { config, log_format, log_level, given } = sources.load()?;
    logging::start(log_format, log_level);
    log_sources(&sources, &given);

    let mut supervisor =
        SignalSupervisor { signals, is_under_run: under_run, sources, first: given.clone(), last: given };
    net64_router::serve(&config, &mut supervisor)
}

/// Logs the file and the environment variables that settings come from, if there are any.
fn log_sources(sources: &Sources, given: &Layer) {
    let mut places = Vec::new();
    if let Some(path) = &sources.file {
        places.push(path.display().to_string());
    }
    let variables = given.variables().into_iter().filter(|&name| name != "NET64_CONTROL");
    places.extend(variables.map(String::from));

    if !places.is_empty() {
        info!(event = "settings", "settings come from {}", places.join(", "));
    }
}

/// Stops, suspends and reloads a router when its process gets a signal.
struct SignalSupervisor {
    signals: Signals,
    is_under_run: bool,
    sources: Sources,
    /// The settings that the router started with.
    first: Layer,
    /// The settings that the router last loaded.
    last: Layer,
}

impl Supervisor for SignalSupervisor {
    fn signals(&mut self) -> Vec<Signal> {
        let meaning = |signal| match signal {
            SIGHUP => Some(Signal::Reload),
            SIGUSR2 => Some(Signal::Suspend),
            SIGINT | SIGTERM if self.is_under_run => {
                _ = rustix::io::write(std::io::stdin(), &[0]);
                None
            }
            _ => Some(Signal::Stop),
        };
        self.signals.take().into_iter().filter_map(meaning).collect()
    }

    fn reload(&mut self, apply: &mut dyn FnMut(Config) -> Result<()>) -> Result<()> {
        let Some(path) = &self.sources.file else {
            warn!("there is nothing to reload: the router was started without --config");
            return Ok(());
        };
        let Settings { config, log_level, given, .. } = self.sources.load()?;
        apply(config)?;
        logging::set_level(log_level);

        let mut changed = Vec::new();
        let mut needs_takeover = Vec::new();
        for name in settings::names() {
            let differs_from = |other: &Layer| given.values(&name) != other.values(&name);
            let is_reloadable = RELOADABLE.contains(&name.as_str());
            // A reload never changes a placement. The router itself warns of that, and names the port.
            if is_reloadable && name != "placement" && differs_from(&self.last) {
                changed.push(name);
            } else if !is_reloadable && differs_from(&self.first) {
                needs_takeover.push(name);
            }
        }

        if !needs_takeover.is_empty() {
            let names = needs_takeover.join(", ");
            warn!(event = "needs_takeover", "these change only with `--takeover` or a restart: {names}");
        }
        let changed = if changed.is_empty() { "nothing".to_owned() } else { changed.join(", ") };
        info!(event = "reloaded", changed, "reloaded {}, and changed {changed}", path.display());
        self.last = given;
        Ok(())
    }
}

impl AsFd for SignalSupervisor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
