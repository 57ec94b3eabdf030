//! One thread of the packet path: it takes turns while there is work, and then naps, spins or sleeps.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use shm_ring::{WaitStrategy, Waiter};

use super::poller::Poller;
use super::progress::{Progress, Sleep};
use super::receive_loop::ReceiveLoop;
use super::tx_worker::TxWorker;
use super::wakers::Bell;

/// How long a busy loop goes without asking which kernel sockets are readable, which takes a system call. Beside AF_XDP
/// the sockets carry only the packets of flows that have no lease.
const COMPANION_POLL_INTERVAL: Duration = Duration::from_micros(500);

/// How long a busy loop goes without asking which kernel sockets are readable, when they carry all of its packets.
const SOCKET_POLL_INTERVAL: Duration = Duration::from_micros(50);

/// How long a spin goes without looking at sockets, timers and jobs.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// Work from the control thread.
pub(super) type Job = Box<dyn FnOnce(&mut Worker<'_>) + Send>;

/// What one thread runs: a receive loop, a TX worker, or both.
pub(super) struct Worker<'a> {
    receive: Option<ReceiveLoop<'a>>,
    transmit: Option<TxWorker<'a>>,
    poller: Poller,
    jobs: mpsc::Receiver<Job>,
    /// Keeps the thread's bell open. Closing it would take the last ring, which ends the thread, out of the poller.
    _bell: Arc<Bell>,
    strategy: WaitStrategy,
    waiter: Waiter,
    /// When a busy loop next polls. It is `None` just after a poll, when the time is not known.
    next_poll: Option<Instant>,
    /// Whether a nap was broken before its time, and the loop has taken no packets since.
    is_in_nap: bool,
}

impl<'a> Worker<'a> {
    pub(super) fn new(
        receive: Option<ReceiveLoop<'a>>,
        transmit: Option<TxWorker<'a>>,
        bell: Arc<Bell>,
        jobs: mpsc::Receiver<Job>,
        strategy: WaitStrategy,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        poller.wake_on(&bell)?;
        if let Some(receive) = &receive {
            receive.register(&poller)?;
        }
        Ok(Self {
            receive,
            transmit,
            poller,
            jobs,
            _bell: bell,
            strategy,
            waiter: Waiter::new(strategy),
            next_poll: None,
            is_in_nap: false,
        })
    }

