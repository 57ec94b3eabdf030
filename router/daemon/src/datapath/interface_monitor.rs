//! Decides when to check the interface that `--iface` names.
//!
//! A change only says that it is time for a check. Each check reads how things are and makes the router match, so it does
//! not matter which changes were heard of, or in what order.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_userspace::interface::Interface;
use net64_userspace::watcher::{Changed, Watcher};
use rustix::event::PollFlags;

use crate::sys::PollSet;

/// How often a check is made unasked. Some changes are not announced: the number of queues, a learned path MTU.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(2);

/// The pause before a check that a change asks for, in multiples of the time that the last one spent reading. On a host
/// with many routes and much churn, this bounds the share of a core that checking takes.
const PAUSE_WHEN_ASKED: u32 = 4;

/// The pause before a routine check, in multiples of the time that the last full one spent reading.
const PAUSE_WHEN_ROUTINE: u32 = 500;

pub(super) struct InterfaceMonitor {
    name: String,
    watcher: Watcher,
    /// What has changed since the last check.
    changed: Option<Changed>,
    /// The earliest time for a check that a change asks for.
    earliest: Instant,
    next_routine: Instant,
}

/// A check that is due.
#[derive(Clone, Copy)]
pub(super) struct Check {
    pub(super) started: Instant,
    /// Whether to read links, addresses and routes, and not only the neighbours.
    pub(super) is_full: bool,
}

impl InterfaceMonitor {
    /// Starts listening for changes. The first check is due at once, for whatever changed during start-up.
    pub(super) fn new(name: String) -> Result<Self> {
        let watcher = Watcher::open().context("cannot watch for changes of the interface")?;
        let now = Instant::now();
        Ok(Self { name, watcher, changed: None, earliest: now, next_routine: now })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        set.wake_on(self.watcher.as_fd(), PollFlags::IN);
        set.wake_by(self.next_check());
    }

    pub(super) fn request_full_check(&mut self) {
        self.changed = Some(Changed::Anything);
    }

    /// Hears of changes, and returns the check that is due, if any. Only the neighbours of `device` count.
    pub(super) fn check_due(&mut self, device: Option<&Interface>) -> Option<Check> {
        let heard = self.watcher.drain(device.map(|device| device.index));
        self.changed = self.changed.max(heard);

        let now = Instant::now();
        if now < self.next_check() {
            return None;
        }
        let changed = self.changed.take();
        Some(Check { started: now, is_full: changed == Some(Changed::Anything) || now >= self.next_routine })
    }

    /// Sets the times of the next checks, after one that spent `reading_time` on reading.
    pub(super) fn schedule_after(&mut self, check: Check, reading_time: Duration) {
        self.earliest = Instant::now() + (PAUSE_WHEN_ASKED * reading_time).min(ROUTINE_INTERVAL);
        if check.is_full {
            let pause = (PAUSE_WHEN_ROUTINE * reading_time).clamp(ROUTINE_INTERVAL, 5 * ROUTINE_INTERVAL);
            self.next_routine = check.started + pause;
        }
    }

    fn next_check(&self) -> Instant {
        if self.changed.is_some() { self.earliest } else { self.next_routine }
    }
}
