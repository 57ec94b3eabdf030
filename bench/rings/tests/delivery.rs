//! The benchmark, run briefly. It checks every message itself, and its verdicts on speed are ignored here.

use std::process::Command;

/// This test needs two cores. With fewer it fails, with the benchmark's own explanation.
#[test]
fn every_contender_delivers_and_nothing_is_left_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let mut benchmark = Command::new(env!("CARGO_BIN_EXE_net64-bench-rings"));
    let output = benchmark.args(["--rounds", "1", "--round-ms", "10"]).env("TMPDIR", scratch.path()).output().unwrap();

    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let report = String::from_utf8_lossy(&output.stdout);
    for comparison in ["ring / bare hand-off", "ring / iceoryx2", "ring / ArrayQueue", "ring / shaq", "ring / rtrb"] {
        assert!(report.contains(comparison), "{report}");
    }
    assert!(matches!(output.status.code(), Some(0 | 1)), "{}", output.status);
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}
