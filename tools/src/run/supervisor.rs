//! Keeping the router and the nodes running, and stopping them in order.

use std::fs::File;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use net64_router::status::Status;
use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR2};

use super::job::{Job, describe};
use super::orders::{Caller, OrderSocket};
use super::rollout::Rollouts;
use super::stop::Stop;
use super::watch::Watch;
use crate::deploy::Order;
use crate::router::STOP_UNDER_RUN;
use crate::signals::Signals;
use crate::text::say;

/// How long the router has to stop before it is killed. It stops within milliseconds, unless something is badly wrong.
const ROUTER_GRACE: Duration = Duration::from_secs(10);

/// How often a router that has taken over is asked whether it still runs. It is not our child, so no signal tells.
const SUCCESSOR_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// When a node that has ended is started again.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Restart {
    Always,
    OnFailure,
    Never,
}

pub(super) struct Options {
    /// The router's control path.
    pub(super) control: PathBuf,
    pub(super) restart: Restart,
    /// The exit status by which a node has everything stopped.
    pub(super) fatal_status: Option<u8>,
    /// Whether any failure of a node makes this process fail.
    pub(super) is_exit_strict: bool,
    /// How long a node has between SIGTERM and SIGKILL.
    pub(super) grace: Duration,
    /// Who may order a deploy, besides root.
    pub(super) users: Vec<u32>,
}

pub(super) struct Supervisor {
    router: Job,
    /// This becomes readable when somebody else has asked the router to stop.
    stop_requests: UnixStream,
    nodes: Vec<Job>,
    watch: Watch,
    rollouts: Rollouts,
    options: Options,
    /// When to ask next whether a router that has taken over from ours still runs.
    next_successor_poll: Option<Instant>,
    /// The exit code of the latest node that failed and was not started again.
    exit_code: ExitCode,
}

impl Supervisor {
    pub(super) fn new(router: Job, stop_requests: UnixStream, nodes: Vec<Job>, watch: Watch, options: Options) -> Self {
        let rollouts = Rollouts::new(options.control.clone(), options.grace);
        Self {
            router,
            stop_requests,
            nodes,
            watch,
            rollouts,
            options,
            next_successor_poll: None,
            exit_code: ExitCode::SUCCESS,
        }
    }

    /// Runs the router and the nodes until a signal comes or nothing is left to run, and then stops them.
    pub(super) fn run(mut self) -> Result<ExitCode> {
        let mut signals = Signals::catch(&[SIGINT, SIGTERM, SIGHUP, SIGCHLD, SIGUSR2])?;
        let outcome = match self.start(&mut signals) {
            Ok(true) => Ok(self.supervise(&mut signals)),
            Ok(false) => Ok(ExitCode::SUCCESS),
            Err(error) => Err(error),
        };

        // The nodes stop first, so that their last replies leave.
        self.stop_nodes(&mut signals);
        self.stop_router(&mut signals);
        match outcome? {
            code if code == ExitCode::SUCCESS && self.options.is_exit_strict => Ok(self.report_failed_nodes()),
            code => Ok(code),
        }
    }

    /// Names each node that has ever failed, and returns the exit code of the last of them.
    fn report_failed_nodes(&self) -> ExitCode {
        let mut code = ExitCode::SUCCESS;
        for node in &self.nodes {
            if let Some(status) = node.last_failure() {
                say(format_args!("{} has failed during this run: it {}", node.name(), describe(status)));
                code = code_of(status);
            }
        }
        code
    }

    /// Starts the router and then the nodes. Returns false if a signal interrupted that.
    ///
    /// What goes wrong here is a mistake in the command, which no retry would mend.
    fn start(&mut self, signals: &mut Signals) -> Result<bool> {
        self.router.start()?;
        while !Status::fetch(Some(&self.options.control)).is_ok_and(|status| Some(status.pid) == self.router.pid()) {
            if self.router.reap().is_some() {
                bail!("the router did not start");
            }
            signals.wait(&[], Some(Duration::from_millis(10)));
            if signals.take().iter().any(|signal| ![SIGCHLD, SIGUSR2].contains(signal)) {
                return Ok(false);
            }
        }

        for node in &mut self.nodes {
            node.start()?;
        }
        Ok(true)
    }

    fn supervise(&mut self, signals: &mut Signals) -> ExitCode {
        let had_terminal = has_terminal();
        let orders = OrderSocket::bind(&self.options.control, self.options.users.clone())
            .inspect_err(|error| say(format_args!("only SIGUSR2 can start a deploy: {error:#}")))
            .ok();
        loop {
            if self.handle_signals(signals, had_terminal).is_break() || self.check_router().is_break() {
                return ExitCode::SUCCESS;
            }
            if self.check_nodes().is_break() {
                return self.exit_code;
            }
            if self.check_watched_files(signals).is_break() {
                return ExitCode::SUCCESS;
            }

            if let Some((order, caller)) = orders.as_ref().and_then(OrderSocket::take) {
                if order.abort {
                    self.rollouts.abort(caller, &mut self.nodes);
                } else {
                    self.rollouts.add(order, caller, self.nodes.len());
                }
            }
            self.rollouts.advance(&mut self.nodes);

            let nodes_are_done = self.nodes.iter().all(|node| node.pid().is_none() && node.due().is_none());
            if nodes_are_done && self.watch.due().is_none() {
                return self.exit_code;
            }

            self.nodes.iter_mut().chain([&mut self.router]).for_each(Job::start_if_due);
            let watched =
                Vec::from_iter([self.stop_requests.as_fd()].into_iter().chain(orders.as_ref().map(AsFd::as_fd)));
            let is_asked_to_stop = signals.wait(&watched, time_until(self.next_deadline()));
            if is_asked_to_stop {
                return ExitCode::SUCCESS;
            }
        }
    }

