//! The deny and allow lists, for the packets that the XDP program has not judged.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytemuck::cast;
use net64_abi::guard::Rule;
use net64_abi::packet::Ip;
use net64_abi::xdp::{EVERY_PORT, rule_scope};

/// The lists, in a form that is quick to search.
#[derive(Default)]
pub struct Rules {
    /// A table for each [`rule_scope`] that has any rule.
    tables: BTreeMap<u32, Table>,
}

/// The rules of one scope, flattened into ranges that do not overlap.
#[derive(Default)]
struct Table {
    /// Where each range starts, in order. It ends where the next starts.
    starts: Vec<u128>,
    /// The narrowest rule that covers each range, if any does.
    matches: Vec<Option<Match>>,
}

#[derive(Clone, Copy)]
struct Match {
    rule: Rule,
    /// The length of the rule's prefix.
    bits: u8,
}

/// The addresses that one rule covers.
#[derive(Clone, Copy)]
struct RuleRange {
    first: u128,
    last: u128,
    found: Match,
}

impl Rules {
    /// Flattens rules. Each is a prefix, its length in bits, a port or [`EVERY_PORT`], and what to do.
    pub fn new(rules: impl IntoIterator<Item = (Ip, u8, u16, Rule)>) -> Self {
        let mut by_scope = BTreeMap::<u32, Vec<RuleRange>>::new();
        for (prefix, bits, port, rule) in rules {
            let host_bits = u128::MAX.checked_shr(bits.into()).unwrap_or(0);
            let first = prefix.to_bits() & !host_bits;
            let range = RuleRange { first, last: first | host_bits, found: Match { rule, bits } };
            by_scope.entry(rule_scope(cast(Ip::from_bits(first)), port)).or_default().push(range);
        }
        Self { tables: by_scope.into_iter().map(|(scope, ranges)| (scope, Table::new(ranges))).collect() }
    }

    /// Returns the rule with the longest prefix of `source`. Of two that are as long, the one for `port` alone decides.
    #[inline]
    pub(crate) fn rule_for(&self, source: Ip, port: u16) -> Rule {
        if self.tables.is_empty() {
            return Rule::Metered;
        }
        let longest_match = |port| self.tables.get(&rule_scope(cast(source), port))?.longest_match(source);
        match (longest_match(EVERY_PORT), longest_match(port)) {
            (Some(general), Some(specific)) if general.bits > specific.bits => general.rule,
            (general, specific) => specific.or(general).map_or(Rule::Metered, |found| found.rule),
        }
    }
}

impl Table {
    fn new(mut ranges: Vec<RuleRange>) -> Self {
        // Of two ranges that start together, the outer one comes first.
        ranges.sort_by_key(|range| (range.first, Reverse(range.last)));

        // Prefixes nest or are apart, so those that cover the current address are a stack.
        let mut covering: Vec<RuleRange> = Vec::new();
        let mut table = Self::default();
        for next in ranges.into_iter().map(Some).chain([None]) {
            while let Some(ended) = covering.pop_if(|open| next.is_none_or(|next| open.last < next.first)) {
                if let Some(after) = ended.last.checked_add(1) {
                    table.push(after, covering.last().map(|outer| outer.found));
                }
            }
            if let Some(next) = next {
                table.push(next.first, Some(next.found));
                covering.push(next);
            }
        }
        table
    }

    fn push(&mut self, start: u128, found: Option<Match>) {
        self.starts.push(start);
        self.matches.push(found);
    }

    fn longest_match(&self, source: Ip) -> Option<Match> {
        let after = self.starts.partition_point(|&start| start <= source.to_bits());
        *self.matches.get(after.checked_sub(1)?)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prefix_decides_and_then_the_port() {
        let mut random = fastrand::Rng::with_seed(5);
        // The top byte tells addresses apart, and the rest is at either end of its range.
        let addresses = || (0..256_u128).flat_map(|top| [top << 120, top << 120 | u128::MAX >> 8]);
        let shares = |a: u128, b: u128, bits: u8| (a ^ b).leading_zeros() >= bits.into();
        for count in 0..200 {
            let mut rules = BTreeMap::new();
            for _ in 0..count / 8 {
                let bits = random.choice([0, 1, 2, 3, 5, 8, 128]).unwrap();
                let prefix = addresses().find({
                    let inside = addresses().nth(random.usize(..512)).unwrap();
                    move |&address| shares(address, inside, bits)
                });
                let rule = random.choice([Rule::Metered, Rule::Deny, Rule::Exempt]).unwrap();
                rules.insert((bits, random.choice([EVERY_PORT, 1, 2]).unwrap(), prefix.unwrap()), rule);
            }
            let flat = Rules::new(
                rules.iter().map(|(&(bits, port, prefix), &rule)| (Ip::from_bits(prefix), bits, port, rule)),
            );
            for address in addresses() {
                let longest =
                    rules.iter().rfind(|&(&(bits, port, prefix), _)| port != 2 && shares(address, prefix, bits));
                assert_eq!(flat.rule_for(Ip::from_bits(address), 1), longest.map_or(Rule::Metered, |(_, &rule)| rule));
            }
        }
    }
}
