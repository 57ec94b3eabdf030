//! Noticing when an isolated node frees pages of its files, and when the kernel has deleted those files.
//!
//! Whoever maps shared memory writable can free its pages, with `MADV_REMOVE` or `fallocate`. A packet thread that next
//! touches such a page must wait until the kernel has allocated it again. No seal stops that while the node can still map
//! the file, but inotify reports it, and reports nothing of what is written through a mapping.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use net64_attach::own_memory::OwnMemory;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// Names one node's memory.
pub(super) type MemoryId = u64;

#[derive(Default)]
pub(super) struct MemoryWatch {
    /// It is opened for the first isolated node, because each user may have only a few.
    inotify: Option<OwnedFd>,
    /// The memory of each file that is watched, by the watch's descriptor. A watch ends with its first event.
    files: BTreeMap<i32, MemoryId>,
}

impl MemoryWatch {
    /// Returns the descriptor that is readable when [`take_tampered`](Self::take_tampered) has news to read.
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn add(&mut self, id: MemoryId, memory: &OwnMemory) -> rustix::io::Result<()> {
        let descriptor = match &self.inotify {
            Some(descriptor) => descriptor,
            None => self.inotify.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
        };
        for path in memory.paths() {
            let flags = WatchFlags::MODIFY | WatchFlags::DELETE_SELF | WatchFlags::ONESHOT;
            self.files.insert(inotify::add_watch(descriptor, path, flags)?, id);
        }
        Ok(())
    }

    /// Returns the memories that have a file which is neither deleted nor tampered with.
    pub(super) fn watched(&self) -> BTreeSet<MemoryId> {
        self.files.values().copied().collect()
    }

    /// Returns the memories whose files have been changed, other than through a mapping, since the last call.
    pub(super) fn take_tampered(&mut self) -> BTreeSet<MemoryId> {
        let mut tampered = BTreeSet::new();
        let Some(descriptor) = &self.inotify else { return tampered };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(descriptor, &mut buffer);
        while let Ok(event) = events.next() {
            let memory = self.files.remove(&event.wd());
            if event.events().contains(ReadFlags::MODIFY) {
                tampered.extend(memory);
            }
        }
        tampered
    }
}
