//! The systemd units, as `systemd-analyze` sees them. `cargo xtask dist --check service` runs them.

use std::fs;
use std::process::{Command, Output};

use net64_e2e::{programs, succeed};
use tempfile::TempDir;

const ROUTER: &str = "net64.service";
const NODE: &str = "net64-node@.service";

/// Runs `systemd-analyze` on one of the units, with `extra` added to both.
fn analyze(arguments: &str, unit: &str, extra: &str) -> Output {
    let folder = TempDir::new().unwrap();
    for name in [ROUTER, NODE] {
        let text = fs::read_to_string(programs::checkout().join("deploy/systemd").join(name)).unwrap();
        // systemd checks that each program is there.
        let text =
            text.replace("/usr/bin/net64", &format!("\"{}\"", programs::net64())).replace("/bin/kill", "/bin/true");
        fs::write(folder.path().join(name), format!("{text}\n[Service]\n{extra}\n")).unwrap();
    }
    let mut command = Command::new("systemd-analyze");
    command.args(arguments.split(' ')).arg(folder.path().join(unit)).output().expect("cannot run systemd-analyze")
}

#[test]
fn systemd_finds_no_fault_in_either_unit_and_would_say_so() {
    for unit in [ROUTER, NODE] {
        // An unknown key is only a warning, so the exit code is not enough.
        let complaints = |extra| {
            let output = analyze("verify --man=no", unit, extra);
            assert!(output.status.success(), "{output:?}");
            String::from_utf8_lossy(&output.stderr).lines().filter(|line| line.contains("net64")).collect::<String>()
        };
        assert_eq!(complaints(""), "");
        assert!(complaints("ProtectSistem=yes").contains("ProtectSistem"));
    }
}

#[test]
fn each_unit_is_as_little_exposed_as_the_manual_says() {
    // The limits are in tenths of a point, on a scale that ends at 100.
    for (unit, limit) in [(ROUTER, 25), (NODE, 17)] {
        let security = |extra| analyze(&format!("security --offline=true --threshold={limit}"), unit, extra);
        let output = security("");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        assert!(!security("User=root").status.success());
    }
}

#[test]
fn the_package_makes_the_users_that_the_units_run_as() {
    let root = TempDir::new().unwrap();
    let source = programs::checkout().join("deploy/systemd");
    fs::create_dir(root.path().join("etc")).unwrap();
    succeed(Command::new("systemd-sysusers").arg("--root").arg(root.path()).arg(source.join("net64.sysusers")));
    let accounts = fs::read_to_string(root.path().join("etc/passwd")).unwrap();
    let made: Vec<_> = accounts.lines().map(|line| line.split(':').next().unwrap()).collect();
    let user_of = |unit| {
        let text = fs::read_to_string(source.join(unit)).unwrap();
        text.lines().find_map(|line| line.strip_prefix("User=")).unwrap().to_owned()
    };
    assert_eq!(made, [ROUTER, NODE].map(user_of));
}
