//! Every contender answers in every workload that compares them. How fast is not looked at, so a missed target fails no test.

use std::os::fd::{AsFd, AsRawFd};
use std::process::{self, Command};

use net64_testbed::{Network, privileged};

const BENCHMARK: &str = env!("CARGO_BIN_EXE_net64-bench-path");
const SOCKET_SERVERS: [&str; 4] = ["recvfrom", "recvmmsg", "io-uring", "tokio"];

/// Runs one short round, and returns the report.
fn report(mut command: Command, flags: &str) -> String {
    let output = command.args(["--rounds", "1", "--round-ms", "300"]).args(flags.split(' ')).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(errors.is_empty() && (output.status.success() || report.contains("MISSED")), "{report}\n{errors}");
    report.into_owned()
}

/// The first figure after `name`, in each row that has it as a cell.
fn figures(report: &str, name: &str) -> Vec<f64> {
    let figure = |line: &str| {
        let next_cell = line.split('|').map(str::trim).skip_while(|cell| *cell != name).nth(1)?;
        next_cell.split(' ').next()?.parse().ok()
    };
    report.lines().filter_map(figure).collect()
}

fn assert_all_answered(report: &str, names: &[&str]) {
    for name in names {
        assert!(matches!(figures(report, name)[..], [figure] if figure > 0.0), "{name} in\n{report}");
    }
}

/// All the runs are in one test, because each run takes both cores for itself.
#[test]
fn the_workloads_run_on_veth_and_between_two_hosts() {
    if !privileged("the benchmark's veth pairs") {
        return;
    }
    let on_veth = |flags: &str| report(Command::new(BENCHMARK), flags);
    let everyone =
        [&["net64", "net64-isolated", "libxdp", "net64-socket", "net64-io-uring"][..], &SOCKET_SERVERS].concat();
    assert_all_answered(&on_veth("--workload echo --size 1200"), &everyone);
    assert_all_answered(&on_veth("--workload world"), &everyone);
    assert_all_answered(&on_veth("--workload matches --only net64 --only recvmmsg"), &["net64", "recvmmsg"]);
    assert_all_answered(&on_veth("--workload flood"), &["net64, xdp", "net64, socket", "recvfrom"]);
    let unmodified = on_veth("--workload unmodified --only exec-select");
    assert!(matches!(figures(&unmodified, "exec-select")[..], [a, b, c] if a.min(b).min(c) > 0.0), "{unmodified}");
    let sockperf = on_veth("--workload sockperf");
    assert!(matches!(figures(&sockperf, "net64 exec")[..], [a, b] if a.min(b) > 0.0), "{sockperf}");
    assert_all_answered(&on_veth("--workload teeworlds"), &["net64 exec", "socket"]);
    let openarena = on_veth("--workload openarena");
    assert!(openarena.lines().any(|row| row.starts_with("| net64 exec") && row.contains("| yes")), "{openarena}");
    assert_all_answered(&on_veth("--workload steady"), &["net64"]);
    assert_all_answered(&on_veth("--workload firewall"), &["nothing", "any other rule"]);
    assert_all_answered(&on_veth("--workload footprint"), &["Bytes a session"]);

    let charts = tempfile::tempdir().unwrap();
    let latency = on_veth(&format!("--workload latency --rate 1000 --charts {}", charts.path().display()));
    assert_all_answered(&latency, &["net64", "net64-sleep", "net64-spin", "recvfrom"]);
    assert!(std::fs::read_to_string(charts.path().join("latency.svg")).unwrap().contains("net64-spin"));

    // `nsenter` stands in for `ssh`.
    let near = format!("h{:x}", process::id());
    let far = format!("g{:x}", process::id());
    let Network { server, client } = Network::with_names(1, &near, &far).unwrap();
    // veth gives a socket server no NAPI without this.
    assert!(server.namespace.command("ethtool").args(["-K", &near, "gro", "on"]).status().unwrap().success());
    let namespace = format!("/proc/{}/fd/{}", process::id(), client.namespace.as_fd().as_raw_fd());
    let mut command = server.namespace.command(BENCHMARK);
    command.args(["--iface", &near, "--clients", &format!("nsenter --net={namespace} {BENCHMARK} clients {far}")]);
    let two_hosts = report(command, "--workload echo --size 64 --only net64 --only libxdp --only recvmmsg");
    assert_all_answered(&two_hosts, &["net64", "libxdp", "recvmmsg"]);
}
