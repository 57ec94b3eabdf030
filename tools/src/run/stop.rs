//! Asking jobs to stop, and killing those that do not.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::job::Job;
use crate::signals::Signals;
use crate::text::say;

/// A stop that is under way.
pub(super) struct Stop {
    /// When the jobs that are left will be killed, if that is still to come.
    pub(super) kill_at: Option<Instant>,
    /// Whether a signal has asked this process to stop meanwhile.
    pub(super) is_interrupted: bool,
}

impl Stop {
    /// Sends the jobs `signal`, and gives them `grace` to end.
    pub(super) fn begin(jobs: &[Job], signal: Signal, grace: Duration) -> Self {
        for job in jobs {
            job.signal(signal);
            // A process that is suspended would not act on that.
            job.signal(Signal::CONT);
        }
        Self { kill_at: Instant::now().checked_add(grace), is_interrupted: false }
    }

    /// Returns whether all the jobs have ended, and kills them once their grace is over. Only Ctrl-C ends the grace
    /// early, since `timeout` and the like send their one SIGTERM twice.
    pub(super) fn is_done(&mut self, jobs: &mut [Job], signals: &mut Signals) -> bool {
        let caught = signals.take();
        self.is_interrupted |= caught.iter().any(|signal| [SIGINT, SIGTERM].contains(signal));
        for job in jobs.iter_mut() {
            job.reap();
        }

        let running = || jobs.iter().filter(|job| job.pid().is_some());
        if caught.contains(&SIGINT) || self.kill_at.is_some_and(|kill_at| kill_at <= Instant::now()) {
            self.kill_at = None;
            for job in running() {
                say(format_args!("{} has not stopped, and is killed", job.name()));
                job.signal(Signal::KILL);
            }
        }
        running().next().is_none()
    }
}
