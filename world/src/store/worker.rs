//! The thread that waits for the database.
//!
//! It has one batch at a time, and tries that until it is written. It answers only after the commit, so nobody ever
//! acts on what a crash could undo.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::batch::{Answers, Batch};
use super::database::Database;
use super::fault::Fault;

/// The time between two tries of a batch.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// How long a fault that looks permanent must last to be believed. A new connection mends a few of them.
const PERMANENT_FAULT_TIMEOUT: Duration = Duration::from_secs(3);

/// How a try of a batch has ended.
pub enum Report {
    Written(Answers),
    /// The batch will be tried again.
    Failed(anyhow::Error),
}

/// The store's handle to the thread.
pub struct Worker {
    batches: Sender<Batch>,
    /// An error here is the thread's last word.
    reports: Receiver<Result<Report>>,
    /// The report that [`wait_for_report`](Self::wait_for_report) has taken from the channel.
    ready: Option<Result<Report>>,
    is_busy: bool,
    thread: JoinHandle<()>,
}

impl Worker {
    pub fn start(mut database: Database) -> Self {
        let (batches, batch_receiver) = mpsc::channel();
        let (report_sender, reports) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            if let Err(error) = run(&mut database, &batch_receiver, &report_sender) {
                _ = report_sender.send(Err(error));
            }
        });
        Self { batches, reports, ready: None, is_busy: false, thread }
    }

    /// Whether a batch has been submitted, and not yet reported as written.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Gives a batch to a worker that is not busy.
    pub fn submit(&mut self, batch: Batch) {
        self.is_busy = true;
        // If the thread has ended, `next_report` says why.
        _ = self.batches.send(batch);
    }

    /// Blocks until a report is ready, if one is due.
    pub fn wait_for_report(&mut self) {
        if self.is_busy && self.ready.is_none() {
            self.ready = self.reports.recv().ok();
        }
    }

    /// Returns the next report if it is ready. Fails if the thread has given up.
    pub fn next_report(&mut self) -> Result<Option<Report>> {
        let report = match self.ready.take().map_or_else(|| self.reports.try_recv(), Ok) {
            Ok(report) => report?,
            Err(TryRecvError::Empty) => return Ok(None),
            Err(TryRecvError::Disconnected) => bail!("the database's thread has ended"),
        };
        self.is_busy = matches!(report, Report::Failed(_));
        Ok(Some(report))
    }

    /// Waits until the current try has ended, and closes the database.
    pub fn close(self) {
        drop(self.batches);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }
}

fn run(database: &mut Database, batches: &Receiver<Batch>, reports: &Sender<Result<Report>>) -> Result<()> {
    for mut batch in batches {
        let mut permanent_since = None;
        let answers = loop {
            let error = match database.transact(|database| batch.run(database)) {
                Ok(answers) => break answers,
                Err(error) => error,
            };
            let is_hopeless = match Fault::of(&error) {
                Fault::Temporary => {
                    permanent_since = None;
                    false
                }
                Fault::Permanent => {
                    permanent_since.get_or_insert_with(Instant::now).elapsed() >= PERMANENT_FAULT_TIMEOUT
                }
                Fault::Superseded => true,
            };
            if is_hopeless {
                return Err(error);
            }
            _ = reports.send(Ok(Report::Failed(error)));

            // No other batch can come meanwhile, so this is a sleep that ends early if the store closes.
            if let Err(RecvTimeoutError::Disconnected) = batches.recv_timeout(RETRY_INTERVAL) {
                return Ok(());
            }
        };
        _ = reports.send(Ok(Report::Written(answers)));
    }
    Ok(())
}
