//! `net64 router`.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use net64_router::{Config, Signal, Supervisor};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR2};
use tracing::{info, warn};

use crate::logging;
use crate::settings::{self, Layer, RELOADABLE, Settings, Sources};
use crate::signals::Signals;

pub fn run(sources: Sources) -> Result<()> {
    let signals = Signals::catch(&[SIGINT, SIGTERM, SIGHUP, SIGUSR2])?;
    let Settings { config, log_format, log_level, given } = sources.load()?;
    logging::start(log_format, log_level);
    let file = sources.file.iter().map(|path| path.display().to_string());
    let places: Vec<_> =
        file.chain(given.variables().into_iter().filter(|&it| it != "NET64_CONTROL").map(Into::into)).collect();
    if !places.is_empty() {
        info!(event = "settings", "settings come from {}", places.join(", "));
    }
    net64_router::serve(&config, &mut BySignal { signals, sources, first: given.clone(), last: given })
}

struct BySignal {
    signals: Signals,
    sources: Sources,
    /// What the router started with, and what it last loaded.
    first: Layer,
    last: Layer,
}

impl Supervisor for BySignal {
    fn signals(&mut self) -> Vec<Signal> {
        let order = |signal| match signal {
            SIGHUP => Signal::Reload,
            SIGUSR2 => Signal::Suspend,
            _ => Signal::Stop,
        };
        self.signals.take().into_iter().map(order).collect()
    }

    fn reload(&mut self, apply: &mut dyn FnMut(Config) -> Result<()>) -> Result<()> {
        let Some(path) = &self.sources.file else {
            warn!("there is nothing to reload: the router was started without --config");
            return Ok(());
        };
        let Settings { config, log_level, given, .. } = self.sources.load()?;
        apply(config)?;
        logging::set_level(log_level);
        let (mut changed, mut fixed): (Vec<_>, Vec<_>) =
            settings::names().into_iter().partition(|name| RELOADABLE.contains(&&**name));
        changed.retain(|name| name != "placement" && given.values(name) != self.last.values(name));
        fixed.retain(|name| given.values(name) != self.first.values(name));
        if !fixed.is_empty() {
            warn!(event = "needs_takeover", "these change only with `--takeover` or a restart: {}", fixed.join(", "));
        }
        let changed = if changed.is_empty() { "nothing".to_owned() } else { changed.join(", ") };
        info!(event = "reloaded", changed, "reloaded {}, and changed {changed}", path.display());
        self.last = given;
        Ok(())
    }
}

impl AsFd for BySignal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
