//! Replacing nodes one at a time: start the new build beside the old, see that it is well, drain the old, and stop that
//! once it has no player. To turn back, the two swap their roles.

use std::collections::{BTreeSet, VecDeque};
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

const ABORTED: &str = "the deploy was aborted";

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

/// How far one job's replacement has got. *New* and *old* are the job's own process and its previous one.
struct Replacement {
    /// Why the builds have swapped their roles, if they have.
    turned_back: Option<String>,
    unwell_since: Instant,
    well_since: Option<Instant>,
    /// When the new build had first been well for long enough.
    proven_at: Option<Instant>,
    empty_since: Option<Instant>,
    /// When the old build was asked to end.
    stopped_at: Option<Instant>,
    /// The addresses of the new build's nodes that have been seen to serve.
    have_served: BTreeSet<String>,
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

    /// Turns the deploy that is under way back, and drops those that wait.
    pub(super) fn abort(&mut self, mut caller: Caller, jobs: &mut [Job]) {
        for mut waiting in self.queue.drain(self.queue.len().min(1)..) {
            waiting.caller.tell(News::Kept(ABORTED.to_owned()));
        }
        let Some(rollout) = self.queue.front_mut() else {
            return caller.write(&News::Failed("no deploy is under way".to_owned()));
        };
        rollout.jobs.end = rollout.jobs.start + 1;
        match &mut rollout.replacement {
            Some(replacement) => {
                replacement.turn_back(&mut jobs[rollout.jobs.start], &self.control, ABORTED.to_owned())
            }
            None => self.queue.drain(..).for_each(|mut rollout| rollout.caller.tell(News::Kept(ABORTED.to_owned()))),
        }
        caller.write(&News::Done);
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
        let job = &mut jobs[rollout.jobs.start];
        match rollout.advance(job, &self.control, self.grace) {
            Ok(()) if !rollout.jobs.is_empty() => return,
            Ok(()) => rollout.caller.tell(News::Done),
            Err(error) => {
                if let Some(replacement) = &mut rollout.replacement {
                    replacement.undo_drains(&self.control);
                }
                let news = if job.pid().is_some() { News::Kept } else { News::Failed };
                rollout.caller.tell(news(format!("{error:#}")));
            }
        }
        self.queue.pop_front();
    }
}

impl Rollout {
    /// Takes the next step with the first job that is left.
    fn advance(&mut self, job: &mut Job, control: &Path, grace: Duration) -> Result<()> {
        let name = job.name().to_owned();
        if let Some(replacement) = &self.replacement {
            match job.take_failed_replacement().map(describe) {
                Some(end) if replacement.turned_back.is_some() => {
                    bail!("the old build of {name} {end}, and the new one goes on")
                }
                Some(end) => bail!(
                    "the new build of {name} {end}, and the old one goes on without any players that it had given up"
                ),
                None => ensure!(job.pid().is_some() && job.due().is_none(), "the new build of {name} has ended"),
            }
        }
        // A router that is restarting has every node again in a moment.
        let Ok(status) = Status::fetch(Some(control)) else { return Ok(()) };
        let Some(replacement) = &mut self.replacement else { return self.begin(job, &status) };

        let (new, old) = (nodes_of(&status, job.pid()), nodes_of(&status, job.previous_pid()));
        if let Some(reason) = replacement.turned_back.as_ref().filter(|_| job.previous_pid().is_none()) {
            bail!("{reason}, and the old build of {name} goes on");
        }
        if let Some(stopped_at) = replacement.stopped_at.filter(|_| job.previous_pid().is_some()) {
            if stopped_at.elapsed() >= grace {
                job.end_previous(Signal::KILL);
            }
            return Ok(());
        }
        if replacement.has_been_drained(&new) && replacement.turned_back.is_none() && job.previous_pid().is_some() {
            replacement.turn_back(job, control, "the new build was drained".to_owned());
            return Ok(());
        }

        // A build that has attached may still be loading, or hang before its loop. But some nodes only ever send.
        let any_receives = |nodes: &[&Node]| nodes.iter().any(|node| node.receives);
        let is_well = !new.is_empty()
            && new.iter().all(|node| matches!(node.state, NodeState::Serving | NodeState::Draining))
            && (any_receives(&new) || !any_receives(&old));
        if !has_lasted(&mut replacement.well_since, is_well) {
            replacement.undo_drains(control);
            if !is_well && replacement.unwell_since.elapsed() >= self.order.start_timeout {
                let timeout = humantime::format_duration(self.order.start_timeout);
                // After a turn back, this keeps the new build instead.
                job.turn_back();
                job.end_previous(Signal::KILL);
                let which = if replacement.turned_back.is_some() { "old" } else { "new" };
                bail!("the {which} build of {name} was not ready within {timeout}");
            }
            replacement.report(&mut self.caller, format!("{name}: waiting for the build to be ready"));
            return Ok(());
        }

        replacement.unwell_since = Instant::now();
        let proven_at = *replacement.proven_at.get_or_insert_with(Instant::now);
        if job.previous_pid().is_none() {
            self.caller.tell(News::Progress(format!("{name} has been replaced")));
            self.replacement = None;
            self.jobs.start += 1;
            return Ok(());
        }
        for node in old.iter().filter(|node| node.state != NodeState::Draining) {
            replacement.drained.extend(set_draining(control, &node.address, true));
        }
        let is_old = |node: &Node| old.iter().any(|old| old.address == node.address);
        let Ok(occupancy) = Occupancy::fetch(Some(control), is_old) else { return Ok(()) };
        let is_overdue = self.order.drain_timeout.is_some_and(|timeout| proven_at.elapsed() >= timeout);
        if has_lasted(&mut replacement.empty_since, occupancy.is_empty()) || is_overdue {
            job.end_previous(Signal::TERM);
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
        // That is a build which an earlier deploy has killed.
        if job.previous_pid().is_some() {
            return Ok(());
        }
        job.start_replacement()?;
        self.caller.tell(News::Progress(format!("{name}: the new build has started")));
        self.replacement = Some(Replacement::new(None));
        Ok(())
    }
}

impl Replacement {
    fn new(turned_back: Option<String>) -> Self {
        let now = Instant::now();
        Self {
            turned_back,
            unwell_since: now,
            well_since: None,
            proven_at: None,
            empty_since: None,
            stopped_at: None,
            have_served: BTreeSet::new(),
            drained: Vec::new(),
            next_report: now + 2 * SETTLING_TIME,
            reported: String::new(),
        }
    }

    /// Has the old build replace the new one, unless it does so already or has been asked to end.
    fn turn_back(&mut self, job: &mut Job, control: &Path, reason: String) {
        if self.turned_back.is_none() && job.turn_back() {
            self.undo_drains(control);
            *self = Self::new(Some(reason));
        }
    }

    /// Whether any of the new build's nodes is draining, and has not been so from its start.
    fn has_been_drained(&mut self, new: &[&Node]) -> bool {
        let in_state = |state| new.iter().filter(move |node| node.state == state).map(|node| &node.address);
        self.have_served.extend(in_state(NodeState::Serving).cloned());
        in_state(NodeState::Draining).any(|address| self.have_served.contains(address))
    }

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
