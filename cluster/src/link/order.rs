//! Keeping each session's frames in the order in which they were sent.
//!
//! A session's packets travel as datagrams, and its other frames on a stream. QUIC keeps no order among datagrams, nor between them
//! and a stream. A hand-off needs that order: the fence must follow the last packet, and the taker's first reply must follow its
//! consent. So the sender [stamps](Stamper) each frame with the last frame of the other kind that concerned the same session, and the
//! receiver [holds it back](Merger) until that one has been delivered.
//!
//! Order matters only within a session. A late datagram is dropped if a later frame of its own session has got ahead of it, and is
//! delivered otherwise.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The sender keeps its counts in this many buckets, and not for each session, so it never has to learn that a session has ended.
/// Sessions that share a bucket wait for each other's frames.
const BUCKETS: usize = 509;

/// How long a stream frame waits for the datagram before it. The wait ends sooner if any later datagram arrives.
const DATAGRAM_TIMEOUT: Duration = Duration::from_millis(20);

/// The most datagrams that may wait for stream frames. Further ones are dropped.
const MAX_WAITING_DATAGRAMS: usize = 16_384;

/// How many frames the receiver remembers. A datagram that more have overtaken is dropped, whatever their sessions.
const HISTORY_FRAMES: usize = 8192;

/// A frame's place in the order. Datagrams and stream frames are numbered separately, each from one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Stamp {
    number: u64,
    /// The number of the frame of the other kind that this one must follow, or zero.
    after: u64,
}

/// The number of the last frame of each kind.
#[derive(Clone, Copy, Default)]
struct LastSent {
    datagram: u64,
    stream_frame: u64,
}

/// The sending side, which gives each frame its [`Stamp`].
pub(super) struct Stamper {
    overall: LastSent,
    buckets: Box<[LastSent; BUCKETS]>,
}

impl Default for Stamper {
    fn default() -> Self {
        Self { overall: LastSent::default(), buckets: Box::new([LastSent::default(); BUCKETS]) }
    }
}

impl Stamper {
    pub(super) fn stamp_datagram(&mut self, session: u64) -> Stamp {
        self.overall.datagram += 1;
        let number = self.overall.datagram;

        let bucket = self.bucket(session);
        bucket.datagram = number;
        Stamp { number, after: bucket.stream_frame }
    }

    /// Stamps a frame for the stream. A frame of no particular session follows the datagrams of every session.
    pub(super) fn stamp_stream_frame(&mut self, session: Option<u64>) -> Stamp {
        self.overall.stream_frame += 1;
        let number = self.overall.stream_frame;

        let Some(session) = session else {
            return Stamp { number, after: self.overall.datagram };
        };
        let bucket = self.bucket(session);
        bucket.stream_frame = number;
        Stamp { number, after: bucket.datagram }
    }

    fn bucket(&mut self, session: u64) -> &mut LastSent {
        &mut self.buckets[(session % BUCKETS as u64) as usize]
    }
}

/// The receiving side, which merges the datagrams and the stream into one sequence of frames of type `T`.
pub(super) struct Merger<T> {
    history: History,
    /// The number of the last stream frame that was delivered.
    last_stream_frame: u64,
    waiting_stream_frames: VecDeque<WaitingFrame<T>>,
    /// Datagrams that wait, by the number of the stream frame that they wait for, in the order of their arrival.
    waiting_datagrams: BTreeMap<u64, Vec<T>>,
    waiting_datagram_count: usize,
    /// Datagrams that can be delivered.
    ready: VecDeque<T>,
}

/// A stream frame that may have to wait for a datagram.
struct WaitingFrame<T> {
    stamp: Stamp,
    session: Option<u64>,
    deadline: Instant,
    frame: T,
}

impl<T> Default for Merger<T> {
    fn default() -> Self {
        Self {
            history: History::default(),
            last_stream_frame: 0,
            waiting_stream_frames: VecDeque::new(),
            waiting_datagrams: BTreeMap::new(),
            waiting_datagram_count: 0,
            ready: VecDeque::new(),
        }
    }
}

impl<T> Merger<T> {
    pub(super) fn push_datagram(&mut self, stamp: Stamp, session: u64, frame: T) {
        if self.history.is_too_late(session, stamp.number) {
            return;
        }
        self.history.advance(Some(session), stamp.number);

        if stamp.after <= self.last_stream_frame {
            self.ready.push_back(frame);
        } else if self.waiting_datagram_count < MAX_WAITING_DATAGRAMS {
            self.waiting_datagrams.entry(stamp.after).or_default().push(frame);
            self.waiting_datagram_count += 1;
        }
    }

    pub(super) fn push_stream_frame(&mut self, stamp: Stamp, session: Option<u64>, frame: T, now: Instant) {
        self.waiting_stream_frames.push_back(WaitingFrame { stamp, session, deadline: now + DATAGRAM_TIMEOUT, frame });
    }

