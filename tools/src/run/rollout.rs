//! Replacing nodes one at a time: start the new build beside the old, see that it is well, drain the old, and stop that
//! once it has no player.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use net64_router::admin::Request;
use net64_router::status::{Node, NodeState, Status};
use rustix::process::{Pid, Signal};

use super::job::{Job, describe};
use super::orders::Caller;
use crate::deploy::{News, Order};
use crate::occupancy::Occupancy;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How long a new build must have been well before the old one is drained. An old one must have been empty for as long
/// before it is stopped, so that its last hand-offs end.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// The least time between two lines that say what is waited for.
const REPORT_INTERVAL: Duration = Duration::from_secs(5);

const MAX_WAITING: usize = 256;

/// The deploy that is under way, and those that wait for it.
pub(super) struct Rollouts {
    control: PathBuf,
    /// How long an old build has between SIGTERM and SIGKILL.
    grace: Duration,
    queue: VecDeque<Rollout>,
    next_poll: Instant,
}

struct Rollout {
    order: Order,
    caller: Caller,
    /// The jobs that are left. The first is being replaced.
    jobs: Range<usize>,
    replacement: Option<Replacement>,
}

/// How far one job's replacement has got.
struct Replacement {
    started: Instant,
    well_since: Option<Instant>,
    /// When the new build had first been well for long enough.
    proven_at: Option<Instant>,
    empty_since: Option<Instant>,
    /// When the old build was asked to end.
    stopped_at: Option<Instant>,
    /// The addresses of the old build's nodes that this has drained.
    drained: Vec<String>,
    next_report: Instant,
    reported: String,
}

impl Rollouts {
    pub(super) fn new(control: PathBuf, grace: Duration) -> Self {
        Self { control, grace, queue: VecDeque::new(), next_poll: Instant::now() }
    }

    /// Queues a deploy of some of so many jobs.
    pub(super) fn add(&mut self, order: Order, mut caller: Caller, job_count: usize) {
        let jobs = match order.node {
            Some(index) if index >= job_count => {
                return caller.tell(News::Failed(format!("there is no node {index}: the last is {}", job_count - 1)));
            }
            _ if self.queue.len() >= MAX_WAITING => {
                return caller.tell(News::Failed("too many deploys wait".to_owned()));
            }
            Some(index) => index..index + 1,
            None => 0..job_count,
        };
        if !self.queue.is_empty() {
            caller.tell(News::Progress("waiting for an earlier deploy to end".to_owned()));
        }
        self.queue.push_back(Rollout { order, caller, jobs, replacement: None });
    }

    /// Gives up every deploy, because the nodes are being stopped.
    pub(super) fn abandon(&mut self) {
        for mut rollout in self.queue.drain(..) {
            rollout.caller.tell(News::Failed("all nodes are being stopped".to_owned()));
        }
    }

    /// Returns when [`advance`](Self::advance) next has work.
    pub(super) fn due(&self) -> Option<Instant> {
        (!self.queue.is_empty()).then_some(self.next_poll)
    }

    pub(super) fn advance(&mut self, jobs: &mut [Job]) {
        let Some(rollout) = self.queue.front_mut().filter(|_| Instant::now() >= self.next_poll) else { return };
        self.next_poll = Instant::now() + POLL_INTERVAL;
        match rollout.advance(&mut jobs[rollout.jobs.start], &self.control, self.grace) {
            Ok(()) if !rollout.jobs.is_empty() => return,
            Ok(()) => rollout.caller.tell(News::Done),
            Err(error) => {
                if let Some(replacement) = &mut rollout.replacement {
                    replacement.undo_drains(&self.control);
                }
                rollout.caller.tell(News::Failed(format!("{error:#}")));
            }
        }
        self.queue.pop_front();
    }
}

