//! Attaching, and receiving with no copy.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use net64_node::{Batch, Event, Events, Inbox, PerSession, Session};

use crate::boundary::{Failure, free, non_null, value_or_code, zero_or_code};
use crate::event::net64_event;
use crate::options::net64_options;
use crate::outbox::net64_outbox;
use crate::packet_info::net64_packet_info;
use crate::system::give_away;

/// The receiving half of a node.
pub struct net64_inbox {
    /// The last event that was read. It borrows `batch`, as `events` does.
    last: Option<Event<'static>>,
    /// `events` borrows `batch`, which borrows `inbox`. Each is dropped before what it borrows is used again. Both
    /// pointers come from leaked boxes.
    events: Option<Events<'static>>,
    batch: Option<NonNull<Batch<'static>>>,
    inbox: NonNull<Inbox>,
    port: u16,
    contexts: PerSession<*mut c_void>,
}

impl net64_inbox {
    fn new(inbox: Inbox) -> Self {
        let (port, contexts) = (inbox.port(), PerSession::new());
        Self { last: None, events: None, batch: None, port, contexts, inbox: Box::leak(Box::new(inbox)).into() }
    }

    /// The event that net64_next() has just given.
    pub(crate) fn last_event(&self) -> Result<&Event<'_>, Failure> {
        self.last.as_ref().ok_or(Failure::Invalid("net64_next() has not just given an event"))
    }

    /// The inbox, unless a batch borrows it.
    fn between_batches(&mut self) -> Result<&mut Inbox, Failure> {
        match self.batch {
            Some(_) => Err(Failure::Invalid("a batch is still being read")),
            None => Ok(self.release()),
        }
    }

    /// Drops the batch, which leaves its unread events for the next. Returns the inbox, which nothing else then borrows.
    fn release(&mut self) -> &'static mut Inbox {
        self.last = None;
        self.events = None;
        if let Some(batch) = self.batch.take() {
            // SAFETY: the pointer comes from a leaked box, and the events that borrowed the batch are gone.
            drop(unsafe { Box::from_raw(batch.as_ptr()) });
        }
        // SAFETY: nothing borrows the inbox now. The caller's borrow either ends with its call, or is kept in `batch`,
        // which the next call of this function drops first.
        unsafe { self.inbox.as_mut() }
    }

    /// Keeps a batch, so that its events can be read one call at a time.
    fn hold(&mut self, batch: Batch<'static>) {
        let batch = NonNull::from(Box::leak(Box::new(batch)));
        self.batch = Some(batch);
        // SAFETY: the batch stays where it is, and is not touched, until `release` has dropped the events.
        self.events = Some(unsafe { batch.as_ref() }.iter());
    }
}

impl Drop for net64_inbox {
    fn drop(&mut self) {
        self.release();
        // SAFETY: the pointer comes from a leaked box, and nothing borrows the inbox now.
        drop(unsafe { Box::from_raw(self.inbox.as_ptr()) });
    }
}

/// Attaches to the router, and writes the two halves of the node to `inbox` and `outbox`. If no router is running, this
/// waits for one. The port is served until both halves are freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_attach(
    options: Option<&net64_options>,
    inbox: Option<&mut MaybeUninit<*mut net64_inbox>>,
    outbox: Option<&mut MaybeUninit<*mut net64_outbox>>,
) -> c_int {
    zero_or_code(|| {
        let inbox_handle = non_null(inbox)?.write(ptr::null_mut());
        let outbox_handle = non_null(outbox)?.write(ptr::null_mut());
        // SAFETY: the caller's options hold only null pointers and C strings.
        let (inbox, outbox) = unsafe { non_null(options)?.builder() }?.attach()?;
        *inbox_handle = Box::into_raw(Box::new(net64_inbox::new(inbox)));
        *outbox_handle = Box::into_raw(Box::new(net64_outbox(outbox)));
        Ok(())
    })
}

/// Frees an inbox. A null pointer does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn net64_inbox_free(inbox: Option<Box<net64_inbox>>) {
    free(inbox);
}

/// Returns the port that the node serves.
#[unsafe(no_mangle)]
pub extern "C" fn net64_inbox_port(inbox: Option<&net64_inbox>) -> c_int {
    value_or_code(|| Ok(non_null(inbox)?.port.into()))
}

