//! A socket's receiving half. It gives datagrams to the caller, and every other event to the writer.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Instant;

use super::lock;
use super::received::Copied;
use super::writer::Writer;
use crate::inbox::Receiver;
use crate::packet_info::OwnedPacketInfo;
use crate::{Arrival, Error, Event};

pub(super) struct Reader {
    receiver: Receiver,
    /// Whether some client has several sessions. Only then must the writer hear which session each datagram is of.
    has_shared_addresses: bool,
    /// The next datagram, if it has been peeked at.
    peeked: Option<Peeked>,
}

/// What becomes of a datagram once it has been copied to the caller.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Then {
    Remove,
    Leave,
}

struct Peeked {
    payload: Vec<u8>,
    peer: SocketAddr,
    arrived: Arrival,
    info: OwnedPacketInfo,
}

impl Reader {
    pub(super) fn new(receiver: Receiver) -> Self {
        Self { receiver, has_shared_addresses: false, peeked: None }
    }

    pub(super) fn receiver(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    /// Whether a receive may find anything.
    pub(super) fn has_news(&self) -> bool {
        self.peeked.is_some() || self.receiver.has_news()
    }

    /// Copies the next datagram to `buffer`, if that needs no new batch, and returns what `describe` says of it.
    pub(super) fn next_datagram<T>(
        &mut self,
        writer: &Mutex<Writer>,
        buffer: &mut [u8],
        then: Then,
        describe: impl Fn(Copied<'_>) -> T,
    ) -> Option<T> {
        let Self { receiver, has_shared_addresses, peeked } = self;
        if let Some(Peeked { payload, peer, arrived, info }) = peeked {
            let datagram =
                describe(Copied { len: copy(payload, buffer), peer: *peer, arrived: *arrived, info: info.get() });
            peeked.take_if(|_| then == Then::Remove);
            return Some(datagram);
        }

        let mut take = |event: Event<'_>| {
            let Event::Packet { session, peer, payload, arrived, info } = event else {
                *has_shared_addresses = track(writer, event);
                return None;
            };
            if *has_shared_addresses {
                lock(writer).prefer(session, peer);
            }
            if then == Then::Leave {
                *peeked = Some(Peeked { payload: payload.to_vec(), peer, arrived, info: OwnedPacketInfo::new(info) });
            }
            Some(describe(Copied { len: copy(payload, buffer), peer, arrived, info }))
        };

        // Only packets are saved, and they are older than any batch.
        if let Some(datagram) = receiver.pop_saved(&mut take) {
            return datagram;
        }
        if !receiver.has_batch() {
            return None;
        }
        let mut events = receiver.events();
        let datagram = events.find_map(take);
        receiver.read_to(events.cursor());
        datagram
    }

    /// Takes a batch if there is one, without waiting. If the caller should wait for news and then call this again, it
    /// returns the time until which to wait.
    pub(super) fn fetch(&mut self, may_wait: bool, mut deadline: Option<Instant>) -> Result<Option<Instant>, Error> {
        if !may_wait {
            return self.receiver.poll_for_batch().map(|()| None);
        }
        self.receiver.note_wait();
        self.receiver.look(&mut deadline)
    }

    /// Follows the router from the middle of a batch, so that a slow reader's replies do not go to one that has ended.
    pub(super) fn keep_up(&mut self, writer: &Mutex<Writer>) {
        if self.peeked.is_some() || self.receiver.has_unread() {
            self.receiver.follow_router_if_due(&mut track_and_keep_packets(writer, &mut self.has_shared_addresses));
        }
    }

    /// Brings the writer up to date with the router, and saves the datagrams that are in the way for later receives.
    pub(super) fn catch_up(&mut self, writer: &Mutex<Writer>) -> Result<(), Error> {
        let filter = &mut track_and_keep_packets(writer, &mut self.has_shared_addresses);
        self.receiver.follow_router_now(filter)?;
        self.receiver.save_events(filter)
    }
}

/// Copies as much of a payload as fits, and returns how much that is.
#[inline]
fn copy(payload: &[u8], buffer: &mut [u8]) -> usize {
    let len = payload.len().min(buffer.len());
    buffer[..len].copy_from_slice(&payload[..len]);
    len
}

/// Gives the writer an event, and returns whether some client now has several sessions.
fn track(writer: &Mutex<Writer>, event: Event<'_>) -> bool {
    let mut writer = lock(writer);
    writer.track(event);
    writer.has_shared_addresses()
}

/// A filter for the events that are about to be saved.
fn track_and_keep_packets(writer: &Mutex<Writer>, has_shared_addresses: &mut bool) -> impl FnMut(Event<'_>) -> bool {
    move |event| {
        let is_packet = matches!(event, Event::Packet { .. });
        if !is_packet {
            *has_shared_addresses = track(writer, event);
        }
        is_packet
    }
}