    /// Acts on the signals that have come, and breaks if one of them asks to stop.
    fn handle_signals(&mut self, signals: &mut Signals, had_terminal: bool) -> ControlFlow<()> {
        for signal in signals.take() {
            match signal {
                SIGCHLD => {}
                SIGUSR2 => self.rollouts.add(Order::default(), Caller::default(), self.nodes.len()),
                // The terminal has hung up. Any other SIGHUP asks for a reload.
                SIGHUP if has_terminal() != had_terminal => return ControlFlow::Break(()),
                SIGHUP if self.next_successor_poll.is_some() => {
                    say(format_args!("another router has taken over: signal that"));
                }
                SIGHUP => self.router.signal(Signal::HUP),
                _ => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    /// Schedules a restart if the router has failed, and breaks if it was stopped for good.
    fn check_router(&mut self) -> ControlFlow<()> {
        match self.router.reap() {
            Some(status) if !status.success() => self.router.schedule_restart(&describe(status)),
            // A router that exits cleanly may have been taken over.
            Some(_) => self.next_successor_poll = Some(Instant::now()),
            None => {}
        }

        if self.next_successor_poll.take_if(|due| *due <= Instant::now()).is_some() {
            if Status::fetch(Some(&self.options.control)).is_ok() {
                self.next_successor_poll = Some(Instant::now() + SUCCESSOR_POLL_INTERVAL);
            } else if net64_router::has_saved_state(&self.options.control) {
                self.router.schedule_restart("has gone");
            } else {
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    /// Reaps the nodes that have ended, and schedules the restarts that `--restart` asks for. Breaks if a node has
    /// exited with the fatal status.
    fn check_nodes(&mut self) -> ControlFlow<()> {
        for node in &mut self.nodes {
            let Some(status) = node.reap() else { continue };
            if self.options.fatal_status.is_some_and(|fatal| status.code() == Some(fatal.into())) {
                say(format_args!("{} {}, which is fatal; stopping", node.name(), describe(status)));
                self.exit_code = code_of(status);
                return ControlFlow::Break(());
            }

            let restarts = match self.options.restart {
                Restart::Always => true,
                Restart::OnFailure => !status.success(),
                Restart::Never => false,
            };
            if restarts {
                node.schedule_restart(&describe(status));
                continue;
            }

            say(format_args!("{} {}", node.name(), describe(status)));
            if !status.success() {
                self.exit_code = code_of(status);
            }
        }
        ControlFlow::Continue(())
    }

    /// Restarts the nodes if a watched file has changed, and breaks if a signal interrupts that.
    fn check_watched_files(&mut self, signals: &mut Signals) -> ControlFlow<()> {
        if self.watch.has_changed() {
            say(format_args!("a watched file has changed; starting again"));
            let interrupted = self.stop_nodes(signals);
            if interrupted {
                return ControlFlow::Break(());
            }
            for node in &mut self.nodes {
                node.start_afresh();
            }
        }
        ControlFlow::Continue(())
    }

    /// Stops the nodes, and returns whether a signal asked to stop meanwhile. They may need the router for their last
    /// work, so it is still restarted if it crashes.
    fn stop_nodes(&mut self, signals: &mut Signals) -> bool {
        self.rollouts.abandon();
        let mut stop = Stop::begin(&self.nodes, Signal::TERM, self.options.grace);
        while !stop.is_done(&mut self.nodes, signals) {
            // If the router has been stopped for good, `supervise` must still find that out.
            if self.check_router().is_break() {
                self.next_successor_poll = Some(Instant::now() + SUCCESSOR_POLL_INTERVAL);
            }
            self.router.start_if_due();
            let deadlines = [stop.kill_at, self.router.due(), self.next_successor_poll];
            signals.wait(&[], time_until(deadlines.into_iter().flatten().min()));
        }
        stop.is_interrupted
    }

    fn stop_router(&mut self, signals: &mut Signals) {
        let router = std::slice::from_mut(&mut self.router);
        let mut stop = Stop::begin(router, STOP_UNDER_RUN, ROUTER_GRACE);
        while !stop.is_done(router, signals) {
            signals.wait(&[], time_until(stop.kill_at));
        }
    }

    /// Returns when there is next something to do, unless only a signal can bring that about.
    fn next_deadline(&self) -> Option<Instant> {
        let starts = self.nodes.iter().chain([&self.router]).filter_map(Job::due);
        starts.chain(self.watch.due()).chain(self.rollouts.due()).chain(self.next_successor_poll).min()
    }
}

fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

fn time_until(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}

/// Returns the exit code that a shell would report.
fn code_of(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
