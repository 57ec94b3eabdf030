//! The old router's side of a takeover.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::event::PollFlags;
use tracing::{info, warn};

use super::messages::{GivenMemory, Handover, ListFileOffer, Offer, ServedPort, Step, network_namespace};
use crate::config::Lists;
use crate::listeners::Listeners;
use crate::protocol::channel::Channel;
use crate::router::Router;
use crate::sys::{PollSet, current_user};

/// How long the old router waits for the next step while it still serves.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the old router waits for the new one whenever its control thread does nothing else, as during the pause.
const BLOCKING_TIMEOUT: Duration = Duration::from_secs(1);

/// How long nodes get to move to the new router. One that takes longer loses the replies that it sends before it does.
const MOVE_TIMEOUT: Duration = Duration::from_secs(1);

/// The takeover of this router by another, of which at most one is under way.
#[derive(Default)]
pub(crate) struct Upgrade {
    successor: Option<Successor>,
}

/// A router that has begun to take over.
struct Successor {
    channel: Channel,
    /// When it must have asked for its next step.
    deadline: Instant,
    /// Whether the queues have been released to it.
    has_queues: bool,
    /// Whether it has been sent the list file.
    has_lists: bool,
}

enum Progress {
    UnderWay,
    Committed,
}

/// A takeover that this router has agreed to. It must not serve again, and is to [retire](Self::retire).
#[must_use]
pub(crate) struct Committed {
    channel: Channel,
}

impl Upgrade {
    /// Answers a request to take over with an offer, or with a refusal.
    pub(crate) fn begin(&mut self, channel: Channel, user: u32, router: &Router<'_>, listeners: &Listeners) {
        match self.check_may_begin(user).and_then(|()| send_offer(&channel, router, listeners)) {
            Ok(()) => {
                let deadline = Instant::now() + STEP_TIMEOUT;
                self.successor = Some(Successor { channel, deadline, has_queues: false, has_lists: false });
            }
            Err(error) => channel.refuse(&error),
        }
    }

    /// Returns whether another router has had the offer, and may yet take over.
    pub(crate) fn is_under_way(&self) -> bool {
        self.successor.is_some()
    }

    fn check_may_begin(&self, user: u32) -> Result<()> {
        // The caller would be given the XDP link and every node.
        ensure!(user == 0 || user == current_user(), "only root and the router's own user may take over");
        ensure!(self.successor.is_none(), "another router is taking over already");
        Ok(())
    }

    /// Has the control thread woken when [`advance`](Self::advance) has work.
    pub(crate) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        if let Some(successor) = &self.successor {
            set.wake_on(successor.channel.as_fd(), PollFlags::IN);
            set.wake_by(successor.deadline);
        }
    }

    /// Takes the step that the new router has asked for, if any. If that router has failed, this one goes on as before.
    pub(crate) fn advance(&mut self, router: &mut Router<'_>) -> Option<Committed> {
        let mut successor = self.successor.take()?;
        match successor.take_step(router) {
            Ok(Progress::UnderWay) => self.successor = Some(successor),
            Ok(Progress::Committed) => return Some(Committed { channel: successor.channel }),
            Err(error) => {
                warn!("going on, because the router that was taking over failed: {error:#}");
                successor.channel.refuse(&error);
                router.datapath_mut().reclaim_queues();
            }
        }
        None
    }
}

fn send_offer(channel: &Channel, router: &Router<'_>, listeners: &Listeners) -> Result<()> {
    let mut offer = Offer {
        user: current_user(),
        network_namespace: network_namespace()?,
        hash_key: router.resources().hash_key,
        link: None,
        more_links: Vec::new(),
        has_metrics: false,
        has_list_file: true,
        lists: Lists::new(),
    };
    let mut descriptors = vec![listeners.lock()];
    for (link, descriptor) in router.datapath().offer_links() {
        match offer.link {
            None => offer.link = Some(link),
            Some(_) => offer.more_links.push(link),
        }
        descriptors.push(descriptor);
    }
    if let Some(metrics) = listeners.metrics() {
        offer.has_metrics = true;
        descriptors.push(metrics.as_fd());
    }
    channel.send(&offer, &descriptors, BLOCKING_TIMEOUT)
}

impl Successor {
    fn take_step(&mut self, router: &mut Router<'_>) -> Result<Progress> {
        let Some(line) = self.channel.next_line()? else {
            ensure!(Instant::now() < self.deadline, "it took too long");
            return Ok(Progress::UnderWay);
        };
        self.deadline = Instant::now() + STEP_TIMEOUT;

        match serde_json::from_slice(&line)? {
            Step::Lists => {
                let offer = ListFileOffer { is_complete: router.lists().is_complete() };
                self.channel.send(&offer, &[router.lists().export()?.as_fd()], BLOCKING_TIMEOUT)?;
                self.has_lists = true;
                Ok(Progress::UnderWay)
            }
            Step::Release => {
                ensure!(self.has_lists, "the new router is of an earlier release, so stop this one first");
                self.has_queues = true;
                router.datapath_mut().release_queues();
                self.channel.send(&(), &[], BLOCKING_TIMEOUT)?;
                Ok(Progress::UnderWay)
            }
            Step::Pause if self.has_queues => {
                let ports = router.datapath().ports();
                ports.pause();
                if let Err(error) = self.hand_over(router) {
                    ports.resume();
                    return Err(error);
                }
                Ok(Progress::Committed)
            }
            step => bail!("{step:?} came out of turn"),
        }
    }

    /// Sends all that this router has, and agrees when the new router commits.
    fn hand_over(&mut self, router: &Router<'_>) -> Result<()> {
        let mut handover =
            Handover { state: router.saved_state(), connected: Vec::new(), ports: Vec::new(), memories: Vec::new() };
        let mut descriptors = vec![router.resources().files.session_file()];
        for node in router.nodes().iter() {
            if let Some(connection) = node.connection() {
                handover.connected.push(node.address().to_bits());
                descriptors.push(connection);
            }
        }
        for port in router.datapath().ports().served() {
            handover.ports.push(ServedPort { number: port.number(), socket_count: port.sockets().count() });
            descriptors.extend(port.sockets().map(|socket| socket.as_fd()));
        }
        let memories = router.nodes().memory_to_pass_on();
        for memory in &memories {
            handover.memories.push(GivenMemory { user: memory.user, has_files: memory.files.is_some() });
            descriptors.extend(memory.files.iter().flat_map(|files| files.files()));
        }
        self.channel.send(&handover, &descriptors, BLOCKING_TIMEOUT)?;

        let step: Step = self.channel.receive(BLOCKING_TIMEOUT)?;
        ensure!(step == Step::Commit, "it did not commit");
        self.channel.send(&(), &[], BLOCKING_TIMEOUT)
    }
}

impl Committed {
    /// Waits until the new router serves, and then until the nodes have moved to it.
    pub(crate) fn retire(mut self, router: &mut Router<'_>) {
        // However this ends, the nodes must look at their connections.
        _ = self.channel.receive::<Step>(BLOCKING_TIMEOUT);
        router.datapath_mut().leave_links();
        info!(event = "replaced", "another router has taken over");
        router.hand_over_nodes(MOVE_TIMEOUT);
    }
}
