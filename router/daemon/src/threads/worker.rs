//! One thread of the packet path: it takes turns while there is work, and then naps, spins or sleeps.

use std::io;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use shm_ring::{WaitStrategy, Waiter};

use super::{Bell, Poller, ReceiveLoop, TxWorker};

/// How long a busy loop goes without asking which kernel sockets are readable. Each asking is a system call. Beside
/// AF_XDP the sockets carry only the odd packet; without it, they carry all.
const COMPANION_POLL: Duration = Duration::from_micros(500);
const SOCKET_POLL: Duration = Duration::from_micros(50);

/// How long a spin goes without looking at sockets, timers and jobs.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// Work from the control thread.
pub(super) type Job<'a> = Box<dyn FnOnce(&mut Worker<'a>) + Send + 'a>;

/// A receive loop, a TX worker, or both.
pub(super) struct Worker<'a> {
    pub(super) receive: Option<ReceiveLoop<'a>>,
    pub(super) transmit: Option<TxWorker<'a>>,
    pub(super) poller: Poller,
    jobs: mpsc::Receiver<Job<'a>>,
    strategy: WaitStrategy,
    waiter: Waiter,
    /// When a busy loop next polls. `None` just after a poll, when the time is not known.
    next_poll: Option<Instant>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(
        receive: Option<ReceiveLoop<'a>>,
        transmit: Option<TxWorker<'a>>,
        bell: &Bell,
        jobs: mpsc::Receiver<Job<'a>>,
        strategy: WaitStrategy,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        poller.wake_on(bell)?;
        if let Some(ring) = receive.as_ref().and_then(|receive| receive.ring.as_ref()) {
            poller.wake_on_packets(ring)?;
        }
        Ok(Self { receive, transmit, poller, jobs, strategy, waiter: Waiter::new(strategy), next_poll: None })
    }

    pub(super) fn run(mut self) {
        loop {
            let now = Instant::now();
            let mut busy = false;
            if let Some(receive) = &mut self.receive {
                let interval = if receive.has_only_sockets() { SOCKET_POLL } else { COMPANION_POLL };
                if now >= *self.next_poll.get_or_insert(now + interval) {
                    self.poller.wait(Some(Duration::ZERO));
                    self.next_poll = Some(now + interval);
                }
                self.poller.rung.drain(..).for_each(|node| receive.ingress.poll_commands_of(node));
                busy |= receive.turn(now, &mut self.poller.readable);
            }
            if let Some(transmit) = &mut self.transmit {
                busy |= transmit.turn();
            }
            match self.jobs.try_recv() {
                Ok(job) => job(&mut self),
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) if busy => {}
                Err(TryRecvError::Empty) => match self.receive.as_ref().and_then(|receive| receive.naps.due(now)) {
                    Some(time) => self.nap(now, time),
                    None => self.wait_for_work(now),
                },
            }
        }
    }

    /// Sleeps through packets, but not through replies.
    fn nap(&mut self, now: Instant, time: Duration) {
        let time = self.arm(now).map_or(time, |timeout| timeout.min(time));
        if self.transmit.as_ref().is_some_and(TxWorker::has_work)
            || self.receive.as_ref().is_some_and(ReceiveLoop::has_urgent_work)
        {
            return;
        }
        self.poller.nap(time);
        if self.receive.as_ref().is_some_and(ReceiveLoop::has_only_sockets) {
            self.next_poll = Some(now);
        }
    }

    /// Asks to be woken for work, and returns how long a sleep may last.
    fn arm(&mut self, now: Instant) -> Option<Duration> {
        let receive = self.receive.as_mut().and_then(|receive| receive.arm(now));
        receive.into_iter().chain(self.transmit.as_ref().and_then(TxWorker::arm)).min()
    }

    /// Whether any ring has work. Kernel sockets are not looked at.
    fn in_rings(&mut self) -> bool {
        self.receive.as_mut().is_some_and(ReceiveLoop::has_work)
            || self.transmit.as_ref().is_some_and(TxWorker::has_work)
    }

    fn wait_for_work(&mut self, now: Instant) {
        let only_sockets = self.receive.as_ref().is_some_and(ReceiveLoop::has_only_sockets);
        // The first look leaves the sockets out: if there is no spin, the sleep below looks at them anyway.
        let (mut waiter, mut first_look) = (std::mem::take(&mut self.waiter), true);
        let found = waiter.spin(now + LONGEST_SPIN, || {
            let polls = !std::mem::take(&mut first_look) && only_sockets;
            self.in_rings() || (polls && self.poller.wait(Some(Duration::ZERO)))
        });
        self.waiter = waiter;
        if found {
            return;
        }

        let spins = self.strategy == WaitStrategy::Spin;
        let timeout = if spins { Some(Duration::ZERO) } else { self.arm(now) };
        if !spins && self.in_rings() {
            return;
        }
        self.poller.wait(timeout);
        self.next_poll = None;
    }
}
