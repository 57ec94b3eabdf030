//! The list file, which keeps operators' entries through a stop and a reboot.
//!
//! It is a journal in lines of JSON. The first line has the format's version, and each later one is a [`Change`]. So a
//! ban costs one short write, however long the lists are. The file is written anew when most of it is out of date.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use tracing::{error, warn};

use super::folder::StateFolder;
use crate::protocol::lists::{Change, Group};
use crate::state::read_all;

const VERSION: u32 = 1;
const NAME: &str = "lists";

/// The most ranges in a line. Damage costs the line that it is in.
const RANGES_PER_LINE: usize = 256;

/// How many entries the file may record beyond twice those in force.
const SLACK: usize = 1024;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
}

/// Returns the bytes of a list file that has these entries.
pub(super) fn encode(groups: &[Group]) -> Result<Vec<u8>> {
    let mut bytes = line_of(&Header { version: VERSION })?;
    for Group { terms, ranges } in groups {
        for ranges in ranges.chunks(RANGES_PER_LINE) {
            bytes.extend(line_of(&Change::Add(vec![Group { terms: *terms, ranges: ranges.to_vec() }]))?);
        }
    }
    Ok(bytes)
}

fn line_of(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// What the bytes of a list file say.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) changes: Vec<Change>,
    /// The number of the first line that makes no sense.
    pub(super) damaged_line: Option<usize>,
}

/// Reads the bytes of a list file, and fails only if they are of another version.
pub(super) fn decode(bytes: &[u8]) -> Result<Contents> {
    let mut contents = Contents::default();
    for (number, line) in (1..).zip(bytes.split_inclusive(|&byte| byte == b'\n')) {
        if number == 1
            && let Ok(Header { version }) = serde_json::from_slice(line)
        {
            ensure!(version == VERSION, "it is of version {version}, and this router reads version {VERSION}");
            continue;
        }
        match serde_json::from_slice(line) {
            Ok(change) => contents.changes.push(change),
            // A crash cut this change short, so no operator was told that it had been made.
            Err(error) if error.is_eof() && !line.ends_with(b"\n") && number > 1 => {}
            Err(_) => _ = contents.damaged_line.get_or_insert(number),
        }
    }
    Ok(contents)
}

/// How the file on disk stands to the entries in force.
#[derive(Clone, Copy)]
enum State {
    /// There was no file. Any that is there now has entries which this router does not know, and must not be replaced.
    Missing,
    /// The file could not be read, and must not be replaced either.
    Unread,
    /// Part of the file made no sense. It is kept under another name when it is replaced.
    Damaged,
    /// The file must be written anew before anything is added to it.
    Outdated,
    /// The file has all entries, in so many bytes and so many recorded entries.
    Current { bytes: u64, records: usize },
}

pub(super) struct ListFile {
    folder: StateFolder,
    state: State,
}

impl ListFile {
    /// Reads the changes that earlier routers saved. Trouble is logged, because players are waiting for this router.
    pub(super) fn open(folder: StateFolder) -> (Self, Vec<Change>) {
        let mut file = Self { folder, state: State::Missing };
        let changes = file.read().unwrap_or_else(|error| {
            file.state = State::Unread;
            error!(event = "lists_unread", "starting without the saved deny and allow lists: {error:#}");
            Vec::new()
        });
        (file, changes)
    }

    fn read(&mut self) -> Result<Vec<Change>> {
        let Some(path) = self.folder.existing()?.map(|folder| folder.join(NAME)) else { return Ok(Vec::new()) };
        let unreadable = || format!("cannot read {}", path.display());
        let bytes = match plain_file().read(true).open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            opened => read_all(&opened.with_context(unreadable)?).with_context(unreadable)?,
        };
        let Contents { changes, damaged_line } = decode(&bytes).with_context(unreadable)?;

