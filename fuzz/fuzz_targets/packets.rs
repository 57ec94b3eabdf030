#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    net64_fuzz::packets::check(input);
});
