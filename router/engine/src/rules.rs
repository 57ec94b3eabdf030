//! The deny and allow lists, for the packets that the XDP program has not judged.

use std::cmp::Reverse;

use net64_abi::guard::Rule;
use net64_abi::packet::Ip;

/// The lists, flattened into ranges that do not overlap.
#[derive(Default)]
pub struct Rules {
    /// Where each range starts, in order. It ends where the next starts.
    starts: Vec<(u128, Rule)>,
}

/// The addresses that one rule covers.
#[derive(Clone, Copy)]
struct RuleRange {
    first: u128,
    last: u128,
    rule: Rule,
}

impl Rules {
    /// Flattens rules, each of which is a prefix, its length in bits, and what to do. The longest prefix decides.
    pub fn new(rules: impl IntoIterator<Item = (Ip, u8, Rule)>) -> Self {
        let mut ranges = Vec::new();
        for (prefix, bits, rule) in rules {
            let host_bits = u128::MAX.checked_shr(bits.into()).unwrap_or(0);
            ranges.push(RuleRange { first: prefix.to_bits() & !host_bits, last: prefix.to_bits() | host_bits, rule });
        }
        // Of two ranges that start together, the outer one comes first.
        ranges.sort_by_key(|range| (range.first, Reverse(range.last)));

        // Prefixes nest or are apart, so those that cover the current address are a stack.
        let mut covering: Vec<RuleRange> = Vec::new();
        let mut starts = Vec::new();
        for next in ranges.into_iter().map(Some).chain([None]) {
            while let Some(ended) = covering.pop_if(|open| next.is_none_or(|next| open.last < next.first)) {
                if let Some(after) = ended.last.checked_add(1) {
                    starts.push((after, covering.last().map_or(Rule::Metered, |outer| outer.rule)));
                }
            }
            if let Some(next) = next {
                starts.push((next.first, next.rule));
                covering.push(next);
            }
        }
        Self { starts }
    }

    #[inline]
    pub(crate) fn rule_for(&self, source: Ip) -> Rule {
        let after = self.starts.partition_point(|&(start, _)| start <= source.to_bits());
        self.starts[..after].last().map_or(Rule::Metered, |&(_, rule)| rule)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_longest_prefix_decides() {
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
                rules
                    .insert((bits, prefix.unwrap()), random.choice([Rule::Metered, Rule::Deny, Rule::Exempt]).unwrap());
            }
            let flat = Rules::new(rules.iter().map(|(&(bits, prefix), &rule)| (Ip::from_bits(prefix), bits, rule)));
            for address in addresses() {
                let longest = rules.iter().rfind(|&(&(bits, prefix), _)| shares(address, prefix, bits));
                assert_eq!(flat.rule_for(Ip::from_bits(address)), longest.map_or(Rule::Metered, |(_, &rule)| rule));
            }
        }
    }
}
