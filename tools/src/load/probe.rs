//! Payloads that can be checked without having been kept: a sequence number, then noise that follows from it.

use std::ops::RangeInclusive;

/// The sizes that a payload may have: from the sequence number alone to the largest datagram that IPv4 carries.
pub const SIZES: RangeInclusive<i64> = 8..=65_507;

/// Fills `payload` as the datagram with this sequence number.
pub fn write(sequence: u64, payload: &mut [u8]) {
    let (number, noise) = payload.split_at_mut(size_of::<u64>());
    number.copy_from_slice(&sequence.to_be_bytes());
    fastrand::Rng::with_seed(sequence).fill(noise);
}

/// Returns the sequence number of `reply`, if it is exactly what [`write()`] makes of a buffer as long as `scratch`.
pub fn verify(reply: &[u8], scratch: &mut [u8]) -> Option<u64> {
    let sequence = u64::from_be_bytes(*reply.first_chunk()?);
    write(sequence, scratch);
    (reply == scratch).then_some(sequence)
}
