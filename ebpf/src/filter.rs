//! Applies the [guard](crate::guard) to a datagram for a served port.

use core::num::NonZeroU32;

use crate::guard::{
    ACCEPTED, ESTABLISHED, Flow, Guard, HANDSHAKES, HARD_SESSION_RATE, HAS_RULES, LEASED, Line, LineTable, OPENINGS,
    PASSED, Place, Refusal, Rule, SESSION_INTERVAL, SHAPE, STATE_BITS, UNUSUAL, WAYS, tag_at,
};
use crate::lines::{GuardMap, SharedLine, now, ticked_time};
use crate::lists;

/// A meter counts in units of 2^8 ns, so it wraps every 18 minutes. Its two lowest bits are [`MARKS`].
const UNIT_BITS: u32 = 8;
const MARKS: u32 = PASSED | UNUSUAL;

/// A second's worth may come at once. The eighth on top covers the coarse clock, so that the router has the last word.
const BURST: u32 = 1_125_000_000 >> UNIT_BITS;

/// How a datagram that passes the guard goes on.
pub enum Way {
    Kernel,
    Steered,
}

/// Decides whether a datagram may pass, and charges it to its session's rate limit or to the budgets.
///
/// A datagram that is not ordinary is never steered, and its length is for the router to judge.
#[inline(always)]
pub fn check(flow: &Flow, payload_len: u32, is_ordinary: bool, queue: u32) -> Result<Way, Refusal> {
    let Some(guard) = Guard::new(GuardMap) else { return Ok(Way::Kernel) };
    let Some((bucket, session)) = find_session(guard, flow) else { return Ok(Way::Kernel) };
    if session.is_none() && !guard.knows_destination(flow, now()) {
        return Ok(Way::Kernel);
    }

    if is_ordinary && !guard.allows_length(payload_len) {
        return Err(Refusal::Length);
    }
    let shape = guard.settings.get(SHAPE);
    let rule =
        if shape & HAS_RULES == 0 { Rule::Metered as u8 } else { lists::rule_for(flow.source, flow.ports as u16) };
    if rule == Rule::Deny as u8 {
        return Err(Refusal::Denied);
    }

    let total_budget = match session {
        Some(session) if session.state() & ACCEPTED != 0 => {
            let state = session.state();
            let now = ticked_time();
            let way = with_unknown_bounds(session.way(), shape);
            let meter = bucket.meter(way);
            let mut marks = if is_ordinary { meter & MARKS } else { PASSED | UNUSUAL };
            if state & LEASED == 0 {
                marks |= PASSED;
            }
            let charged = charge_session(meter, guard.settings.get(SESSION_INTERVAL), now);
            let is_over_rate = charged.is_none();
            if is_over_rate && shape & HARD_SESSION_RATE != 0 {
                return Err(Refusal::SessionRate);
            }
            let meter = charged.unwrap_or(meter & !MARKS) | marks;
            if (is_over_rate || state & ESTABLISHED == 0) && !guard.take_spare_room(queue, is_over_rate, now) {
                return Err(if is_over_rate { Refusal::SessionRate } else { Refusal::QueueFull });
            }
            bucket.set_meter(way, meter);
            return Ok(if meter & MARKS == 0 { Way::Steered } else { Way::Kernel });
        }
        Some(_) => HANDSHAKES,
        None => OPENINGS,
    };
    if rule != Rule::Exempt as u8 {
        guard.charge(flow.source, total_budget, now())?;
    }
    Ok(Way::Kernel)
}

/// The way of a session's tag in its bucket, and the [`STATE_BITS`] of that tag.
///
/// Without CAP_PERFMON, the verifier also follows the path on which `None` is taken for `Some`. So this is one word and no
/// pointer, which leaves nothing undefined there.
#[derive(Clone, Copy)]
pub struct Session(NonZeroU32);

impl Session {
    /// A bit that keeps the word from being zero.
    const FOUND: u32 = STATE_BITS + 1;

    fn new(way: usize, state: u32) -> Option<Self> {
        NonZeroU32::new((way as u32) << 16 | Self::FOUND | state).map(Self)
    }

    fn way(self) -> usize {
        (self.0.get() >> 16) as usize
    }

    fn state(self) -> u32 {
        self.0.get() & STATE_BITS
    }
}

/// Returns the last bucket that was searched for a flow, and the flow's session if it is there.
#[inline(always)]
pub fn find_session(guard: Guard<GuardMap>, flow: &Flow) -> Option<(SharedLine, Option<Session>)> {
    let Place { tag, buckets } = guard.place(flow);
    let search = |number| GuardMap.line(number).map(|bucket| (bucket, find_in_bucket(bucket, tag)));
    match search(buckets[0])? {
        (_, None) => search(buckets[1]),
        found => Some(found),
    }
}

#[inline(always)]
fn find_in_bucket(bucket: SharedLine, tag: u32) -> Option<Session> {
    for way in 0..WAYS {
        let difference = tag_at(bucket, way) ^ tag;
        if difference <= STATE_BITS {
            return Session::new(way, difference);
        }
    }
    None
}

/// Returns `way` plus the top bits of the shape, which are zero though the verifier cannot know it.
///
/// Without CAP_PERFMON, the verifier's defence against Spectre wants an offset into a map to have the same bounds on
/// every path, and it knows each path's way exactly. An XOR would not do: the compiler masks before it, and Linux 6.1
/// then loses the bounds.
#[inline(always)]
fn with_unknown_bounds(way: usize, shape: u64) -> usize {
    way + (shape >> (u64::BITS - WAYS.ilog2())) as usize
}

/// Charges an accepted session for one packet, and returns the new time for its meter, unless it is over its rate.
///
/// The meter holds the session's `next_allowed` time, which wraps. So one that seems to be more than a burst ahead is in
/// fact behind.
#[inline(always)]
fn charge_session(meter: u32, interval_ns: u64, now: u64) -> Option<u32> {
    let now = (now >> UNIT_BITS) as u32 & !MARKS;
    let ahead = (meter & !MARKS).wrapping_sub(now);
    let ahead = if ahead > BURST { 0 } else { ahead } + (interval_ns >> UNIT_BITS) as u32;
    (ahead <= BURST).then_some(now.wrapping_add(ahead) & !MARKS)
}
