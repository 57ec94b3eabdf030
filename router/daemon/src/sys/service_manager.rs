//! What the router tells systemd.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use tracing::warn;

/// The router's end of systemd's notification protocol. Under anything but systemd, it does nothing.
pub(crate) struct ServiceManager {
    watchdog: Option<Watchdog>,
}

struct Watchdog {
    /// The time between two keep-alive messages.
    interval: Duration,
    /// When the next one is due.
    due: Instant,
}

impl ServiceManager {
    pub(crate) fn new() -> Self {
        let watchdog = sd_notify::watchdog_enabled().map(|limit| Watchdog { interval: limit / 3, due: Instant::now() });
        Self { watchdog }
    }

    pub(crate) fn ready(&self) {
        notify(&[NotifyState::Ready]);
    }

    pub(crate) fn reloading(&self) {
        match NotifyState::monotonic_usec_now() {
            Ok(time) => notify(&[NotifyState::Reloading, time]),
            Err(_) => notify(&[NotifyState::Reloading]),
        }
    }

    pub(crate) fn stopping(&self) {
        notify(&[NotifyState::Stopping]);
    }

    /// Returns when [`keep_alive`](Self::keep_alive) next has work, if the unit has a watchdog.
    pub(crate) fn keep_alive_due(&self) -> Option<Instant> {
        self.watchdog.as_ref().map(|watchdog| watchdog.due)
    }

    /// Sends a keep-alive message if one is due, and only after `check_health` has returned.
    pub(crate) fn keep_alive(&mut self, check_health: impl FnOnce()) {
        if let Some(watchdog) = &mut self.watchdog
            && Instant::now() >= watchdog.due
        {
            check_health();
            notify(&[NotifyState::Watchdog]);
            watchdog.due = Instant::now() + watchdog.interval;
        }
    }
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        warn!("cannot reach the service manager: {error}");
    }
}
