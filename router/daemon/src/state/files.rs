//! Making, replacing, reading and removing the state files.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use net64_userspace::words::SharedWords;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use tracing::warn;

use super::presence::PresenceFiles;
use super::private_file::{create, open_own};
use super::saved::{PreviousState, SavedState};
use crate::sys::retry_while_taken;

// What is added to the control path. A file has its `.new` name until it is complete.
const STATE: &str = "state";
const NEW_STATE: &str = "state.new";
const SESSIONS: &str = "sessions";
const NEW_SESSIONS: &str = "sessions.new";
const NODES: &str = "nodes";

/// The longest file that is read, which is more than a session file of the most sessions that there can be.
const MAX_FILE_BYTES: u64 = 1 << 30;

/// Returns whether the router at this path is running, or has left its nodes and sessions to the next.
pub fn has_saved_state(control: &Path) -> bool {
    control.with_added_extension(STATE).symlink_metadata().is_ok()
}

/// The router before this one.
#[derive(Clone, Copy)]
pub(crate) enum LastRouter<'a> {
    /// It is being taken over, and goes on if this one fails.
    Running,
    /// It has ended, and may have left a state.
    Gone(Option<&'a PreviousState>),
}

/// The files of one router.
pub(crate) struct StateFiles {
    control: PathBuf,
    /// The session file, which has a name of its own until it is [published](Self::publish).
    session_file: File,
    presence: PresenceFiles,
    /// The bytes of the last router's session file, if that had to make room. They are put back if this router never
    /// serves.
    displaced: Cell<Option<Vec<u8>>>,
}

impl StateFiles {
    /// Reads what a router left when it crashed or was suspended. Any trouble with the files costs only the sessions.
    pub(crate) fn read_previous(control: &Path) -> Option<PreviousState> {
        if !has_saved_state(control) {
            return None;
        }
        match read_state_and_sessions(control) {
            Ok(previous) => Some(previous),
            Err(error) => {
                warn!("starting afresh, because of the last router's files: {error:#}");
                None
            }
        }
    }

    /// Makes and maps a session file of so many words, and changes nothing that a running router uses. The last router's
    /// presence file is kept if its nodes are, so that they can be asked after.
    pub(crate) fn new(control: &Path, words: usize, last: LastRouter<'_>) -> Result<(Self, SharedWords)> {
        let continues = !matches!(last, LastRouter::Gone(None));
        let presence = PresenceFiles::new(control.with_added_extension(NODES), continues)?;

        let sessions_path = control.with_added_extension(NEW_SESSIONS);
        let session_file = create(&sessions_path)?;
        let files = Self { control: control.to_owned(), session_file, presence, displaced: Cell::new(None) };
        let allocate = || allocate_and_map(&files.session_file, words);

        let mut mapped = allocate();
        if let LastRouter::Gone(previous) = last
            && mapped.as_ref().is_err_and(is_out_of_room)
            && fs::remove_file(files.path(SESSIONS)).is_ok()
        {
            files.displaced.set(previous.map(|previous| previous.session_file.clone()));
            // The room is free only when the killed router's mapping has gone too.
            mapped = retry_while_taken(allocate, is_out_of_room);
        }

        let mapped = mapped.with_context(|| {
            let kib = (words * size_of::<u64>()) >> 10;
            format!("cannot keep {kib} KiB in {}: make room, or lower --max-sessions", sessions_path.display())
        })?;
        Ok((files, mapped))
    }

    pub(crate) fn presence(&self) -> &PresenceFiles {
        &self.presence
    }

    pub(crate) fn session_file(&self) -> BorrowedFd<'_> {
        self.session_file.as_fd()
    }

    /// Makes this router's session file the one that the next router reads.
    pub(crate) fn publish(&self) -> io::Result<()> {
        self.displaced.set(None);
        fs::rename(self.path(NEW_SESSIONS), self.path(SESSIONS))
    }

    /// Makes the last router's session file again, in the room that this router's took.
    fn put_back(&self, displaced: &[u8]) -> io::Result<()> {
        self.session_file.set_len(0)?;
        self.session_file.write_all_at(displaced, 0)?;
        self.publish()
    }

    /// Replaces the state file, so that a crash leaves either the old one or the new one.
    pub(crate) fn save(&self, state: &SavedState) -> Result<()> {
        let mut file = create(&self.path(NEW_STATE))?;
        file.write_all(&serde_json::to_vec(state)?)?;
        Ok(fs::rename(self.path(NEW_STATE), self.path(STATE))?)
    }

    /// Leaves nothing for the next router, as a clean exit does.
    pub(crate) fn remove(&self) {
        _ = fs::remove_file(self.path(STATE));
        _ = fs::remove_file(self.path(SESSIONS));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.control.with_added_extension(name)
    }
}

impl Drop for StateFiles {
    fn drop(&mut self) {
        if let Some(displaced) = self.displaced.take()
            && let Err(error) = self.put_back(&displaced)
        {
            warn!("the last router's sessions are lost: {error}");
        }

        // A router that is taking over may have put its own file at this name.
        let unpublished = self.path(NEW_SESSIONS);
        if let Ok(named) = fs::metadata(&unpublished)
            && self.session_file.metadata().is_ok_and(|own| own.ino() == named.ino())
        {
            _ = fs::remove_file(unpublished);
        }

        if !self.path(STATE).exists() {
            self.presence.remove_all();
        }
    }
}

fn read_state_and_sessions(control: &Path) -> Result<PreviousState> {
    let read = |name| read_all(&open_own(&control.with_added_extension(name))?);
    let saved: SavedState = serde_json::from_slice(&read(STATE)?)?;
    saved.check_version()?;
    Ok(PreviousState { saved, session_file: read(SESSIONS)? })
}

fn is_out_of_room(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Gives a file all of its blocks before mapping it, because a mapped page that found no room later would kill the router.
fn allocate_and_map(file: &File, words: usize) -> io::Result<SharedWords> {
    let bytes = (words * size_of::<u64>()) as u64;
    match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP) => file.set_len(bytes)?,
        outcome => outcome?,
    }
    SharedWords::map(file, words)
}

/// Reads a whole file. It leaves the file's position alone, which another process may share.
pub(crate) fn read_all(file: &File) -> Result<Vec<u8>> {
    let len = file.metadata()?.len();
    ensure!(len <= MAX_FILE_BYTES, "a file is longer than any router makes it");
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}
