//! The simulated wire between the clients and the router.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use net64_engine::Nanos;

/// The most by which a reordered datagram is held back: two ticks at 60 Hz.
const MAX_REORDER_DELAY: Nanos = 35_000_000;

/// How the wire mistreats datagrams. Each chance is from 0 to 1, and applies to each datagram on its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Conditions {
    loss: f64,
    duplication: f64,
    reordering: f64,
    delay: Duration,
    jitter: Duration,
}

#[track_caller]
fn checked(chance: f64) -> f64 {
    assert!((0.0..=1.0).contains(&chance), "a chance is from 0 to 1, and not {chance}");
    chance
}

impl Conditions {
    /// The conditions of a perfect wire, with no loss and no delay.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the chance that a datagram is lost.
    #[track_caller]
    pub fn loss(self, chance: f64) -> Self {
        Self { loss: checked(chance), ..self }
    }

    /// Sets the chance that a datagram arrives twice.
    #[track_caller]
    pub fn duplicate(self, chance: f64) -> Self {
        Self { duplication: checked(chance), ..self }
    }

    /// Sets the chance that a datagram takes up to 35 ms longer, so that later ones overtake it.
    #[track_caller]
    pub fn reorder(self, chance: f64) -> Self {
        Self { reordering: checked(chance), ..self }
    }

    /// Sets the time that a datagram takes one way.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Adds a random time of up to `jitter` to each datagram's delay. This reorders datagrams too.
    pub fn jitter(self, jitter: Duration) -> Self {
        Self { jitter, ..self }
    }
}

/// A datagram from a client to one of the router's ports.
#[derive(Clone)]
pub(crate) struct ToRouter {
    pub(crate) client: SocketAddr,
    pub(crate) server: SocketAddr,
    pub(crate) payload: Vec<u8>,
    pub(crate) tos: u8,
}

/// A datagram that has reached a client. [`Network::recv_with_info`](crate::Network::recv_with_info) returns it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// What the node sent.
    pub payload: Vec<u8>,
    /// The server's address that the datagram came from.
    pub from: SocketAddr,
    /// The TOS, or for IPv6 the traffic class, that the node gave it.
    pub tos: u8,
    /// Whether the node forbade fragmenting it. The wire has no MTU, so that changes nothing else.
    pub dont_fragment: bool,
}

#[derive(Clone)]
enum InFlight {
    ToRouter(ToRouter),
    ToClient { client: SocketAddr, datagram: Received },
}

/// Datagrams arrive by when they are due, and then in the order in which they were sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ArrivalOrder {
    due: Nanos,
    sequence: u64,
}

/// The datagrams that are on their way, those that wait for a client to read them, and the simulated clock.
pub(crate) struct Wire {
    now: Nanos,
    conditions: Conditions,
    random: fastrand::Rng,
    in_flight: BTreeMap<ArrivalOrder, InFlight>,
    next_sequence: u64,
    unread: BTreeMap<SocketAddr, VecDeque<Received>>,
}

impl Wire {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            now: 0,
            conditions: Conditions::new(),
            random: fastrand::Rng::with_seed(seed),
            in_flight: BTreeMap::new(),
            next_sequence: 0,
            unread: BTreeMap::new(),
        }
    }

    pub(crate) fn set_conditions(&mut self, conditions: Conditions) {
        self.conditions = conditions;
    }

    pub(crate) fn now(&self) -> Nanos {
        self.now
    }

    /// Whether a datagram has arrived that has yet to be taken or delivered.
    pub(crate) fn has_due(&self) -> bool {
        self.in_flight.first_key_value().is_some_and(|(next, _)| next.due <= self.now)
    }

    /// Moves the clock to `limit`, or to when the next datagram is due if that is sooner.
    pub(crate) fn advance_towards(&mut self, limit: Nanos) {
        self.now = self.in_flight.first_key_value().map_or(limit, |(next, _)| next.due.min(limit));
    }

    pub(crate) fn send_to_router(&mut self, datagram: ToRouter) {
        self.send(InFlight::ToRouter(datagram));
    }

    pub(crate) fn send_to_client(&mut self, client: SocketAddr, datagram: Received) {
        self.send(InFlight::ToClient { client, datagram });
    }

    fn send(&mut self, datagram: InFlight) {
        let Conditions { loss, duplication, reordering, delay, jitter } = self.conditions;
        if self.happens(loss) {
            return;
        }
        let copies = if self.happens(duplication) { 2 } else { 1 };
        for copy in std::iter::repeat_n(datagram, copies) {
            let held_back = if self.happens(reordering) { self.random.u64(1..=MAX_REORDER_DELAY) } else { 0 };
            let jitter = self.random.u64(..=nanos(jitter));
            let due = self.now.saturating_add(nanos(delay)).saturating_add(jitter).saturating_add(held_back);
            self.in_flight.insert(ArrivalOrder { due, sequence: self.next_sequence }, copy);
            self.next_sequence += 1;
        }
    }

    fn happens(&mut self, chance: f64) -> bool {
        self.random.f64() < chance
    }

    /// Returns the next datagram that is due at the router. Those due at clients before it are delivered on the way.
    pub(crate) fn take_for_router(&mut self) -> Option<ToRouter> {
        while let Some(next) = self.in_flight.first_entry()
            && next.key().due <= self.now
        {
            match next.remove() {
                InFlight::ToRouter(datagram) => return Some(datagram),
                InFlight::ToClient { client, datagram } => self.unread.entry(client).or_default().push_back(datagram),
            }
        }
        None
    }

    /// Returns the oldest datagram that has been delivered to a client.
    pub(crate) fn take_for_client(&mut self, client: SocketAddr) -> Option<Received> {
        self.unread.get_mut(&client)?.pop_front()
    }
}

pub(crate) fn nanos(time: Duration) -> Nanos {
    time.as_nanos().try_into().unwrap_or(Nanos::MAX)
}
