//! Noticing an isolated node that frees pages of its lanes or its send area.
//!
//! Whoever maps shared memory writable can free its pages, with `MADV_REMOVE` or `fallocate`. A packet thread that next
//! touches such a page must wait until the kernel has allocated it again. No seal stops that while the node can still map
//! the file, but inotify reports it, and reports nothing of what is written through a mapping.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use net64_attach::own_memory::OwnMemory;
use net64_engine::NodeSlot;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

#[derive(Default)]
pub(super) struct TamperWatch {
    /// It is opened for the first isolated node, because each user may have only a few.
    inotify: Option<OwnedFd>,
    /// The node of each watch, by the watch's descriptor.
    nodes: BTreeMap<i32, NodeSlot>,
}

impl TamperWatch {
    /// Returns the descriptor that is readable when [`take_tampering`](Self::take_tampering) may find something.
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn add(&mut self, slot: NodeSlot, memory: &OwnMemory) -> rustix::io::Result<()> {
        let descriptor = match &self.inotify {
            Some(descriptor) => descriptor,
            None => self.inotify.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
        };
        for path in memory.writable_paths() {
            let watch = inotify::add_watch(descriptor, path, WatchFlags::MODIFY | WatchFlags::ONESHOT)?;
            self.nodes.insert(watch, slot);
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, slot: NodeSlot) {
        let Some(descriptor) = &self.inotify else { return };
        for (watch, _) in self.nodes.extract_if(.., |_, node| *node == slot) {
            // This fails only for a watch that has reported, and so has ended by itself.
            _ = inotify::remove_watch(descriptor, watch);
        }
    }

    /// Returns the nodes that have changed their files, other than through a mapping, since the last call.
    pub(super) fn take_tampering(&self) -> BTreeSet<NodeSlot> {
        let mut found = BTreeSet::new();
        let Some(descriptor) = &self.inotify else { return found };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(descriptor, &mut buffer);
        while let Ok(event) = events.next() {
            found.extend(self.nodes.get(&event.wd()));
        }
        found
    }
}
