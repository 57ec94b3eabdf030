//! The descriptor on systems other than Linux, which is the node's bell itself. Such a node has no router to check on.

use std::time::Instant;

use net64_abi::lane;
use shm_ring::Signal;

use crate::attachment::Attachment;
use crate::{Error, OwnedDescriptor};

pub(super) struct Descriptor {
    /// The wake word by which the node asks the router to ring the bell.
    bell: Signal,
}

impl Descriptor {
    /// Makes a descriptor that starts out readable.
    pub(super) fn new(attachment: &Attachment) -> Result<Self, Error> {
        Self::make_readable(attachment);
        Ok(Self { bell: attachment.signal(lane::NODE_BELL)? })
    }

    /// Only the test kit can change the router. The user's copy is then readable for ever.
    pub(super) fn change_router(&mut self, last: &Attachment, next: &Attachment) -> Result<(), Error> {
        Self::make_readable(last);
        *self = Self::new(next)?;
        Ok(())
    }

    /// Makes the descriptor unreadable until the router has news. It has no timer, so it stays readable while the outbox
    /// needs another flush.
    pub(super) fn arm(&mut self, attachment: &Attachment, _: Instant) {
        attachment.node_bell().silence();
        self.bell.arm();
        if attachment.outbox_has_backlog() {
            Self::make_readable(attachment);
        }
    }

    pub(super) fn make_readable(attachment: &Attachment) {
        attachment.node_bell().ring();
    }

    /// Returns a copy for the node's user.
    pub(super) fn share(&self, attachment: &Attachment) -> std::io::Result<OwnedDescriptor> {
        attachment.node_bell().source().try_clone().map(Into::into)
    }
}
