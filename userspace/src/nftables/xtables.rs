//! The matches and targets of iptables, which iptables-nft puts into its rules as they are.
//!
//! The layouts of their settings are those of the headers `linux/netfilter/xt_*.h`, in the host's byte order.

use std::ops::RangeInclusive;

use super::{Action, Comparison, Field, Operand, Step, Transform, Verdict};
use crate::netlink::raw::Attributes;

const NAME: u16 = 1;
const REVISION: u16 = 2;
const SETTINGS: u16 = 3;

/// Returns the steps that do what a match does, or `None` if it is not understood.
pub fn decode_match(data: Attributes<'_>) -> Option<Vec<Step>> {
    let settings = data.bytes(SETTINGS)?;
    let step = match (data.text(NAME)?.as_str(), data.be_u32(REVISION)?) {
        ("comment", _) => return Some(Vec::new()),
        ("udp", _) => return udp(settings),
        ("multiport", 1) => multiport(settings)?,
        ("conntrack", 2 | 3) => return conntrack(settings),
        ("state", _) => connection_state(u32::from_ne_bytes(*settings.first_chunk()?), false),
        ("pkttype", _) => packet_type(settings)?,
        ("limit" | "hashlimit" | "recent" | "rateest", _) => Step::Act(Action::Limit),
        ("quota", _) => Step::Act(Action::Quota),
        ("nfacct", _) => Step::Act(Action::CountByName),
        ("set", _) => Step::Act(Action::LookUpIpset),
        ("connbytes", _) => Step::Test(Field::ConnectionCounters),
        ("length", _) => Step::Test(Field::Length),
        ("string" | "u32" | "bpf", _) => Step::Test(Field::Content),
        ("ttl" | "hl", _) => Step::Test(Field::Ttl),
        ("tos" | "dscp" | "ecn", _) => Step::Test(Field::Tos),
        ("mac", _) => Step::Test(Field::MacAddress),
        ("statistic", _) => Step::Test(Field::Random),
        ("owner" | "cgroup", _) => Step::Test(Field::Owner),
        ("time", _) => Step::Test(Field::Time),
        _ => return None,
    };
    Some(vec![step])
}

/// Returns the step that does what a target does, or `None` if it is not understood.
pub fn decode_target(data: Attributes<'_>) -> Option<Step> {
    const CT_NOTRACK: u16 = 1;

    let action = match data.text(NAME)?.as_str() {
        "REJECT" => return Some(Step::Verdict(Verdict::Drop)),
        "LOG" | "NFLOG" | "AUDIT" => Action::Log,
        "NFQUEUE" => Action::Queue,
        "TEE" => Action::Duplicate,
        "DSCP" | "TOS" => Action::Modify(Field::Tos),
        "NOTRACK" => Action::Untrack,
        "CT" if u16_at(data.bytes(SETTINGS)?, 0)? & CT_NOTRACK != 0 => Action::Untrack,
        _ => return None,
    };
    Some(Step::Act(action))
}

fn u16_at(settings: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*settings.get(offset..)?.first_chunk()?))
}

fn compare_port(field: Field, ports: &[RangeInclusive<u16>], inverted: bool) -> Step {
    let ranges = ports.iter().map(|ports| ports.start().to_be_bytes().to_vec()..=ports.end().to_be_bytes().to_vec());
    Step::Compare(Comparison { operand: Operand::new(field, 2), ranges: ranges.collect(), inverted })
}

/// Decodes `struct xt_udp`: a range of source ports, one of destination ports, and a bit to invert each.
fn udp(settings: &[u8]) -> Option<Vec<Step>> {
    let inverted = settings.get(8)?;
    Some(vec![
        compare_port(Field::SourcePort, &[u16_at(settings, 0)?..=u16_at(settings, 2)?], inverted & 1 != 0),
        compare_port(Field::DestinationPort, &[u16_at(settings, 4)?..=u16_at(settings, 6)?], inverted & 2 != 0),
    ])
}

/// Decodes `struct xt_multiport_v1`, unless it matches either of a packet's ports.
fn multiport(settings: &[u8]) -> Option<Step> {
    const PORTS_AT: usize = 2;
    /// For each port there is a byte that says whether it starts a range, which the next port ends.
    const STARTS_RANGE_AT: usize = 32;
    const INVERTED_AT: usize = 47;

    let (field, count) = match *settings.first_chunk()? {
        [0, count] => (Field::SourcePort, count),
        [1, count] => (Field::DestinationPort, count),
        _ => return None,
    };
    let port = |index: usize| u16_at(settings, PORTS_AT + 2 * index);
    let mut ports = Vec::new();
    let mut indices = 0..usize::from(count);
    while let Some(first) = indices.next() {
        let last = if *settings.get(STARTS_RANGE_AT + first)? != 0 { indices.next()? } else { first };
        ports.push(port(first)?..=port(last)?);
    }
    Some(compare_port(field, &ports, *settings.get(INVERTED_AT)? != 0))
}

/// Decodes the test of the state in `struct xt_conntrack_mtinfo2` or `3`.
fn conntrack(settings: &[u8]) -> Option<Vec<Step>> {
    const TESTS_AT: usize = 146;
    const INVERTED_AT: usize = 148;
    const STATES_AT: usize = 150;
    const TEST_STATE: u16 = 1;
    /// The bit that says that the test was written as `-m state`.
    const STATE_ALIAS: u16 = 1 << 13;
    /// The states invalid, established, related and new, whose bits are those of nftables.
    const COMMON_STATES: u16 = 0xf;
    const UNTRACKED: u16 = 1 << 8;
    const NFTABLES_UNTRACKED: u32 = 1 << 6;

    let tests = u16_at(settings, TESTS_AT)?;
    let states = u16_at(settings, STATES_AT)?;
    // The remaining states are SNAT and DNAT, which a connection has beside another.
    if tests & TEST_STATE == 0 || states & !(COMMON_STATES | UNTRACKED) != 0 {
        return None;
    }
    let untracked = if states & UNTRACKED != 0 { NFTABLES_UNTRACKED } else { 0 };
    let inverted = u16_at(settings, INVERTED_AT)? & TEST_STATE != 0;

    let mut steps = vec![connection_state(u32::from(states & COMMON_STATES) | untracked, inverted)];
    if tests & !(TEST_STATE | STATE_ALIAS) != 0 {
        steps.push(Step::Test(Field::Other));
    }
    Some(steps)
}

/// Returns the test that the connection is in one of these states, or if `inverted` in none of them.
fn connection_state(states: u32, inverted: bool) -> Step {
    let transform = Transform::Mask(states.to_ne_bytes().to_vec());
    let operand = Operand { field: Field::ConnectionState, len: 4, transform };
    Step::Compare(Comparison { operand, ranges: vec![vec![0; 4]..=vec![0; 4]], inverted: !inverted })
}

/// Decodes `struct xt_pkttype_info`: the type, and whether the test is inverted, as two `int`s.
fn packet_type(settings: &[u8]) -> Option<Step> {
    let (packet_type, rest) = settings.split_first_chunk()?;
    let packet_type = vec![u8::try_from(u32::from_ne_bytes(*packet_type)).ok()?];
    Some(Step::Compare(Comparison {
        operand: Operand::new(Field::PacketType, 1),
        ranges: vec![packet_type.clone()..=packet_type],
        inverted: *rest.first_chunk()? != [0; 4],
    }))
}
