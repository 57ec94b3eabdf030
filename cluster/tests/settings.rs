//! `net64-cluster config`. The tests of whole clusters need `net64` too, and are in `e2e/tests/cluster/`.

use std::process::Command;

const CLUSTER: &str = env!("CARGO_BIN_EXE_net64-cluster");

/// Returns what `config --check` finds wrong with a settings file.
fn check(text: &str) -> Option<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let output = Command::new(CLUSTER).args(["config", "--check"]).arg(file.path()).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_template_is_sound_and_each_mistake_is_named() {
    let output = Command::new(CLUSTER).arg("config").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let template = String::from_utf8(output.stdout).unwrap();
    let saved_on_windows = format!("\u{feff}{}", template.replace('\n', "\r\n"));
    assert_eq!(check(&template), None);
    assert_eq!(check(&saved_on_windows), None);

    for (old, new, words) in [
        ("192.0.2.1:7900", "0.0.0.0:7900", "this host's own address"),
        ("192.0.2.1:7900", "192.0.2.1", "and a port"),
        ("192.0.2.1:7900", "192.0.2:7900", "mistyped"),
        ("#user = \"net64\"\n#password-file = \"password", "user = \"a\"\npassword-file = \"/dev/zero", "over 1 MiB"),
        ("#lease = \"5s\"", "lease = 5", "with the unit"),
        ("#lease = \"5s\"", "lease = \"1s\"", "from \"3s\""),
        ("#lease", "least", "unknown field `least`"),
        ("http://", "", "give URLs"),
        ("http://", "https://", "need a `ca-file`"),
        ("#ca-file", "ca-file", "make them https"),
        ("#user", "user", "go together"),
    ] {
        let complaint = check(&template.replacen(old, new, 1)).unwrap_or_default();
        assert!(complaint.contains(words), "{new}: {complaint}");
    }
}

#[test]
fn an_endless_file_is_refused_in_bounded_memory() {
    let script = "ulimit -d 200000 && exec \"$0\" config --check /dev/zero";
    let output = Command::new("sh").args(["-c", script, CLUSTER]).output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("over 1 MiB"), "{output:?}");
}
