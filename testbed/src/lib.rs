//! Internal to Net64: private networks and child processes for the demo, tests and benchmarks.
