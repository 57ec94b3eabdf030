//! Set-up, checks and benchmarks of Net64.
fn main() {}
