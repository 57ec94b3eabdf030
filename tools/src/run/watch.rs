//! Noticing that files have changed.
//!
//! The files are polled, because inotify reports nothing for a folder that macOS or Windows shares with a Linux guest.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use walkdir::{DirEntry, WalkDir};

const INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Watch {
    paths: Vec<PathBuf>,
    /// The fingerprint of the files with which the nodes were started.
    running: u64,
    /// The fingerprint of the files at the latest poll.
    seen: u64,
    next_poll: Instant,
}

impl Watch {
    pub(super) fn new(paths: Vec<PathBuf>) -> Result<Self> {
        for path in &paths {
            path.metadata().with_context(|| format!("cannot watch {}", path.display()))?;
        }
        let fingerprint = fingerprint_of(&paths);
        Ok(Self { paths, running: fingerprint, seen: fingerprint, next_poll: Instant::now() })
    }

    /// Returns when the files are next to be polled; `None` if nothing is watched.
    pub(super) fn due(&self) -> Option<Instant> {
        (!self.paths.is_empty()).then_some(self.next_poll)
    }

    /// Polls the files if that is due. Returns true once for each change, when they have been still for an interval.
    pub(super) fn has_changed(&mut self) -> bool {
        let start = Instant::now();
        if self.due().is_none_or(|due| start < due) {
            return false;
        }

        let fingerprint = fingerprint_of(&self.paths);
        // A large tree gets at most a tenth of a core.
        self.next_poll = start + INTERVAL.max(10 * start.elapsed());

        let is_still = self.seen == fingerprint && self.paths.iter().all(|path| path.exists());
        self.seen = fingerprint;
        if !is_still || self.running == fingerprint {
            return false;
        }
        self.running = fingerprint;
        true
    }
}

/// Hashes the names, sizes and times of the files. Editors' swap files and backups, version control and Cargo's output
/// are left out.
fn fingerprint_of(paths: &[PathBuf]) -> u64 {
    let counts = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() == 0 || !(name.starts_with('.') || name.ends_with('~') || name == "target")
    };

    let mut hasher = DefaultHasher::new();
    for path in paths {
        for entry in WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(counts).flatten() {
            if let Ok(file) = entry.path().metadata()
                && file.is_file()
            {
                (entry.path(), file.ino(), file.len(), file.mtime(), file.mtime_nsec()).hash(&mut hasher);
            }
        }
    }
    hasher.finish()
}
