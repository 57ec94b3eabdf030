//! The account of the memory that isolated nodes have been given, for as long as the kernel holds any of it.
//!
//! A node can keep its pages after it has left or has moved to another router, and they stay charged to the router. Such
//! memory is a *leftover*. A user who has too many is given no more memory, which bounds what a user can keep.
//!
//! A leftover ends in two steps. A thread waits until [nothing holds](OwnMemory::check) its files or its pages, and closes
//! the files. Then the kernel reports that it has deleted them, which a descriptor opened with `O_PATH` would put off. If
//! the node has tampered with a file, neither step proves anything, and the leftover is *lost*: it counts until the
//! operator reloads the router.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use net64_attach::own_memory::{Holding, OwnMemory};
use net64_engine::NodeSlot;
use tracing::warn;

use super::memory_watch::{MemoryId, MemoryWatch};
use crate::sys::spawn_unprivileged;

/// The first and the longest pause between two checks of a leftover.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(1);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Memory that a router passes on to the one that takes over, where it is a leftover.
pub(crate) struct Leftover {
    pub(crate) user: Option<u32>,
    /// The files, unless the memory is lost.
    pub(crate) files: Option<Arc<OwnMemory>>,
}

#[derive(Default)]
pub(super) struct Memories {
    entries: BTreeMap<MemoryId, Entry>,
    next_id: MemoryId,
    watch: MemoryWatch,
}

struct Entry {
    user: Option<u32>,
    /// The slot of the node, until its memory becomes a leftover.
    slot: Option<NodeSlot>,
    /// The node's record owns the files, and after it the thread that checks them.
    files: Weak<OwnMemory>,
    is_lost: Arc<AtomicBool>,
}

impl Entry {
    fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Acquire)
    }
}

impl Memories {
    /// Returns the descriptor that is readable when [`update`](Self::update) has work.
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.watch.descriptor()
    }

    /// Enters the memory of a new node.
    pub(super) fn add(&mut self, slot: NodeSlot, user: Option<u32>, files: &Arc<OwnMemory>) {
        self.insert(Some(slot), user, Some(files));
    }

    /// Notes whose a node has turned out to be.
    pub(super) fn set_user(&mut self, slot: NodeSlot, user: u32) {
        if let Some(entry) = self.entry_of(slot) {
            entry.user = Some(user);
        }
    }

    /// Makes a leftover of the memory of a node whose slot is being freed.
    pub(super) fn leave(&mut self, slot: NodeSlot) {
        if let Some(entry) = self.entry_of(slot) {
            entry.slot = None;
            start_checking(entry);
        }
    }

    /// Enters what the last router has passed on.
    pub(super) fn adopt(&mut self, leftover: &Leftover) {
        start_checking(self.insert(None, leftover.user, leftover.files.as_ref()));
    }

    /// Returns all memory that is to be passed on, whether or not its node is attached.
    pub(super) fn to_pass_on(&self) -> Vec<Leftover> {
        let leftover_of =
            |entry: &Entry| Leftover { user: entry.user, files: entry.files.upgrade().filter(|_| !entry.is_lost()) };
        self.entries.values().map(leftover_of).collect()
    }

    pub(super) fn leftovers_of(&self, user: u32) -> usize {
        self.entries.values().filter(|entry| entry.slot.is_none() && entry.user == Some(user)).count()
    }

    /// Forgets the leftovers that have ended, and returns the nodes that have freed pages since the last call.
    pub(super) fn update(&mut self) -> BTreeSet<NodeSlot> {
        let mut tampering = BTreeSet::new();
        for entry in self.watch.take_tampered().iter().filter_map(|id| self.entries.get(id)) {
            entry.is_lost.store(true, Ordering::Release);
            tampering.extend(entry.slot);
        }

        let watched = self.watch.watched();
        self.entries.retain(|id, entry| entry.files.strong_count() > 0 || entry.is_lost() || watched.contains(id));
        tampering
    }

    /// Stops counting the leftovers that could never end.
    pub(super) fn forget_lost(&mut self) {
        self.entries.retain(|_, entry| entry.slot.is_some() || !entry.is_lost());
    }

    fn entry_of(&mut self, slot: NodeSlot) -> Option<&mut Entry> {
        self.entries.values_mut().find(|entry| entry.slot == Some(slot))
    }

    fn insert(&mut self, slot: Option<NodeSlot>, user: Option<u32>, files: Option<&Arc<OwnMemory>>) -> &Entry {
        self.next_id += 1;
        if let Some(Err(error)) = files.map(|files| self.watch.add(self.next_id, files)) {
            warn!("cannot watch an isolated node's memory: {error}; raise the limits in /proc/sys/fs/inotify");
        }
        let is_lost = Arc::new(AtomicBool::new(files.is_none()));
        let files = files.map(Arc::downgrade).unwrap_or_default();
        self.entries.entry(self.next_id).or_insert(Entry { user, slot, files, is_lost })
    }
}

/// Starts the thread that keeps a leftover's files open until nothing else holds them. Each leftover has its own, because
/// a check is slow while pages are pinned, and must not hold up that of another user's.
fn start_checking(entry: &Entry) {
    let Some(files) = entry.files.upgrade() else { return };
    let is_lost = entry.is_lost.clone();
    let check_until_released = move || {
        let mut interval = MIN_CHECK_INTERVAL;
        while !is_lost.load(Ordering::Acquire) {
            std::thread::sleep(interval);
            match files.check() {
                Holding::Released => return,
                Holding::Held => interval = MAX_CHECK_INTERVAL.min(interval * 2),
                Holding::Unknowable => is_lost.store(true, Ordering::Release),
            }
        }
    };
    if spawn_unprivileged("net64-leftover", check_until_released).is_err() {
        entry.is_lost.store(true, Ordering::Release);
    }
}