        self.state = if let Some(line) = damaged_line {
            let path = path.display();
            error!(event = "lists_unread", "{path} is damaged at line {line}: going on with the lines that are sound");
            State::Damaged
        } else if bytes.ends_with(b"\n") {
            State::Current { bytes: bytes.len() as u64, records: changes.iter().map(Change::entry_count).sum() }
        } else {
            State::Outdated
        };
        Ok(changes)
    }

    /// Returns whether the file may have entries that could not be read.
    pub(super) fn has_unread_entries(&self) -> bool {
        matches!(self.state, State::Unread | State::Damaged)
    }

    /// Notes that the entries in force have changed, and the file has not.
    pub(super) fn mark_outdated(&mut self) {
        if let State::Current { .. } = self.state {
            self.state = State::Outdated;
        }
    }

    /// Has a change on the disk when it returns. `all` gives the entries after the change, of which there are about
    /// `count`.
    pub(super) fn save(&mut self, change: &Change, count: usize, all: impl Fn() -> Vec<Group>) -> Result<()> {
        // A long change is too much for one line, and in several lines a crash could leave a part of it.
        let (State::Current { bytes, records }, ..=RANGES_PER_LINE) = (self.state, change.entry_count()) else {
            return self.rewrite(&all());
        };
        let line = line_of(change)?;
        if self.append(&line, bytes).is_err() {
            // The file may have been moved, or be another user's. If the disk is at fault, this says so too.
            self.state = State::Outdated;
            return self.rewrite(&all());
        }

        let records = records + change.entry_count();
        self.state = State::Current { bytes: bytes + line.len() as u64, records };
        if records > 2 * count + SLACK
            && let Err(error) = self.rewrite(&all())
        {
            warn!("the list file goes on growing: {error:#}");
        }
        Ok(())
    }

    /// Adds a line to the file, which must be `len` bytes long. After an error, it is as long as it was.
    fn append(&self, line: &[u8], len: u64) -> Result<()> {
        let mut file = plain_file().append(true).open(self.folder.path()?.join(NAME))?;
        ensure!(file.metadata()?.len() == len);
        let outcome = file.write_all(line).and_then(|()| file.sync_data());
        if outcome.is_err() {
            file.set_len(len)?;
        }
        Ok(outcome?)
    }

    /// Replaces the file with one that has these entries, so that a crash leaves either the old one or the new one.
    pub(super) fn rewrite(&mut self, groups: &[Group]) -> Result<()> {
        let folder = self.folder.create()?;
        let path = folder.join(NAME);
        match self.state {
            State::Missing | State::Unread if path.symlink_metadata().is_ok() => {
                bail!("the router could not read {} when it started: mend or move it, and restart", path.display())
            }
            State::Damaged => keep_copy(&path)?,
            _ => {}
        }

        let bytes = encode(groups)?;
        let new_path = path.with_added_extension("new");
        if let Err(error) = write_new(&new_path, &bytes).and_then(|()| fs::rename(&new_path, &path)) {
            _ = fs::remove_file(&new_path);
            return Err(anyhow!(error).context(format!("cannot write {}", path.display())));
        }
        self.state = State::Outdated;
        File::open(folder).and_then(|folder| folder.sync_all()).with_context(|| folder.display().to_string())?;

        self.state = State::Current { bytes: bytes.len() as u64, records: Group::entries(groups).count() };
        Ok(())
    }
}

/// Returns options that follow no link, and wait for no pipe.
fn plain_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
    options
}

fn write_new(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    _ = fs::remove_file(path);
    let mut file = plain_file().write(true).create_new(true).open(path)?;
    // The folder keeps others out. Its owner must be able to read what a router that ran as root has written.
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(bytes)?;
    file.sync_all()
}

fn keep_copy(path: &Path) -> Result<()> {
    let copy = path.with_added_extension("damaged");
    let bytes = match plain_file().read(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        opened => read_all(&opened?)?,
    };
    write_new(&copy, &bytes).with_context(|| format!("cannot write {}", copy.display()))
}
