//! Ranges of addresses, as [`Changes`](super::Changes) has them.

use std::ops::RangeInclusive;

use net64_abi::packet::Ip;

pub type AddressRange = RangeInclusive<u128>;

/// Returns the number of an IPv4 address of 4 bytes, or of an IPv6 address of 16.
pub fn number(address: &[u8]) -> Option<u128> {
    let ip = address.try_into().map(Ip::v4).or_else(|_| address.try_into().map(Ip));
    ip.ok().map(Ip::to_bits)
}

/// Returns the addresses that have the same first `prefix_bits` as `address`, which has 4 or 16 bytes.
pub fn prefix(address: &[u8], prefix_bits: u32) -> Option<AddressRange> {
    let number = number(address)?;
    let host_bits = (8 * address.len() as u32).checked_sub(prefix_bits)?;
    let host_mask = !u128::MAX.unbounded_shl(host_bits);
    Some(number & !host_mask..=number | host_mask)
}

/// Sorts the ranges, and joins those that overlap or touch.
pub fn merge(ranges: &mut Vec<AddressRange>) {
    ranges.sort_unstable_by_key(|range| *range.start());
    ranges.dedup_by(|next, kept| {
        let joins = *next.start() <= kept.end().saturating_add(1);
        if joins {
            *kept = *kept.start()..=*kept.end().max(next.end());
        }
        joins
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_stays_within_its_family() {
        assert_eq!(prefix(&[0; 4], 0), Some(0xffff_0000_0000..=0xffff_ffff_ffff));
        assert_eq!(prefix(&[10, 1, 2, 3], 23), Some(0xffff_0a01_0200..=0xffff_0a01_03ff));
        assert_eq!(prefix(&[0; 16], 0), Some(0..=u128::MAX));
        assert_eq!(prefix(&[0xff; 16], 128), Some(u128::MAX..=u128::MAX));
        assert_eq!(prefix(&[0; 4], 33), None);
        assert_eq!(prefix(&[0; 6], 8), None);
    }

    #[test]
    fn merging_keeps_exactly_the_same_addresses() {
        let mut random = fastrand::Rng::with_seed(1);
        let top = u128::MAX - 63..=u128::MAX;
        for _ in 0..500 {
            let ranges = Vec::from_iter((0..random.usize(..10)).map(|_| {
                let start = random.u128(top.clone());
                start..=start.saturating_add(random.u128(..12))
            }));
            let mut merged = ranges.clone();
            merge(&mut merged);

            assert!(merged.windows(2).all(|pair| pair[0].end() + 1 < *pair[1].start()), "{merged:?}");
            for address in top.clone() {
                let is_in = |ranges: &[AddressRange]| ranges.iter().any(|range| range.contains(&address));
                assert_eq!(is_in(&merged), is_in(&ranges));
            }
        }
    }
}
