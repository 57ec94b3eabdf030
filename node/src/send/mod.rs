//! What the outbox does through its own router. Nothing here knows of a cluster.
//!
//! [`SendLanes`] is the way to the router, and is replaced when the router is. The other types outlast it, and each
//! queues its own kind of work on the lanes that it is given.

mod decisions;
mod hand_offs;
mod lanes;
mod messages;

pub(crate) use decisions::Decisions;
pub(crate) use hand_offs::{HandOffs, Taker};
pub(crate) use lanes::{Payload, SendLanes};
pub(crate) use messages::Messages;

/// Hands all that is queued to the router, and tells the inbox whether anything is still waiting for room.
#[inline]
pub(crate) fn flush(lanes: &mut SendLanes, messages: &mut Messages) {
    if messages.has_unposted() {
        messages.post_all(lanes);
    }
    lanes.flush();
    lanes.attachment().set_outbox_has_backlog(has_backlog(lanes, messages));
}

/// Whether any call that cannot fail for lack of room is still waiting for some.
#[inline]
pub(crate) fn has_backlog(lanes: &SendLanes, messages: &Messages) -> bool {
    messages.has_unposted() || lanes.has_deferred()
}
