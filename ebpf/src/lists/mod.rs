//! The deny and allow lists.
//!
//! [`rule_for`] serves the filter, which sees only plain datagrams and their first fragments. [`stops`] holds a denied
//! source's other packets to the same rules: later fragments, and datagrams behind IP options or extension headers.

mod fragments;
mod packet;

use aya_ebpf::btf_maps::LpmTrie;
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::macros::btf_map;

use self::packet::{Packet, Part};
use crate::abi::{AddressKey, EVERY_PORT, MAX_RULES, RULE_KEY_BITS, RuleKey, RuleValue, rule_key};
use crate::frame::Frame;
use crate::guard::{Guard, HAS_RULES, Line, Refusal, Rule, SHAPE};
use crate::lines::{GuardMap, count_drop, now};
use crate::{filter, maps};

#[btf_map]
static RULES: LpmTrie<RuleKey, RuleValue, MAX_RULES> = LpmTrie::new();

/// The [`Rule`] with the longest prefix of `source`. Of two that are as long, the one for `port` alone decides.
#[inline(always)]
pub fn rule_for([high, low]: AddressKey, port: u16) -> u8 {
    look_up_rule(high, low, port)
}

/// Does the work of [`rule_for`]. It is a function of its own, with its arguments in registers, because most routers
/// have no rules.
#[inline(never)]
fn look_up_rule(high: u64, low: u64, port: u16) -> u8 {
    let source = [high, low];
    let general = longest_match(source, EVERY_PORT);
    let specific = longest_match(source, port);
    if general.rank > specific.rank { general.rule } else { specific.rule }
}

/// What a lookup found. It is no `Option`, whose unset bytes the compiler may copy in ways that the verifier refuses.
struct Match {
    rule: u8,
    /// Zero if no rule covers the source, and otherwise one more than the length of the rule's prefix.
    rank: u32,
}

#[inline(always)]
fn longest_match(source: AddressKey, port: u16) -> Match {
    /// The key's own type is packed, and the verifier refuses a store to the stack that is not aligned.
    #[repr(C, align(8))]
    struct Aligned(Key<RuleKey>);
    let key = Aligned(Key::new(RULE_KEY_BITS, rule_key(source, port)));
    match RULES.get(&key.0) {
        Some(&[rule, bits]) => Match { rule, rank: u32::from(bits) + 1 },
        None => Match { rule: Rule::Metered as u8, rank: 0 },
    }
}

/// Whether a frame is a fragment, or has IP options or extension headers, and is to be dropped because of the lists.
#[inline(always)]
pub fn stops(frame: &Frame<'_>) -> bool {
    packet::is_unusual(frame) && stops_unusual(frame)
}

/// Judges a frame that is unusual. As a function of its own, it takes no registers from the ordinary packet's path.
#[inline(never)]
fn stops_unusual(frame: &Frame<'_>) -> bool {
    let Some(guard) = Guard::new(GuardMap) else { return false };
    if guard.settings.get(SHAPE) & HAS_RULES == 0 {
        return false;
    }
    let Some(packet) = Packet::read(frame) else { return false };
    let is_denied_on_every_port = longest_match(packet.flow.source, EVERY_PORT).rule == Rule::Deny as u8;

    if packet.part == Part::LaterFragment {
        return fragments::stops_later(&packet, is_denied_on_every_port);
    }

    let port = packet.flow.ports as u16;
    let is_stopped = maps::serves_port(port)
        && rule_for(packet.flow.source, port) == Rule::Deny as u8
        && (guard.knows_destination(&packet.flow, now())
            || matches!(filter::find_session(guard, &packet.flow), Some((_, Some(_)))));
    if packet.part == Part::FirstFragment {
        fragments::note_first(&packet, is_stopped, is_denied_on_every_port);
    }
    if is_stopped {
        count_drop(Refusal::Denied);
    }
    is_stopped
}
