//! What must hold for any bytes that a client, a caller or a node sends.
//!
//! Each module's `check` panics if it does not, and returns whether the input got past the first refusal. `cargo xtask
//! fuzz` lets libFuzzer search for inputs, starting from that module's `examples`. The tests here damage those at random.
//!
//! **Internal.** Anything here may change in any release.

pub mod control;
pub mod lanes;
pub mod packets;

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    fn damage(mut input: Vec<u8>, random: &mut Rng) -> Vec<u8> {
        for _ in 0..random.u8(..4) {
            // Mostly near the front, where the headers are.
            let within = if random.bool() { input.len().min(64) } else { input.len() };
            let at = random.usize(..within.max(1));
            match (random.u8(..6), input.get_mut(at)) {
                (0, Some(byte)) => *byte ^= 1 << random.u8(..8),
                (1, Some(byte)) => *byte = random.u8(..),
                (2, Some(byte)) => *byte = byte.wrapping_add_signed(random.i8(-2..=2)),
                (3, Some(_)) => {
                    let end = input.len().min(at + random.usize(..16));
                    input[at..end].fill(0);
                }
                (4, _) => input.truncate(at),
                _ => input.extend(std::iter::repeat_n(random.u8(..), random.usize(..24))),
            }
        }
        input
    }

    fn assert_holds(cases: u64, examples: Vec<Vec<u8>>, check: fn(&[u8]) -> bool) {
        assert!(examples.iter().all(|example| check(example)), "an example was refused");
        let mut passed = 0;
        for seed in 0..cases {
            let random = &mut Rng::with_seed(seed);
            let input = damage(random.choice(&examples).unwrap().clone(), random);
            let Ok(has_passed) = std::panic::catch_unwind(|| check(&input)) else {
                panic!("seed {seed}: {input:02x?}")
            };
            passed += u64::from(has_passed);
        }
        assert!((cases / 10..cases * 19 / 20).contains(&passed), "the cases are one-sided: {passed} of {cases} passed");
    }

    #[test]
    fn damaged_packets() {
        assert_holds(100_000, super::packets::examples(), super::packets::check);
    }

    #[test]
    fn damaged_control_messages() {
        assert_holds(20_000, super::control::examples(), super::control::check);
    }

    #[test]
    fn damaged_lanes() {
        assert_holds(5000, super::lanes::examples(), super::lanes::check);
    }
}