    /// Takes turns and runs jobs until the control thread drops its end of the channel.
    pub(super) fn run(mut self) {
        loop {
            let now = Instant::now();
            let progress = self.turn(now);
            let has_slept = match self.jobs.try_recv() {
                Ok(job) => {
                    job(&mut self);
                    false
                }
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) => match progress {
                    Progress::Unfinished => false,
                    Progress::Idle => self.rest(now),
                    // A turn that finds nothing costs as much as dozens of packets, so none is taken just to make sure.
                    Progress::Finished => self.rest(Instant::now()),
                },
            };
            // Only a sleep tells which nodes have rung.
            if !has_slept {
                self.watch_all_outboxes();
            }
        }
    }

    fn watch_all_outboxes(&mut self) {
        if let Some(transmit) = &mut self.transmit {
            transmit.watch_all();
        }
    }

    /// Receives a batch and sends a batch.
    #[inline]
    fn turn(&mut self, now: Instant) -> Progress {
        // The replies of a node that has woken this thread go first.
        let has_replies = !self.poller.ready().outboxes.is_empty();
        let mut progress = if has_replies { self.transmit() } else { Progress::Idle };
        progress = progress.max(self.receive(now));
        if !has_replies || !self.poller.ready().outboxes.is_empty() {
            progress = progress.max(self.transmit());
        }
        progress
    }

    #[inline]
    fn receive(&mut self, now: Instant) -> Progress {
        let Some(receive) = &mut self.receive else { return Progress::Idle };
        self.is_in_nap = self.is_in_nap && receive.resumes_nap(now, self.poller.ready());
        if self.is_in_nap {
            return Progress::Idle;
        }

        let interval = if receive.has_only_sockets() { SOCKET_POLL_INTERVAL } else { COMPANION_POLL_INTERVAL };
        let next_poll = self.next_poll.get_or_insert(now + interval);
        if receive.start_lease_step(now, self.poller.ready()) || now >= *next_poll {
            self.poller.wait(Some(Duration::ZERO));
            *next_poll = now + interval;
        }
        receive.turn(now, self.poller.ready())
    }

    #[inline(never)]
    fn transmit(&mut self) -> Progress {
        let senders = self.poller.ready().outboxes.drain(..);
        let Some(transmit) = &mut self.transmit else { return Progress::Idle };
        transmit.watch(senders);
        transmit.turn()
    }

    /// Naps, spins or sleeps, unless there is work. Returns whether the poller has been asked for the bells.
    fn rest(&mut self, now: Instant) -> bool {
        match self.receive.as_ref().and_then(|receive| receive.nap_due(now)) {
            Some(time) => self.nap(now, time),
            None => self.wait_for_work(now),
        }
    }

    /// Sleeps through packets, and through the replies of a preloaded node until that goes to sleep itself.
    fn nap(&mut self, now: Instant, time: Duration) -> bool {
        self.is_in_nap = true;
        let time = self.arm(now, Sleep::Nap).map_or(time, |timeout| timeout.min(time));
        if self.transmit.as_ref().is_some_and(TxWorker::has_work)
            || self.receive.as_ref().is_some_and(ReceiveLoop::has_urgent_work)
        {
            return false;
        }
        self.is_in_nap = self.poller.nap(time);
        if self.receive.as_ref().is_some_and(ReceiveLoop::has_only_sockets) {
            self.next_poll = Some(now);
        }
        true
    }

    /// Asks to be woken for work, and returns how long a sleep may last.
    fn arm(&mut self, now: Instant, sleep: Sleep) -> Option<Duration> {
        let for_receive = self.receive.as_mut().and_then(|receive| receive.arm(now));
        let for_transmit = self.transmit.as_mut().and_then(|transmit| transmit.arm(sleep));
        match (for_receive, for_transmit) {
            (Some(first), Some(second)) => Some(first.min(second)),
            (first, second) => first.or(second),
        }
    }

    /// Returns whether any ring has work. Kernel sockets are not looked at.
    fn rings_have_work(&mut self) -> bool {
        self.receive.as_mut().is_some_and(ReceiveLoop::has_work)
            || self.transmit.as_ref().is_some_and(TxWorker::has_work)
    }

    /// Spins for as long as the wait strategy allows, and then sleeps.
    fn wait_for_work(&mut self, now: Instant) -> bool {
        if self.spin(now) {
            return false;
        }

        let timeout = if self.strategy == WaitStrategy::Spin {
            Some(Duration::ZERO)
        } else {
            let timeout = self.arm(now, Sleep::UntilWoken);
            // Whoever added work before the arming rang no bell.
            if self.rings_have_work() {
                return false;
            }
            timeout
        };
        self.poller.wait(timeout);
        self.next_poll = None;
        true
    }

    /// Looks for work again and again, and returns whether any came.
    fn spin(&mut self, now: Instant) -> bool {
        let has_only_sockets = self.receive.as_ref().is_some_and(ReceiveLoop::has_only_sockets);
        // The first look leaves out the sockets and the outboxes that are not watched. If there is no spin, the sleep that
        // follows hears of them anyway.
        let mut is_first_look = true;

        let mut waiter = std::mem::take(&mut self.waiter);
        let found = waiter.spin(now + LONGEST_SPIN, || {
            if std::mem::take(&mut is_first_look) {
                return self.rings_have_work();
            }
            self.watch_all_outboxes();
            self.rings_have_work() || (has_only_sockets && self.poller.wait(Some(Duration::ZERO)))
        });
        self.waiter = waiter;
        found
    }

    /// Runs a job on this thread's receive loop, which it must have.
    pub(super) fn with_receive_loop<T>(&mut self, job: impl FnOnce(&mut ReceiveLoop<'a>, &Poller) -> T) -> T {
        job(self.receive.as_mut().expect("this thread has a receive loop"), &self.poller)
    }

    /// Runs a job on this thread's TX worker, which it must have.
    pub(super) fn with_tx_worker<T>(&mut self, job: impl FnOnce(&mut TxWorker<'a>, &Poller) -> T) -> T {
        job(self.transmit.as_mut().expect("this thread has a TX worker"), &self.poller)
    }
}
