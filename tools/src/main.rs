//! Kernel-bypass networking for game servers: the router and its tools.
fn main() {}
