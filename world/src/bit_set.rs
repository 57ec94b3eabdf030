//! Sets of up to 64 small numbers, kept as the bits of a `u64`.

/// Returns the members of a set, lowest first.
#[inline]
pub fn members(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

/// Whether `member`, which must be below 64, is in a set.
#[inline]
pub fn contains(set: u64, member: usize) -> bool {
    set >> member & 1 != 0
}
