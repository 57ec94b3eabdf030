//! The bytes of a buffer. Every contender writes and reads them with the very same instructions.

use std::array;
use std::mem::MaybeUninit;

use anyhow::{Result, ensure};

/// Words that count up from the message's number.
pub type Payload<const WORDS: usize> = [u64; WORDS];

/// Where every contender puts a payload, so that it covers no more cache lines than it must.
pub const ALIGNMENT: usize = 64;

/// Writes every word.
#[inline(never)]
pub fn write<const WORDS: usize>(buffer: &mut MaybeUninit<Payload<WORDS>>, number: u32) -> &mut Payload<WORDS> {
    buffer.write(array::from_fn(|index| u64::from(number) + index as u64))
}

/// Checks every word, and returns the message's number.
#[inline(never)]
pub fn read<const WORDS: usize>(payload: &Payload<WORDS>) -> Result<u32> {
    let number = payload[0] as u32;
    let expected = |index: usize| u64::from(number) + index as u64;
    let wrong_bits = payload.iter().enumerate().fold(0, |bits, (index, word)| bits | word ^ expected(index));
    ensure!(wrong_bits == 0, "the payload of message {number} is damaged");
    Ok(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stale_word_anywhere_is_noticed() {
        let fresh = *write::<8>(&mut MaybeUninit::uninit(), 7);
        assert_eq!(read(&fresh).unwrap(), 7);
        for index in 0..fresh.len() {
            let mut torn = fresh;
            torn[index] -= 1;
            assert!(read(&torn).is_err());
        }
    }
}
