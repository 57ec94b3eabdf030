//! What scripts and dashboards read, against its snapshots.

use net64_e2e::{Setup, TestRouter, programs, succeed};
use net64_surface::{compare, fields, settings};
use serde_json::Value;

use crate::metrics::{Endpoint, METRICS};

#[test]
fn the_settings_are_as_in_their_snapshot() {
    compare("settings-net64", settings(&succeed(std::process::Command::new(programs::net64()).arg("config")))).unwrap();
}

#[test]
fn the_json_and_the_metrics_are_as_in_their_snapshots() {
    // Only XDP has queues.
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, METRICS);
    let _echo = router.echo("");
    let client = router.client();
    client.assert_echo(64);

    let load = format!(
        "load {}:{} --clients 1 --rate 100 --duration 100ms --linger 60s",
        router.server_ip(false),
        router.port
    );

    let mut clients = router.client_host().namespace.command(programs::net64());
    let outputs = [
        ("status", succeed(&mut router.net64(["status", "--json"]))),
        ("sessions", succeed(&mut router.net64(["sessions", "--json"]))),
        ("doctor", succeed(&mut router.net64(["doctor", "--json"]))),
        ("load", succeed(clients.args(load.split(' ')).arg("--json"))),
    ];

    let lines =
        outputs.iter().flat_map(|(command, json)| fields(command, &serde_json::from_str::<Value>(json).unwrap()));
    // What the doctor has to say depends on the host, and so does which of its fields are null.
    let untyped = |line: String| if line.starts_with("doctor") { line.split(':').next().unwrap().into() } else { line };
    compare("json-net64", lines.map(untyped)).unwrap();

    compare("metrics", Endpoint::of(&router).get("/metrics").body.lines().flat_map(facts)).unwrap();
}

/// Returns what a line of metrics promises: a family's type, or a sample's labels, with their values where those come
/// from a fixed set.
fn facts(line: &str) -> Vec<String> {
    if let Some(kind) = line.strip_prefix("# TYPE ") {
        return vec![kind.replace(' ', " is a ")];
    }
    let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) else { return Vec::new() };
    let labels = labels.split('}').next().unwrap().split(',').map(|label| label.split_once('=').unwrap());
    let fact = |(label, value)| match label {
        "reason" | "way" | "holder" | "state" | "le" => format!("{name} has {label}={value}"),
        _ => format!("{name} has {label}"),
    };
    labels.map(fact).collect()
}
