//! One thread of the packet path: it takes turns while there is work, and then spins or sleeps.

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
            poller.wake_on(ring)?;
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
                busy |= receive.turn(now, &mut self.poller.readable);
            }
            if let Some(transmit) = &mut self.transmit {
                busy |= transmit.turn();
            }
            match self.jobs.try_recv() {
                Ok(job) => job(&mut self),
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) if busy => {}
                Err(TryRecvError::Empty) => self.wait_for_work(now),
            }
        }
    }

    fn wait_for_work(&mut self, now: Instant) {
        let (receive, transmit) = (&mut self.receive, self.transmit.as_ref());
        let only_sockets = receive.as_ref().is_some_and(ReceiveLoop::has_only_sockets);
        let in_rings = |receive: &mut Option<ReceiveLoop<'a>>| {
            receive.as_mut().is_some_and(ReceiveLoop::has_work) || transmit.is_some_and(TxWorker::has_work)
        };

        // The first look leaves the sockets out: if there is no spin, the sleep below looks at them anyway.
        let mut first_look = true;
        let found = self.waiter.spin(now + LONGEST_SPIN, || {
            let polls = !std::mem::take(&mut first_look) && only_sockets;
            in_rings(receive) || (polls && self.poller.wait(Some(Duration::ZERO)))
        });
        if found {
            return;
        }

        let timeout = if self.strategy == WaitStrategy::Spin {
            Some(Duration::ZERO)
        } else {
            let timeouts = [receive.as_ref().and_then(|receive| receive.arm(now)), transmit.and_then(TxWorker::arm)];
            if in_rings(receive) {
                return;
            }
            timeouts.into_iter().flatten().min()
        };
        self.poller.wait(timeout);
        self.next_poll = None;
    }
}
