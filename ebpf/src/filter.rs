//! Applies the [guard](crate::guard) to a datagram for a served port.

use crate::guard::{
    ACCEPTED, Flow, Guard, HANDSHAKES, HAS_RULES, LEASED, Line, LineTable, OPENINGS, Refusal, Rule, SESSION_INTERVAL, SHAPE,
    WAYS, tag_at,
};
use crate::lines::{GuardMap, SharedLine, now};
use crate::maps;

/// A meter counts in units of 2^8 ns, so it wraps every 18 minutes.
const UNIT_BITS: u32 = 8;

/// A second's worth may come at once. The eighth on top covers the coarse clock, so that the router has the last word.
const BURST: u32 = 1_125_000_000 >> UNIT_BITS;

/// How a datagram that passes the guard goes on.
pub enum Way {
    Kernel,
    Steered,
}

/// Decides whether a datagram may pass, and charges it to its session's rate limit or to the budgets.
#[inline(always)]
pub fn check(flow: &Flow, payload_len: u32) -> Result<Way, Refusal> {
    let Some(guard) = Guard::new(GuardMap) else { return Ok(Way::Kernel) };
    let place = guard.place(flow);
    let session = find_session(place.buckets[0], place.tag).or_else(|| find_session(place.buckets[1], place.tag));
    if session.is_none() && !guard.knows_destination(flow, now()) {
        return Ok(Way::Kernel);
    }

    if !guard.allows_length(payload_len) {
        return Err(Refusal::Length);
    }
    let shape = guard.settings.get(SHAPE);
    let rule = if shape & HAS_RULES == 0 { Rule::Metered as u8 } else { maps::rule_for(flow.source) };
    if rule == Rule::Deny as u8 {
        return Err(Refusal::Denied);
    }

    let total_budget = match session {
        Some((bucket, way, state)) if state & ACCEPTED != 0 => {
            charge_session(bucket, with_unknown_bounds(way, shape), guard.settings.get(SESSION_INTERVAL))?;
            return Ok(if state & LEASED != 0 { Way::Steered } else { Way::Kernel });
        }
        Some(_) => HANDSHAKES,
        None => OPENINGS,
    };
    if rule != Rule::Exempt as u8 {
        guard.charge(flow.source, total_budget, now())?;
    }
    Ok(Way::Kernel)
}

/// Looks for a tag in the bucket at line `number`. Returns the bucket, the tag's way, and its [`ACCEPTED`] and [`LEASED`]
/// bits.
#[inline(always)]
fn find_session(number: u32, tag: u32) -> Option<(SharedLine, usize, u32)> {
    let bucket = GuardMap.line(number)?;
    for way in 0..WAYS {
        let difference = tag_at(bucket, way) ^ tag;
        if difference <= ACCEPTED | LEASED {
            return Some((bucket, way, difference));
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

/// Charges an accepted session for one packet.
///
/// The session's meter holds its `next_allowed` time, which wraps. So one that seems to be more than a burst ahead is
/// in fact behind.
#[inline(always)]
fn charge_session(bucket: SharedLine, way: usize, interval_ns: u64) -> Result<(), Refusal> {
    let now = (now() >> UNIT_BITS) as u32;
    let ahead = bucket.meter(way).wrapping_sub(now);
    let ahead = if ahead > BURST { 0 } else { ahead } + (interval_ns >> UNIT_BITS) as u32;
    if ahead > BURST {
        return Err(Refusal::SessionRate);
    }
    bucket.set_meter(way, now.wrapping_add(ahead));
    Ok(())
}