    /// Returns the next frame that can be delivered.
    pub(super) fn pop(&mut self, now: Instant) -> Option<T> {
        if let Some(frame) = self.ready.pop_front() {
            return Some(frame);
        }

        let can_go = |next: &mut WaitingFrame<T>| next.stamp.after <= self.history.highest || next.deadline <= now;
        let WaitingFrame { stamp, session, frame, .. } = self.waiting_stream_frames.pop_front_if(can_go)?;
        self.last_stream_frame = stamp.number;
        self.history.advance(session, stamp.after);

        for (_, datagrams) in self.waiting_datagrams.extract_if(..=stamp.number, |_, _| true) {
            self.waiting_datagram_count -= datagrams.len();
            self.ready.extend(datagrams);
        }
        Some(frame)
    }

    /// Returns the time at which [`pop`](Self::pop) will have a frame even if nothing more arrives.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.waiting_stream_frames.front().map(|next| next.deadline)
    }
}

/// How far each session has got in the numbering of datagrams, as far as the latest frames show.
///
/// This is a log and not a map, so a datagram that arrives in order costs one push, and no session has to be removed.
#[derive(Default)]
struct History {
    /// The highest number that any session has reached.
    highest: u64,
    /// Every session counts as having reached this number. It covers the entries that have left the log.
    floor: u64,
    log: VecDeque<Progress>,
}

/// An entry of the [`History`]: `session` has reached the datagram number `reached`.
struct Progress {
    session: u64,
    reached: u64,
    /// [`History::highest`] just after this entry was made. Neither this entry nor an earlier one has reached further.
    highest: u64,
}

impl History {
    /// Whether the session has already reached this datagram's number.
    fn is_too_late(&self, session: u64, number: u64) -> bool {
        let mut overtakers = self.log.iter().rev().take_while(|entry| entry.highest >= number);
        number <= self.floor || overtakers.any(|entry| entry.session == session && entry.reached >= number)
    }

