//! One child process, with all that it starts in turn.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_abi::control::TAKEOVER_VARIABLE;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::exec::Lookout;
use crate::text::say;

/// The pause before the first restart. Each further one is twice as long.
const FIRST_PAUSE: Duration = Duration::from_millis(100);

/// The longest pause before a restart. A process that has run for this long was healthy, and the pauses start again
/// from the first.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A command that is run, and can be run again after it ends.
pub(super) struct Job {
    name: String,
    command: Command,
    core: Option<usize>,
    /// The control path of the router that each process is meant to be a node of, if any.
    control: Option<PathBuf>,
    running: Option<Running>,
    /// The process that `running` is replacing, until that has ended.
    previous: Option<Running>,
    /// Whether `previous` has been asked to end, and so cannot be fallen back on.
    is_previous_ending: bool,
    /// How a replacement ended while the process before it still ran.
    failed_replacement: Option<ExitStatus>,
    /// When the job should be started, if it should.
    due: Option<Instant>,
    next_pause: Duration,
    /// How the latest process that failed ended. A later success does not clear it.
    last_failure: Option<ExitStatus>,
}

struct Running {
    child: Child,
    started: Instant,
}

impl Running {
    /// Sends a signal to the whole process group.
    fn signal(&self, signal: Signal) {
        _ = rustix::process::kill_process_group(Pid::from_child(&self.child), signal);
    }

    /// Takes a process that has ended out of its place, and returns how it ended and for how long it ran.
    fn reap(place: &mut Option<Self>) -> Option<(ExitStatus, Duration)> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        rustix::process::waitid(WaitId::Pid(Pid::from_child(&place.as_ref()?.child)), options).ok()??;

        // Children that the process left behind would keep its port. Until it is reaped, the group's id cannot be
        // anybody else's.
        let mut ended = place.take()?;
        ended.signal(Signal::KILL);
        Some((ended.child.wait().ok()?, ended.started.elapsed()))
    }
}

impl Job {
    /// Prepares a job, whose process gets the signal `orphaned` if this process dies.
    pub(super) fn new(name: String, mut command: Command, core: Option<usize>, orphaned: Signal) -> Self {
        // The process gets a group of its own, so that Ctrl-C stops each job in its turn, and a wrapper script's
        // children are stopped too.
        command.process_group(0);
        net64_testbed::die_with_spawning_thread(&mut command, orphaned);
        Self {
            name,
            command,
            core,
            control: None,
            running: None,
            previous: None,
            is_previous_ending: false,
            failed_replacement: None,
            due: None,
            next_pause: FIRST_PAUSE,
            last_failure: None,
        }
    }

    /// Has the user told if a process has one of this router's ports, and the preload library has not reached it.
    pub(super) fn with_lookout(self, control: PathBuf) -> Self {
        Self { control: Some(control), ..self }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Returns the process's id while it runs.
    pub(super) fn pid(&self) -> Option<u32> {
        self.running.as_ref().map(|running| running.child.id())
    }

    /// Returns when the job should be started, if it should.
    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Starts the job if that is due. If it does not start, another try is scheduled.
    pub(super) fn start_if_due(&mut self) {
        let is_due = self.due.is_some_and(|due| due <= Instant::now());
        if is_due && let Err(error) = self.start() {
            self.schedule_restart(&format!("did not start ({error:#})"));
        }
    }

    pub(super) fn start(&mut self) -> Result<()> {
        self.due = None;
        // A child starts with its parent's cores, so its first thread and its memory are in their place from the start.
        net64_router::on_core(self.core, || {
            let child = self.command.spawn().with_context(|| format!("cannot run {:?}", self.command.get_program()))?;
            self.running = Some(Running { child, started: Instant::now() });
            Ok(())
        })?;
        if let Some((running, control)) = self.running.as_ref().zip(self.control.clone()) {
            let lookout = Lookout::new(Pid::from_child(&running.child), Some(control));
            _ = std::thread::Builder::new().spawn(move || lookout.map(Lookout::keep));
        }
        Ok(())
    }

    /// Starts another process beside the one that runs, which may take that one's port over.
    pub(super) fn start_replacement(&mut self) -> Result<()> {
        self.previous = self.running.take();
        self.is_previous_ending = false;
        self.failed_replacement = None;
        self.command.env(TAKEOVER_VARIABLE, "1");
        let outcome = self.start();
        self.command.env_remove(TAKEOVER_VARIABLE);
        outcome.inspect_err(|_| self.running = self.previous.take())
    }

    /// Returns the id of the process that is being replaced, while that runs.
    pub(super) fn previous_pid(&self) -> Option<u32> {
        self.previous.as_ref().map(|previous| previous.child.id())
    }

    /// Returns how a replacement has ended, if the process before it is the job's own again.
    pub(super) fn take_failed_replacement(&mut self) -> Option<ExitStatus> {
        self.failed_replacement.take()
    }

    /// Makes the previous process the job's own again, and its replacement the previous one. Returns false if it is too late.
    pub(super) fn turn_back(&mut self) -> bool {
        let can_turn = self.previous.is_some() && !self.is_previous_ending;
        if can_turn {
            std::mem::swap(&mut self.running, &mut self.previous);
        }
        can_turn
    }

    /// Sends the previous process a signal that is to end it.
    pub(super) fn end_previous(&mut self, signal: Signal) {
        self.is_previous_ending = true;
        self.previous.iter().for_each(|previous| [signal, Signal::CONT].into_iter().for_each(|it| previous.signal(it)));
    }

    /// Sends a signal to the job's processes, and to all that they have started.
    pub(super) fn signal(&self, signal: Signal) {
        self.running.iter().chain(&self.previous).for_each(|running| running.signal(signal));
    }

    /// Returns how the job's last process ended, if that has ended since the last call.
    pub(super) fn reap(&mut self) -> Option<ExitStatus> {
        let previous = Running::reap(&mut self.previous);
        let latest = Running::reap(&mut self.running);
        for (status, _) in previous.iter().chain(&latest).filter(|(status, _)| !status.success()) {
            self.last_failure = Some(*status);
        }
        let (status, lifetime) = latest?;
        if self.turn_back() {
            self.failed_replacement = Some(status);
            return None;
        }
        self.end_previous(Signal::KILL);
        if lifetime >= LONGEST_PAUSE {
            self.next_pause = FIRST_PAUSE;
        }
        Some(status)
    }

    /// Returns how the latest process that failed ended, if any has failed.
    pub(super) fn last_failure(&self) -> Option<ExitStatus> {
        self.last_failure
    }

    /// Schedules the next start after a pause, and says so.
    pub(super) fn schedule_restart(&mut self, what_happened: &str) {
        let pause = self.next_pause;
        self.due = Some(Instant::now() + pause);
        self.next_pause = (2 * pause).min(LONGEST_PAUSE);
        say(format_args!("{} {what_happened}; starting it again in {pause:?}", self.name));
    }

    /// Schedules the next start for now, and forgets the earlier failures.
    pub(super) fn start_afresh(&mut self) {
        self.due = Some(Instant::now());
        self.next_pause = FIRST_PAUSE;
    }
}

/// Says how a process ended.
pub(super) fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal().and_then(signal_hook::low_level::signal_name)) {
        (Some(code), _) => format!("exited with {code}"),
        (_, Some(signal)) => format!("was ended by {signal}"),
        _ => format!("ended ({status})"),
    }
}
