//! Whether a session is *established*, which makes it safe from floods and from eviction.
//!
//! Accepting a session does not show that its client is real, because some nodes accept every first packet. A session is
//! established in one of two ways:
//!
//! - It is *vouched* for: its client has brought a token or a cookie, or its node accepts it by hand after it has answered a reply.
//! - It earns that by traffic in both directions that lasts. A query and its answer earn nothing.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

/// The score at which a session is established. It stays so until its score is zero again.
const SCORE_TO_ESTABLISH: u8 = 3;
/// With this score, a player stays established through an outage of a minute.
const MAX_SCORE: u8 = 60;
/// The score of an established session that an earlier router has left.
const RESTORED_SCORE: u8 = 10;
/// Only replies that go through the kernel are seen, and one does in each lease. A lease is shorter than so many reviews.
const REVIEWS_BETWEEN_REPLIES: u8 = 11;

/// A reply has been seen since the last review.
const REPLIED: u8 = 1 << 0;
/// The client has sent a packet after a reply.
const HAS_ANSWERED: u8 = 1 << 1;
const VOUCHED: u8 = 1 << 2;
const ESTABLISHED: u8 = 1 << 3;
/// The session is in its node's count of established sessions.
const COUNTED: u8 = 1 << 4;
const HAS_EVER_REPLIED: u8 = 1 << 5;

#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Record {
    flags: u8,
    /// Goes up with each review that finds traffic in both directions, and down with each other.
    score: u8,
    reviews_since_reply: u8,
    unused: u8,
}

/// A session's standing. Its home loop and that loop's TX worker both change it.
#[derive(Zeroable)]
pub(crate) struct Standing(AtomicU32);

/// Whether a session is established, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rank {
    Unproven,
    Earned,
    Vouched,
}

/// What a [review](Standing::review) has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    Unchanged,
    /// The session will be established once a fresh reply is seen.
    LacksReply,
    Established,
    Lapsed,
}

impl Standing {
    /// Leaves nothing of the entry's last session.
    pub(super) fn reset(&self, rank: Rank) {
        let (flags, score) = match rank {
            Rank::Unproven => (0, 0),
            Rank::Earned => (ESTABLISHED, RESTORED_SCORE),
            Rank::Vouched => (VOUCHED | ESTABLISHED, 0),
        };
        self.0.store(bytemuck::cast(Record { flags, score, ..Record::default() }), Relaxed);
    }

    pub(crate) fn is_established(&self) -> bool {
        self.load().flags & ESTABLISHED != 0
    }

    /// Whether its traffic alone would establish the session.
    pub(crate) fn is_busy(&self) -> bool {
        self.load().score >= SCORE_TO_ESTABLISH
    }

    /// Whether the session is in its node's count of established sessions, which lags by up to a second.
    pub(crate) fn is_counted(&self) -> bool {
        self.load().flags & COUNTED != 0
    }

    /// Notes that an established session has been added to that count.
    pub(crate) fn note_counted(&self) {
        self.set_if(COUNTED, |flags| flags & ESTABLISHED != 0);
    }

    pub(super) fn rank(&self) -> Rank {
        match self.load().flags & (VOUCHED | ESTABLISHED) {
            0 => Rank::Unproven,
            ESTABLISHED => Rank::Earned,
            _ => Rank::Vouched,
        }
    }

    /// Whether the node is still sending to a client that has been silent for so many seconds.
    pub(crate) fn is_listening(&self, silent_seconds: u64) -> bool {
        let since_reply = self.seconds_since_reply();
        since_reply <= REVIEWS_BETWEEN_REPLIES && u64::from(since_reply) + 2 < silent_seconds
    }

    /// About how many seconds have passed since a reply was seen. It stops at 255.
    pub(crate) fn seconds_since_reply(&self) -> u8 {
        self.load().reviews_since_reply
    }

    /// Notes that a reply is going through the kernel.
    #[inline]
    pub(crate) fn note_reply(&self) {
        self.set_if(REPLIED | HAS_EVER_REPLIED, |_| true);
    }

    /// Whether the node has sent any reply under this router. A first reply always goes through the kernel.
    pub(crate) fn has_ever_replied(&self) -> bool {
        self.load().flags & HAS_EVER_REPLIED != 0
    }

    /// Notes a later packet of a pending session.
    pub(crate) fn note_pending_packet(&self) {
        self.set_if(HAS_ANSWERED, |flags| flags & REPLIED != 0);
    }

    /// Notes that the session was opened with a valid token or cookie, so that it is established as soon as it is accepted.
    pub(crate) fn note_proof(&self) {
        self.set_if(VOUCHED | ESTABLISHED, |_| true);
    }

    /// Establishes a session that its node accepts by hand, if the client has sent any answer that the node could check.
    pub(super) fn vouch(&self) {
        self.set_if(VOUCHED | ESTABLISHED, |flags| flags & HAS_ANSWERED != 0);
    }

    /// Scores an accepted session. It is called about once a second, and `is_active` says whether the client has only just
    /// been heard.
    pub(super) fn review(&self, is_active: bool) -> Finding {
        let mut finding = Finding::Unchanged;
        self.change(|mut record| {
            let has_replied = record.flags & REPLIED != 0;
            record.flags &= !REPLIED;
            record.reviews_since_reply = if has_replied { 0 } else { record.reviews_since_reply.saturating_add(1) };
            record.score = if is_active && record.reviews_since_reply <= REVIEWS_BETWEEN_REPLIES {
                MAX_SCORE.min(record.score + 1)
            } else {
                record.score.saturating_sub(1)
            };

            finding = match record.flags & (VOUCHED | ESTABLISHED) {
                0 if record.score >= SCORE_TO_ESTABLISH && has_replied => Finding::Established,
                0 if record.score >= SCORE_TO_ESTABLISH - 1 => Finding::LacksReply,
                ESTABLISHED if record.score == 0 => Finding::Lapsed,
                _ => Finding::Unchanged,
            };
            if matches!(finding, Finding::Established | Finding::Lapsed) {
                record.flags = (record.flags ^ ESTABLISHED) & !COUNTED;
            }
            record
        });
        finding
    }

    #[inline]
    fn load(&self) -> Record {
        bytemuck::cast(self.0.load(Relaxed))
    }

    #[inline]
    fn set_if(&self, new_flags: u8, condition: impl Fn(u8) -> bool) {
        self.change(|record| {
            let flags = if condition(record.flags) { record.flags | new_flags } else { record.flags };
            Record { flags, ..record }
        });
    }

    /// Writes only a real change, so that steady traffic leaves the cache line shared.
    #[inline]
    fn change(&self, mut change: impl FnMut(Record) -> Record) {
        _ = self.0.fetch_update(Relaxed, Relaxed, |old| {
            let new: u32 = bytemuck::cast(change(bytemuck::cast(old)));
            (new != old).then_some(new)
        });
    }
}
