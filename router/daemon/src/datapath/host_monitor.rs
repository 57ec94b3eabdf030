//! Hears of changes to the host's network, and decides when to act on them.
//!
//! A change to an interface only says that it is time for a check. Each check reads how things are and makes the router
//! match, so it does not matter which changes were heard of, or in what order.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_userspace::changes::{Changes, Watcher};
use rustix::event::PollFlags;

use crate::sys::PollSet;

/// How often the interface is checked unasked. A change of its number of queues is not announced.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(2);

/// The pause before a check that a change asks for, in multiples of the time that the last one spent reading. On a host
/// with many interfaces and much churn, this bounds the share of a core that checking takes.
const PAUSE_WHEN_ASKED: u32 = 4;

/// The pause before a routine check, in multiples of the time that the last one spent reading.
const PAUSE_WHEN_ROUTINE: u32 = 500;

/// How long further changes collect after one that has the loops search their sessions.
const PAUSE_AFTER_SEARCH: Duration = Duration::from_millis(10);

/// A change of the firewall or of a link ends all leases at once if there has been none for this long. Changes that keep coming only
/// hurry the leases along, or no session would keep one.
const FIREWALL_QUIET_TIME: Duration = Duration::from_secs(10);

/// With many sessions that pause is longer, so that forged ICMP messages cannot have a loop search for more than a few
/// per cent of its time.
const PAUSE_FOR_EACH_SESSION: Duration = Duration::from_nanos(400);

pub(super) struct HostMonitor {
    /// The interface that `--iface` names.
    name: String,
    watcher: Watcher,
    /// Until when the watcher is not read.
    paused_until: Instant,
    /// When the firewall or a link last changed in a way that may concern any flow.
    firewall_changed: Option<Instant>,
    /// Whether anything that a check reads may have changed since the last one.
    has_interface_changed: bool,
    /// The earliest time for a check that a change asks for.
    earliest: Instant,
    next_routine: Instant,
}

impl HostMonitor {
    /// Starts listening for changes: with `has_leases`, for all that can end one. The first check is due at once, for
    /// whatever changed during start-up.
    pub(super) fn new(name: String, has_leases: bool) -> Result<Self> {
        let watcher = if has_leases { Watcher::of_everything() } else { Watcher::of_interfaces() };
        let watcher = watcher.context("cannot watch for changes of the host's network")?;
        let now = Instant::now();
        Ok(Self {
            name,
            watcher,
            paused_until: now,
            firewall_changed: None,
            has_interface_changed: false,
            earliest: now,
            next_routine: now,
        })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        if Instant::now() < self.paused_until {
            set.wake_by(self.paused_until);
        } else {
            set.wake_on(self.watcher.as_fd(), PollFlags::IN);
        }
        set.wake_by(self.next_check());
    }

    pub(super) fn request_check(&mut self) {
        self.has_interface_changed = true;
    }

    /// Returns what has changed since the last call. The router has this many `sessions`.
    pub(super) fn take_changes(&mut self, sessions: u32) -> Changes {
        if Instant::now() < self.paused_until {
            return Changes::default();
        }
        let mut changes = self.watcher.drain();
        // IPsec's policies count as the firewall's, and a check finds out whether there are any.
        self.has_interface_changed |= changes.interfaces || changes.firewall;
        if changes.firewall {
            let last = self.firewall_changed.replace(Instant::now());
            if last.is_none_or(|last| last.elapsed() >= FIREWALL_QUIET_TIME) {
                changes.firewall = false;
                changes.addresses = vec![0..=u128::MAX];
            }
        }
        if !(changes.addresses.is_empty() && changes.clients.is_empty() && changes.next_hops.is_empty()) {
            self.paused_until = Instant::now() + PAUSE_AFTER_SEARCH.max(PAUSE_FOR_EACH_SESSION * sessions);
        }
        changes
    }

    pub(super) fn is_check_due(&self) -> bool {
        Instant::now() >= self.next_check()
    }

    /// Sets the times of the next checks, after one that spent `reading_time` on reading.
    pub(super) fn note_check(&mut self, reading_time: Duration) {
        let now = Instant::now();
        self.has_interface_changed = false;
        self.earliest = now + (PAUSE_WHEN_ASKED * reading_time).min(ROUTINE_INTERVAL);
        self.next_routine = now + (PAUSE_WHEN_ROUTINE * reading_time).clamp(ROUTINE_INTERVAL, 5 * ROUTINE_INTERVAL);
    }

    fn next_check(&self) -> Instant {
        if self.has_interface_changed { self.earliest } else { self.next_routine }
    }
}