impl Rollout {
    /// Takes the next step with the first job that is left.
    fn advance(&mut self, job: &mut Job, control: &Path, grace: Duration) -> Result<()> {
        let name = job.name().to_owned();
        if self.replacement.is_some() {
            if let Some(status) = job.take_failed_replacement() {
                bail!("the new build of {name} {}, and the old one goes on", describe(status));
            }
            ensure!(job.pid().is_some() && job.due().is_none(), "the new build of {name} has ended");
        }
        // A router that is restarting has every node again in a moment.
        let Ok(status) = Status::fetch(Some(control)) else { return Ok(()) };
        let Some(replacement) = &mut self.replacement else { return self.begin(job, &status) };

        let new = nodes_of(&status, job.pid());
        let is_well =
            !new.is_empty() && new.iter().all(|node| matches!(node.state, NodeState::Serving | NodeState::Draining));
        if !has_lasted(&mut replacement.well_since, is_well) {
            replacement.undo_drains(control);
            if replacement.proven_at.is_none() && replacement.started.elapsed() >= self.order.start_timeout {
                job.kill_replacement();
                bail!(
                    "the new build of {name} was not ready within {}",
                    humantime::format_duration(self.order.start_timeout)
                );
            }
            replacement.report(&mut self.caller, format!("{name}: waiting for the new build to be ready"));
            return Ok(());
        }

        let proven_at = *replacement.proven_at.get_or_insert_with(Instant::now);
        if job.previous_pid().is_none() {
            self.caller.tell(News::Progress(format!("{name} has been replaced")));
            self.replacement = None;
            self.jobs.start += 1;
            return Ok(());
        }
        if let Some(stopped_at) = replacement.stopped_at {
            if stopped_at.elapsed() >= grace {
                job.signal_previous(Signal::KILL);
            }
            return Ok(());
        }

        let old = nodes_of(&status, job.previous_pid());
        for node in old.iter().filter(|node| node.state != NodeState::Draining) {
            replacement.drained.extend(set_draining(control, &node.address, true));
        }
        let is_old = |node: &Node| old.iter().any(|old| old.address == node.address);
        let Ok(occupancy) = Occupancy::fetch(Some(control), is_old) else { return Ok(()) };
        let is_overdue = self.order.drain_timeout.is_some_and(|timeout| proven_at.elapsed() >= timeout);
        if has_lasted(&mut replacement.empty_since, occupancy.is_empty()) || is_overdue {
            job.signal_previous(Signal::TERM);
            job.signal_previous(Signal::CONT);
            replacement.stopped_at = Some(Instant::now());
        } else if !occupancy.is_empty() {
            replacement.report(&mut self.caller, format!("{name}: {occupancy}"));
        }
        Ok(())
    }

    fn begin(&mut self, job: &mut Job, status: &Status) -> Result<()> {
        let name = job.name().to_owned();
        ensure!(
            nodes_of(status, job.pid()).iter().all(|node| !node.preloaded),
            "{name} is an unmodified server, which cannot share its port with a new build: end it, and it is started again"
        );
        ensure!(job.previous_pid().is_none(), "{name} still has an old build running");
        job.start_replacement()?;
        self.caller.tell(News::Progress(format!("{name}: the new build has started")));
        let now = Instant::now();
        self.replacement = Some(Replacement {
            started: now,
            well_since: None,
            proven_at: None,
            empty_since: None,
            stopped_at: None,
            drained: Vec::new(),
            next_report: now + 2 * SETTLING_TIME,
            reported: String::new(),
        });
        Ok(())
    }
}

impl Replacement {
    /// Gives the old build new sessions again.
    fn undo_drains(&mut self, control: &Path) {
        for address in self.drained.drain(..) {
            set_draining(control, &address, false);
        }
    }

    fn report(&mut self, caller: &mut Caller, line: String) {
        if Instant::now() >= self.next_report && line != self.reported {
            self.next_report = Instant::now() + REPORT_INTERVAL;
            self.reported.clone_from(&line);
            caller.tell(News::Progress(line));
        }
    }
}

/// Notes whether something holds now, and returns whether it has done so for the [`SETTLING_TIME`].
fn has_lasted(since: &mut Option<Instant>, holds: bool) -> bool {
    *since = holds.then(|| since.unwrap_or_else(Instant::now));
    since.is_some_and(|since| since.elapsed() >= SETTLING_TIME)
}

/// Returns the node's address, unless the node has left.
fn set_draining(control: &Path, address: &str, draining: bool) -> Option<String> {
    Request::Drain { node: address.to_owned(), draining }.ask(Some(control)).ok()
}

/// Returns the nodes of a job's process, and of all that it has started.
fn nodes_of(status: &Status, leader: Option<u32>) -> Vec<&Node> {
    let group_of = |node: &Node| rustix::process::getpgid(Some(Pid::from_raw(node.pid as i32)?)).ok();
    let is_in_group = |node: &&Node| group_of(node).is_some_and(|group| Some(group.as_raw_pid() as u32) == leader);
    status.nodes.iter().filter(is_in_group).collect()
}
