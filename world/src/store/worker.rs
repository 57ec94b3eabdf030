//! The thread that waits for the database.
//!
//! It does its jobs in order, so a load reflects every save that was submitted before it. It answers only after the
//! commit, so nobody ever acts on what a crash could undo.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use net64_node::NodeId;

use super::database::Database;
use super::logins::LoginRequest;
use crate::messages::{ChunkItems, ToStore};
use crate::sim::Body;
use crate::space::ChunkId;
use crate::wire::{Inventory, Token};

/// The most jobs that can wait. When that many do, the store stops reading, and the shards keep their changes.
const MAX_QUEUED_JOBS: usize = 16_384;

/// How long saves that nobody waits for are gathered into one transaction, because each commit flushes the disk.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(100);

/// The most jobs in a transaction.
const MAX_BATCH_JOBS: usize = 2048;

pub enum Job {
    /// Writes a change. It is boxed because each entry of the queue is as large as the largest job.
    Save(Box<ToStore>),
    /// Records a shard's fence, and looks up its last mark under that fence.
    RegisterShard {
        node: NodeId,
        shard: u8,
        fence: u64,
    },
    SaveMark {
        node: NodeId,
        shard: u8,
        mark: u64,
    },
    /// Spends a token, and finds or creates its character.
    Identify {
        request: LoginRequest,
        token: Token,
    },
    LoadCharacter(u32),
    LoadChunk {
        node: NodeId,
        chunk: ChunkId,
    },
}

impl Job {
    fn has_answer(&self) -> bool {
        !matches!(self, Self::Save(_))
    }
}

pub enum Answer {
    ShardRegistered {
        node: NodeId,
        mark: u64,
    },
    MarkSaved {
        node: NodeId,
        mark: u64,
    },
    Identified {
        request: LoginRequest,
        character: u32,
    },
    /// The token of a [`Job::Identify`] had been used before.
    TokenWasSpent(LoginRequest),
    Character {
        character: u32,
        body: Body,
        items: Inventory,
    },
    Chunk {
        node: NodeId,
        chunk: ChunkId,
        items: Box<ChunkItems>,
    },
}

/// The store's handle to the thread.
pub struct Worker {
    jobs: SyncSender<Job>,
    answers: Receiver<Answer>,
    /// The answers that [`wait_for_answers`](Self::wait_for_answers) has taken from the channel.
    ready: VecDeque<Answer>,
    /// How many answers [`next_answer`](Self::next_answer) has yet to return.
    owed: usize,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Worker {
    pub fn start(mut database: Database) -> Self {
        let (jobs, job_receiver) = mpsc::sync_channel(MAX_QUEUED_JOBS);
        let (answer_sender, answers) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            run(&mut database, &job_receiver, &answer_sender).context("cannot use the world's database")
        });
        Self { jobs, answers, ready: VecDeque::new(), owed: 0, thread: Some(thread) }
    }

    /// Queues a job, and blocks while the queue is full.
    pub fn submit(&mut self, job: Job) {
        self.owed += usize::from(job.has_answer());
        // If the thread has failed, `next_answer` says why.
        _ = self.jobs.send(job);
    }

    pub fn owes_answers(&self) -> bool {
        self.owed > 0
    }

    /// Blocks until every job so far has its answer ready.
    pub fn wait_for_answers(&mut self) {
        let missing = self.owed - self.ready.len();
        self.ready.extend(self.answers.iter().take(missing));
    }

    /// Returns the next answer if it is ready. Fails if the thread has ended.
    pub fn next_answer(&mut self) -> Result<Option<Answer>> {
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            join(thread)?;
            bail!("the database's thread has ended");
        }
        let answer = self.ready.pop_front().or_else(|| self.answers.try_recv().ok());
        self.owed -= usize::from(answer.is_some());
        Ok(answer)
    }

    /// Waits until every job is done.
    pub fn close(self) -> Result<()> {
        drop(self.jobs);
        self.thread.map_or(Ok(()), join)
    }
}

fn join(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn run(database: &mut Database, jobs: &Receiver<Job>, answers: &Sender<Answer>) -> Result<()> {
    for first in jobs {
        let batch = gather_batch(first, jobs);
        for answer in database.transact(|database| run_batch(&batch, database))? {
            _ = answers.send(answer);
        }
    }
    Ok(())
}

/// Collects the jobs of one transaction. Once any of them has an answer, it takes only what is already queued.
fn gather_batch(first: Job, jobs: &Receiver<Job>) -> Vec<Job> {
    let deadline = Instant::now() + MAX_BATCH_DELAY;
    let mut is_awaited = first.has_answer();
    let mut batch = vec![first];

    while batch.len() < MAX_BATCH_JOBS {
        let timeout = if is_awaited { Duration::ZERO } else { deadline.saturating_duration_since(Instant::now()) };
        let Ok(job) = jobs.recv_timeout(timeout) else { break };
        is_awaited |= job.has_answer();
        batch.push(job);
    }
    batch
}

fn run_batch(batch: &[Job], database: &mut Database) -> Result<Vec<Answer>> {
    let mut answers = Vec::new();
    for job in batch {
        let answer = match *job {
            Job::Save(ref change) => {
                database.save(change)?;
                continue;
            }
            Job::RegisterShard { node, shard, fence } => {
                Answer::ShardRegistered { node, mark: database.register_shard(shard, fence)? }
            }
            Job::SaveMark { node, shard, mark } => {
                database.save_mark(shard, mark)?;
                Answer::MarkSaved { node, mark }
            }
            Job::Identify { request, ref token } => match database.identify(token)? {
                Some(character) => Answer::Identified { request, character },
                None => Answer::TokenWasSpent(request),
            },
            Job::LoadCharacter(character) => Answer::Character {
                character,
                body: database.body_of(character)?,
                items: database.inventory_of(character)?,
            },
            Job::LoadChunk { node, chunk } => Answer::Chunk { node, chunk, items: Box::new(database.items_in(chunk)?) },
        };
        answers.push(answer);
    }
    Ok(answers)
}