/// Returns a new file descriptor for poll(). When it is readable, call net64_recv() with a time-out of zero. It stays
/// readable until that returns 0. Ask for it between batches. Never read from it, and close it when you are done.
/// On Windows it is a SOCKET, for WSAPoll().
#[unsafe(no_mangle)]
pub extern "C" fn net64_inbox_descriptor(inbox: Option<&mut net64_inbox>) -> c_int {
    value_or_code(|| Ok(give_away(non_null(inbox)?.between_batches()?.descriptor()?)))
}

/// Returns 1 if the node has a router, and 0 while it waits for the next. Ask between batches.
#[unsafe(no_mangle)]
pub extern "C" fn net64_is_attached(inbox: Option<&mut net64_inbox>) -> c_int {
    value_or_code(|| Ok(non_null(inbox)?.between_batches()?.is_attached().into()))
}

/// Sets the `context` of the session's further events, which is a place for your own data. NET64_CLOSED and NET64_HANDED_OFF
/// are the last to have it. After net64_close(), which brings no event, set it to null.
#[unsafe(no_mangle)]
pub extern "C" fn net64_set_context(inbox: Option<&mut net64_inbox>, session: u64, context: *mut c_void) -> c_int {
    zero_or_code(|| {
        let (contexts, session) = (&mut non_null(inbox)?.contexts, Session::from_bits(session));
        _ = if context.is_null() { contexts.remove(session) } else { contexts.insert(session, context) };
        Ok(())
    })
}

/// Takes one batch of events, which you then read with net64_next(). A batch has a bounded size. If you have not read
/// all of the last batch, the rest of that is the next one.
///
/// This waits for up to `timeout_us` microseconds, or for ever if that is negative. It returns 1 if there is a batch. It
/// returns 0 if the time is up, if a signal handler has interrupted the wait, or if the outbox needs a flush, as when
/// the node has just moved to another router.
#[unsafe(no_mangle)]
pub extern "C" fn net64_recv(inbox: Option<&mut net64_inbox>, timeout_us: i64) -> c_int {
    value_or_code(|| {
        let handle = non_null(inbox)?;
        let batch = if timeout_us == 0 {
            handle.release().try_recv()?
        } else if let Some(deadline) = deadline_after(timeout_us) {
            handle.release().recv_until(deadline)?
        } else {
            handle.release().recv()?
        };
        if batch.is_empty() {
            return Ok(0);
        }
        handle.hold(batch);
        Ok(1)
    })
}

/// When a time-out ends, or `None` if it is negative or too long to represent.
fn deadline_after(timeout_us: i64) -> Option<Instant> {
    let timeout = Duration::from_micros(timeout_us.try_into().ok()?);
    Instant::now().checked_add(timeout)
}

/// Writes the batch's next event to `event`, and returns true. At the end of the batch it returns false, and gives the
/// batch's frames back to the router.
#[unsafe(no_mangle)]
pub extern "C" fn net64_next(inbox: Option<&mut net64_inbox>, event: Option<&mut MaybeUninit<net64_event>>) -> bool {
    let written = value_or_code(|| {
        let handle = non_null(inbox)?;
        let event = non_null(event)?;
        let translate = |event| Some((net64_event::translate(event)?, event));
        match handle.events.as_mut().and_then(|events| events.find_map(translate)) {
            Some((mut next, last)) => {
                let context = handle.contexts.remove_ended(&last);
                let context = context.or_else(|| handle.contexts.get(Session::from_bits(next.session)).copied());
                next.context = context.unwrap_or_default();
                handle.last = Some(last);
                event.write(next);
                Ok(1)
            }
            None => {
                handle.release();
                Ok(0)
            }
        }
    });
    written == 1
}

/// Writes the local address and the TOS of the event that net64_next() has just given. It fails with NET64_E_INVALID
/// unless that event is NET64_PACKET, NET64_OPENED or NET64_NEW_ADDRESS.
#[unsafe(no_mangle)]
pub extern "C" fn net64_event_info(
    inbox: Option<&net64_inbox>,
    info: Option<&mut MaybeUninit<net64_packet_info>>,
) -> c_int {
    zero_or_code(|| {
        let (Event::Packet { info: last, .. }
        | Event::Opened { info: last, .. }
        | Event::NewAddress { info: last, .. }) = non_null(inbox)?.last_event()?
        else {
            return Err(Failure::Invalid("the last event is not about a packet"));
        };
        non_null(info)?.write(net64_packet_info::new(last.local_addr(), last.tos(), None));
        Ok(())
    })
}
