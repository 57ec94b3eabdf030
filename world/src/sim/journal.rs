//! A recording of a shard's inputs, and its replay.
//!
//! The file is `MAGIC` and then postcard values: the world's seed, and any number of `Entry`. `tests/fixtures/` has
//! journals of each released version, which must still replay.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Change, Simulation, Terrain};

/// The first bytes of a journal. The last of them is the version of both the format and the rules of motion.
const MAGIC: [u8; 8] = *b"Nt64jrn1";

#[derive(Serialize, Deserialize)]
enum Entry {
    Change(Change),
    /// The hash of the state after all earlier changes.
    Hash(u64),
}

/// A journal that is being recorded. Two buffers take turns: one is filled while a thread writes the other. While the
/// disk is slow, the one that is being filled grows.
pub struct Journal {
    filling: Vec<u8>,
    full: SyncSender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
    writer: JoinHandle<io::Result<()>>,
}

impl Journal {
    pub fn start(mut file: File, terrain: Terrain) -> Self {
        let (full, to_write) = mpsc::sync_channel::<Vec<u8>>(2);
        let (written, empty) = mpsc::sync_channel(2);
        _ = written.send(Vec::new());
        let writer = std::thread::spawn(move || {
            for mut bytes in to_write {
                file.write_all(&bytes)?;
                bytes.clear();
                _ = written.send(bytes);
            }
            Ok(())
        });

        let mut journal = Self { filling: MAGIC.to_vec(), full, empty, writer };
        journal.write(&terrain.seed);
        journal
    }

    fn write(&mut self, value: &impl Serialize) {
        // Writing to a vector cannot fail.
        _ = postcard::to_io(value, &mut self.filling);
    }

    pub fn record(&mut self, change: Change) {
        self.write(&Entry::Change(change));
    }

    /// Records the state's hash, and passes what is recorded to the thread if that is free. Returns false once writing
    /// has failed.
    pub fn checkpoint(&mut self, simulation: &Simulation) -> bool {
        self.write(&Entry::Hash(simulation.hash()));
        if let Ok(next) = self.empty.try_recv() {
            _ = self.full.send(std::mem::replace(&mut self.filling, next));
        }
        !self.writer.is_finished()
    }

    /// Waits until everything is written.
    pub fn finish(self) -> io::Result<()> {
        _ = self.full.send(self.filling);
        drop(self.full);
        self.writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// What a replay found in a journal.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Replay {
    pub ticks: u64,
    pub inputs: u64,
    /// How many recorded hashes were checked.
    pub hashes: u64,
    pub last_hash: u64,
    /// Whether the journal ends in the middle of an entry, as it may after a crash.
    pub is_cut_off: bool,
}

/// Runs a journal's changes again, and fails at the first hash that differs from the recorded one.
pub fn replay(mut file: impl BufRead) -> Result<Replay> {
    let mut magic = [0; MAGIC.len()];
    ensure!(file.read_exact(&mut magic).is_ok() && magic[..7] == MAGIC[..7], "it is no journal of a world");
    ensure!(magic == MAGIC, "it was recorded under other rules: replay it with the release that recorded it");

    let mut scratch = [0; 16];
    let (seed, _) = postcard::from_io((&mut file, &mut scratch)).context("it ends before its seed")?;
    let mut simulation = Simulation::new(Terrain { seed }, 0);
    let mut replay = Replay::default();
    while !replay.is_cut_off && !file.fill_buf()?.is_empty() {
        match postcard::from_io((&mut file, &mut scratch)).map(|(entry, _)| entry) {
            Ok(Entry::Change(change)) => {
                replay.ticks += u64::from(matches!(change, Change::Tick(_)));
                replay.inputs += u64::from(matches!(change, Change::Move { .. }));
                simulation.apply(change);
            }
            Ok(Entry::Hash(hash)) => {
                ensure!(hash == simulation.hash(), "after {} ticks, the state is not as it was recorded", replay.ticks);
                replay.hashes += 1;
                replay.last_hash = hash;
            }
            Err(postcard::Error::DeserializeUnexpectedEnd) => replay.is_cut_off = true,
            Err(_) => bail!("it is damaged after {} ticks", replay.ticks),
        }
    }
    Ok(replay)
}