    /// Records that a session has reached a datagram number. With `None`, every session has.
    fn advance(&mut self, session: Option<u64>, reached: u64) {
        self.highest = self.highest.max(reached);
        let Some(session) = session else {
            self.floor = self.floor.max(reached);
            return;
        };

        if self.log.len() == HISTORY_FRAMES
            && let Some(oldest) = self.log.pop_front()
        {
            self.floor = self.floor.max(oldest.reached);
        }
        self.log.push_back(Progress { session, reached, highest: self.highest });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::iter;

    use super::*;

    fn pop_all<T>(merger: &mut Merger<T>, now: Instant) -> Vec<T> {
        iter::from_fn(|| merger.pop(now)).collect()
    }

    #[test]
    fn a_datagram_that_only_other_sessions_have_overtaken_is_delivered() {
        // The second of these shares the late session's bucket.
        for other in [2, 1 + BUCKETS as u64] {
            let mut stamper = Stamper::default();
            let late = stamper.stamp_datagram(1);
            let datagram = stamper.stamp_datagram(other);
            let stream_frame = stamper.stamp_stream_frame(Some(other));

            let now = Instant::now();
            let mut merger = Merger::default();
            merger.push_datagram(datagram, other, "other's datagram");
            merger.push_stream_frame(stream_frame, Some(other), "other's stream frame", now);
            assert_eq!(pop_all(&mut merger, now), ["other's datagram", "other's stream frame"]);

            merger.push_datagram(late, 1, "late");
            assert_eq!(pop_all(&mut merger, now), ["late"]);
        }
    }

    #[test]
    fn a_datagram_that_its_own_session_has_overtaken_is_dropped() {
        let mut stamper = Stamper::default();
        let late = stamper.stamp_datagram(1);
        let datagram = stamper.stamp_datagram(1);

        let mut merger = Merger::default();
        merger.push_datagram(datagram, 1, "second");
        merger.push_datagram(late, 1, "first");
        assert_eq!(pop_all(&mut merger, Instant::now()), ["second"]);
    }

    #[test]
    fn a_datagram_that_a_stream_frame_has_given_up_on_is_dropped() {
        for session in [Some(1), None] {
            let mut stamper = Stamper::default();
            let late = stamper.stamp_datagram(1);
            let stream_frame = stamper.stamp_stream_frame(session);

            let start = Instant::now();
            let mut merger = Merger::default();
            merger.push_stream_frame(stream_frame, session, "stream frame", start);
            assert_eq!(merger.pop(start), None);
            assert_eq!(merger.pop(start + DATAGRAM_TIMEOUT), Some("stream frame"));

            merger.push_datagram(late, 1, "late");
            assert_eq!(merger.pop(start + DATAGRAM_TIMEOUT), None);
        }
    }

    #[test]
    fn a_session_stays_in_order_after_the_history_has_forgotten_it() {
        let mut stamper = Stamper::default();
        let late = stamper.stamp_datagram(1);

        let mut merger = Merger::default();
        merger.push_datagram(stamper.stamp_datagram(1), 1, "second");
        for _ in 0..HISTORY_FRAMES {
            merger.push_datagram(stamper.stamp_datagram(2), 2, "other");
        }
        merger.push_datagram(late, 1, "first");

        assert_eq!(merger.history.log.len(), HISTORY_FRAMES);
        assert!(!pop_all(&mut merger, Instant::now()).contains(&"first"));
    }

    /// A frame of the seeded test.
    #[derive(Clone, Copy)]
    struct Sent {
        stamp: Stamp,
        session: u64,
        /// The frame's place among all that were sent.
        serial: usize,
        is_on_stream: bool,
    }

    /// What the seeded test's network does to datagrams.
    #[derive(Clone, Copy, Debug)]
    enum Network {
        Perfect,
        Lossy,
        /// A datagram may overtake any other.
        Reordering,
        /// A datagram may overtake only those of other sessions.
        ReorderingSessions,
    }

    #[test]
    fn each_sessions_frames_come_out_in_order_however_the_datagrams_and_the_stream_are_delayed() {
        for network in [Network::Perfect, Network::Lossy, Network::Reordering, Network::ReorderingSessions] {
            for seed in 0..150 {
                let mut random = fastrand::Rng::with_seed(seed);
                let sent = send_at_random(&mut random);
                let delivered = transmit(&sent, network, &mut random);

                let mut last_serials = BTreeMap::new();
                for frame in &delivered {
                    let last = last_serials.insert(frame.session, frame.serial);
                    assert!(last < Some(frame.serial), "{network:?}, seed {seed}");
                }

                let must_arrive = |frame: &&Sent| match network {
                    Network::Perfect => true,
                    Network::Lossy | Network::Reordering => frame.is_on_stream,
                    Network::ReorderingSessions => frame.is_on_stream || frame.session >= DATAGRAMS_ONLY,
                };
                let serials = BTreeSet::from_iter(delivered.iter().map(|frame| frame.serial));
                for frame in sent.iter().filter(must_arrive) {
                    assert!(serials.contains(&frame.serial), "{network:?}, seed {seed}");
                }
            }
        }
    }

    /// In the seeded test, sessions from this one up send nothing on the stream.
    const DATAGRAMS_ONLY: u64 = 10 * BUCKETS as u64;

    fn send_at_random(random: &mut fastrand::Rng) -> Vec<Sent> {
        // Some of these share a bucket.
        let sessions = [0, 1, 2, 3, BUCKETS as u64, 2 * BUCKETS as u64, DATAGRAMS_ONLY, DATAGRAMS_ONLY + 7];
        let mut stamper = Stamper::default();
        let mut sent = Vec::new();

        for serial in 0..500 {
            let session = random.choice(sessions).unwrap();
            let is_on_stream = session < DATAGRAMS_ONLY && random.u8(..4) == 0;
            let stamp =
                if is_on_stream { stamper.stamp_stream_frame(Some(session)) } else { stamper.stamp_datagram(session) };
            sent.push(Sent { stamp, session, serial, is_on_stream });
        }
        sent
    }

    /// Interleaves the datagrams and the stream at random, and returns what a [`Merger`] delivers.
    fn transmit(sent: &[Sent], network: Network, random: &mut fastrand::Rng) -> Vec<Sent> {
        let (mut stream, mut datagrams): (VecDeque<Sent>, VecDeque<Sent>) =
            sent.iter().partition(|frame| frame.is_on_stream);
        disturb(&mut datagrams, network, random);

        // On the perfect network time stands still, so no stream frame gives up on a datagram.
        let pace = if matches!(network, Network::Perfect) { Duration::ZERO } else { DATAGRAM_TIMEOUT / 10 };
        let datagram_share = 0.05 + 0.9 * random.f64();
        let mut now = Instant::now();
        let mut merger = Merger::default();
        let mut delivered = Vec::new();

        while !(datagrams.is_empty() && stream.is_empty()) {
            if random.f64() < datagram_share {
                if let Some(frame) = datagrams.pop_front() {
                    merger.push_datagram(frame.stamp, frame.session, frame);
                }
            } else if let Some(frame) = stream.pop_front() {
                merger.push_stream_frame(frame.stamp, Some(frame.session), frame, now);
            }
            now += pace;
            delivered.extend(pop_all(&mut merger, now));
        }
        delivered.extend(pop_all(&mut merger, now + DATAGRAM_TIMEOUT));
        delivered
    }

    fn disturb(datagrams: &mut VecDeque<Sent>, network: Network, random: &mut fastrand::Rng) {
        match network {
            Network::Perfect => {}
            Network::Lossy => datagrams.retain(|_| random.f64() >= 0.2),
            Network::Reordering | Network::ReorderingSessions => {
                for _ in 0..1000 {
                    let first = random.usize(..datagrams.len() - 1);
                    let is_one_session = datagrams[first].session == datagrams[first + 1].session;
                    if !is_one_session || matches!(network, Network::Reordering) {
                        datagrams.swap(first, first + 1);
                    }
                }
            }
        }
    }
}
