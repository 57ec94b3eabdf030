//! Which flows it concerns that a rule is added or deleted.

use crate::changes::ranges::{self, AddressRange};
use crate::nftables::{Comparison, Field, Rule, Step, Transform};

/// The flows that a rule can do anything to.
pub enum Concern {
    /// The rule is for TCP, which can neither be nor carry a flow that has a lease.
    NoFlow,
    /// Those with either end in this range.
    Addresses(AddressRange),
    AnyFlow,
}

/// Finds which flows can pass the tests that a rule makes before it first acts.
pub fn concern_of(rule: &Rule) -> Concern {
    let mut addresses = None;
    for step in &rule.steps {
        match step {
            Step::Compare(comparison) if passes_only_tcp(comparison) => return Concern::NoFlow,
            Step::Compare(comparison) => addresses = addresses.or_else(|| passing_addresses(comparison)),
            Step::Test(_) => {}
            Step::Lookup(lookup) if !lookup.gives_verdict => {}
            _ => break,
        }
    }
    addresses.map_or(Concern::AnyFlow, Concern::Addresses)
}

fn passes_only_tcp(Comparison { operand, ranges: values, inverted }: &Comparison) -> bool {
    let tcp = vec![libc::IPPROTO_TCP as u8];
    operand.field == Field::Protocol
        && operand.transform == Transform::None
        && !inverted
        && *values == [tcp.clone()..=tcp]
}

/// Returns the addresses that pass a comparison, if it is of an address with one value, prefix or range.
fn passing_addresses(comparison: &Comparison) -> Option<AddressRange> {
    let Comparison { operand, ranges: values, inverted: false } = comparison else { return None };
    let (Field::Address(version), [values]) = (operand.field, values.as_slice()) else { return None };
    let prefix_bits = match &operand.transform {
        Transform::None => 8 * operand.len as u32,
        Transform::Mask(mask) => leading_ones(mask),
        Transform::Other => return None,
    };

    // Whatever the rest of a mask does, an address that passes has its prefix between those of the two bounds.
    let prefix_of = |bound: &Vec<u8>| {
        let mut address = bound.clone();
        address.resize(version.address_bytes(), 0);
        ranges::prefix(&address, prefix_bits)
    };
    let addresses = *prefix_of(values.start())?.start()..=*prefix_of(values.end())?.end();
    // nft can write a range as two comparisons, each of which leaves one end open.
    let is_open = values.start() != values.end()
        && (values.start().iter().all(|&byte| byte == 0) || values.end().iter().all(|&byte| byte == 0xff));
    (prefix_bits > 0 && !is_open && !addresses.is_empty()).then_some(addresses)
}

fn leading_ones(mask: &[u8]) -> u32 {
    let whole_bytes = mask.iter().take_while(|&&byte| byte == 0xff).count();
    8 * whole_bytes as u32 + mask.get(whole_bytes).map_or(0, |byte| byte.leading_ones())
}
