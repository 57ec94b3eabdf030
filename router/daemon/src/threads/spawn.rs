//! Building a receive loop and its TX worker, and giving them threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::Scope;
use std::time::Duration;

use anyhow::{Context, Result};
use net64_attach::umem::Umem;
use net64_engine::{Engine, Limit};
use net64_userspace::{udp, uring};
use rustix::thread::CapabilitySet;
use shm_ring::WaitStrategy;

use super::movable::MovableWorker;
use super::pinning::Pinning;
use super::receive_loop::ReceiveLoop;
use super::remote::{LoopRemote, Remote, TxRemote};
use super::rx_sockets::RxSockets;
use super::tx_worker::TxWorker;
use super::wakers::{Bell, Wakers};
use super::worker::Worker;
use crate::privileges;

/// What the packet threads work on, and how they run.
pub(crate) struct ThreadSetup<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) umem: &'a Arc<Umem>,
    /// Whether kernel sockets are read and written through io_uring.
    pub(crate) io_uring: bool,
    /// Whether TX workers get threads of their own.
    pub(crate) tx_threads: bool,
    pub(crate) wait: WaitStrategy,
    /// The longest [nap](super::naps), if naps are allowed.
    pub(crate) coalesce: Limit<Duration>,
    pub(crate) pinning: Pinning<'a>,
}

/// One thread that is about to be started.
struct NewThread<'a> {
    name: String,
    /// The thread's place in the order of `--pin`: all loops come first, and then the TX workers.
    number: usize,
    bell: Arc<Bell>,
    receive: Option<ReceiveLoop<'a>>,
    transmit: Option<TxWorker<'a>>,
}

/// Starts receive loop `index` and its TX worker.
pub(super) fn start_loop<'scope>(
    scope: &'scope Scope<'scope, '_>,
    setup: &ThreadSetup<'scope>,
    wakers: &Arc<Wakers>,
    index: usize,
) -> Result<(LoopRemote, TxRemote)> {
    let mut loop_thread = NewThread {
        name: format!("net64-loop-{index}"),
        number: index,
        bell: wakers.loop_bell(index).clone(),
        receive: Some(new_receive_loop(setup, wakers, index)?),
        transmit: None,
    };
    let tx_worker = new_tx_worker(setup, wakers, index)?;

    if !setup.tx_threads {
        loop_thread.transmit = Some(tx_worker);
        let remote = spawn(scope, setup, loop_thread)?;
        return Ok((LoopRemote(remote.clone()), TxRemote(remote)));
    }

    let tx_thread = NewThread {
        name: format!("net64-tx-{index}"),
        number: setup.engine.layout().loops as usize + index,
        bell: Arc::new(Bell::new()?),
        receive: None,
        transmit: Some(tx_worker),
    };
    let tx_remote = TxRemote(spawn(scope, setup, tx_thread)?);
    let loop_remote = LoopRemote(spawn(scope, setup, loop_thread)?);
    Ok((loop_remote, tx_remote))
}

fn new_receive_loop<'a>(setup: &ThreadSetup<'a>, wakers: &Arc<Wakers>, index: usize) -> Result<ReceiveLoop<'a>> {
    let memory = setup.umem.memory();
    let mut ingress = setup.pinning.on_core_of(index, || Ok(setup.engine.ingress(index as u8, memory)?))?;

    let free_frames = ingress.free_buffers().frames;
    let ring = if setup.io_uring { Some(uring::Receiver::new(setup.umem.clone(), free_frames)?) } else { None };
    let sockets = RxSockets::new(memory, ring);

    let longest_nap = if setup.wait == WaitStrategy::Spin { Limit::Hard(Duration::ZERO) } else { setup.coalesce };
    Ok(ReceiveLoop::new(ingress, sockets, memory, wakers.clone(), index, longest_nap)?)
}

fn new_tx_worker<'a>(setup: &ThreadSetup<'a>, wakers: &Arc<Wakers>, index: usize) -> Result<TxWorker<'a>> {
    let memory = setup.umem.memory();
    let writer = if setup.io_uring { udp::Writer::with_uring(memory)? } else { udp::Writer::new(memory) };
    let egress = setup.engine.egress(index as u8, memory);
    Ok(TxWorker::new(egress, writer, memory, wakers.clone(), index))
}

fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    setup: &ThreadSetup<'scope>,
    thread: NewThread<'scope>,
) -> Result<Remote> {
    let NewThread { name, number, bell, receive, transmit } = thread;
    let (jobs, job_queue) = mpsc::channel();
    let worker = MovableWorker::new(Worker::new(receive, transmit, bell.clone(), job_queue, setup.wait)?);
    let remote = Remote::new(jobs, bell);

    let builder = std::thread::Builder::new().name(name);
    let start = || builder.spawn_scoped(scope, || run_or_abort(worker.into_worker())).context("cannot start a thread");
    setup.pinning.on_core_of(number, start)?;
    Ok(remote)
}

/// Runs a worker with no capabilities. A panic ends the whole process, because a router that had lost a thread would
/// swallow packets. Once the process is gone, the kernel has its traffic back.
fn run_or_abort(worker: Worker<'_>) {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        privileges::keep_only(CapabilitySet::empty()).expect("a thread can always drop its capabilities");
        worker.run();
    }));
    if outcome.is_err() {
        std::process::abort();
    }
}
