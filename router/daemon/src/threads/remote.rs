//! Running a job on a packet thread, and waiting for its result.

use std::sync::{Arc, mpsc};

use super::poller::Poller;
use super::receive_loop::ReceiveLoop;
use super::tx_worker::TxWorker;
use super::wakers::Bell;
use super::worker::{Job, Worker};

/// The control thread's end of one packet thread, which ends when the last clone of this is dropped.
#[derive(Clone)]
pub(super) struct Remote {
    jobs: mpsc::Sender<Job>,
    /// The thread's bell. It is dropped after `jobs`, so that the thread wakes to find the channel closed.
    bell: RingOnDrop,
}

impl Remote {
    pub(super) fn new(jobs: mpsc::Sender<Job>, bell: Arc<Bell>) -> Self {
        Self { jobs, bell: RingOnDrop(bell) }
    }

    fn run<T: Send + 'static>(&self, job: impl FnOnce(&mut Worker<'_>) -> T + Send + 'static) -> T {
        let (reply, result) = mpsc::sync_channel(1);
        _ = self.jobs.send(Box::new(move |worker| {
            _ = reply.send(job(worker));
        }));
        self.bell.0.ring();
        result.recv().expect("a worker runs until its remote is dropped")
    }
}

/// The remote of a thread that has a receive loop.
pub(super) struct LoopRemote(pub(super) Remote);

impl LoopRemote {
    /// Runs `job` on the receive loop, between two turns, and waits for its result.
    pub(super) fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut ReceiveLoop<'_>, &Poller) -> T + Send + 'static,
    ) -> T {
        self.0.run(|worker| worker.with_receive_loop(job))
    }
}

/// The remote of a thread that has a TX worker.
pub(super) struct TxRemote(pub(super) Remote);

impl TxRemote {
    /// Runs `job` on the TX worker, between two turns, and waits for its result.
    pub(super) fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut TxWorker<'_>, &Poller) -> T + Send + 'static,
    ) -> T {
        self.0.run(|worker| worker.with_tx_worker(job))
    }
}

#[derive(Clone)]
struct RingOnDrop(Arc<Bell>);

impl Drop for RingOnDrop {
    fn drop(&mut self) {
        self.0.ring();
    }
}
