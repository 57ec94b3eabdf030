//! Reading what has been received.

use std::fmt;
use std::net::SocketAddr;

use net64_abi::packet::Ip;
use net64_abi::record::EventRecord;

use crate::attachment::Attachment;
use crate::lanes::Lanes;
use crate::staleness::GROUP;
use crate::{CloseReason, Event, Inbox, Session};

/// Some events, with the frames that hold their payloads. Dropping it gives the frames back to the router.
///
/// A payload cannot outlive its batch:
///
/// ```compile_fail,E0505
/// # use net64_node::{Event, Node};
/// # let (mut inbox, _) = Node::builder().attach().unwrap();
/// let batch = inbox.recv().unwrap();
/// let Some(Event::Packet { payload, .. }) = batch.iter().next() else { return };
/// drop(batch);
/// println!("{payload:?}");
/// ```
#[derive(Debug)]
#[must_use = "dropping a batch discards its events"]
pub struct Batch<'a> {
    pub(crate) inbox: &'a mut Inbox,
}

impl Batch<'_> {
    /// The events, in order. Those of a session that the node has [closed](crate::Outbox::close) are left out, even if
    /// it does so half-way through. So is a packet that has waited for longer than the router's `--stale-after` by the
    /// time that it is reached. No other event is ever left out.
    #[inline]
    pub fn iter(&self) -> Events<'_> {
        let Inbox { lanes, lost, .. } = &*self.inbox;
        Events {
            lanes,
            attachment: &lanes.attachment,
            entries: lanes.held(),
            position: 0,
            stale: 0,
            opened: false,
            lost,
        }
    }

    /// Whether the wait ended with nothing received.
    pub fn is_empty(&self) -> bool {
        self.inbox.lanes.held().is_empty() && self.inbox.lost.is_empty()
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.inbox.release();
    }
}

impl<'b> IntoIterator for &'b Batch<'_> {
    type Item = Event<'b>;
    type IntoIter = Events<'b>;

    #[inline]
    fn into_iter(self) -> Events<'b> {
        self.iter()
    }
}

/// The iterator over a [`Batch`].
#[derive(Clone)]
pub struct Events<'b> {
    lanes: &'b Lanes,
    /// These two are the lanes', and are here so that a loop can keep them in registers.
    attachment: &'b Attachment,
    entries: &'b [u32],
    position: usize,
    /// The verdict on the position's group.
    stale: u16,
    /// The entry at the position is two events, and its `Opened` has been given.
    opened: bool,
    lost: &'b [(Session, SocketAddr)],
}

impl<'b> Iterator for Events<'b> {
    type Item = Event<'b>;

    // As a call it costs a hundred instructions more, most of them for fields that the caller never looks at.
    #[inline(always)]
    fn next(&mut self) -> Option<Event<'b>> {
        while let Some(&entry) = self.entries.get(self.position) {
            if self.position.is_multiple_of(GROUP) {
                self.stale = self.lanes.judge(self.position / GROUP);
            }
            let record = self.attachment.record_at(entry)?;
            let session = Session::from_bits(record.session);
            let peer = SocketAddr::new(Ip(record.peer_ip).into(), record.peer_port);
            let is_open = self.attachment.sessions.get(session.0).is_some();
            self.opened = is_open && record.kind == EventRecord::OPENED && !self.opened;
            if self.opened {
                return Some(Event::Opened { session, peer });
            }
            let is_fresh = self.stale >> (self.position % GROUP) & 1 == 0;
            self.position += 1;
            match record.kind {
                EventRecord::PACKET | EventRecord::OPENED if is_open && is_fresh => {
                    let start = entry as usize + size_of::<EventRecord>();
                    let payload = self.attachment.receive_area.lent(start, record.len.into())?;
                    return Some(Event::Packet { session, peer, payload });
                }
                EventRecord::INHERITED if is_open => return Some(Event::Inherited { session, peer }),
                EventRecord::CLOSED if is_open => {
                    let reason = match record.detail {
                        EventRecord::IDLE => CloseReason::Idle,
                        EventRecord::NOT_ACCEPTED => CloseReason::NotAccepted,
                        _ => CloseReason::Other,
                    };
                    return Some(Event::Closed { session, peer, reason });
                }
                _ => {}
            }
        }
        let &(session, peer) = self.lost.split_off_first()?;
        Some(Event::Closed { session, peer, reason: CloseReason::RouterGone })
    }
}

impl fmt::Debug for Events<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
