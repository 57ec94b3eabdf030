//! The files that an operator of 0.1.0 has stored mean today what they meant then.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use net64_e2e::{Sandbox, Setup, TestRouter, drops, succeed};
use net64_router::status::{Backend, Status};
use net64_surface::{fixture, settings};
use net64_testbed::{Process, wait_until};

const EVERY_KEY: &str = "0.1.0/router-every-key.toml";

/// What 0.1.0 read from that file: each setting, with the values that it would have as a flag. `control` is left out, because it
/// depends on the file's folder, and so is `checksum-offload`, which is read and has no effect.
const VALUES: &str = r#"iface: "server0"
listen: "192.0.2.1", "[2001:db8::1]"
port: "7777", "27000-27009"
backend: "xdp"
allow-user: "nobody", "1234"
allow-admin: "daemon"
user: "nobody"
host-number: "12"
takeover: "true"
metrics: "127.0.0.1:9464"
log-format: "json"
log-level: "warn"
max-nodes: "5"
node-frames: "512"
max-sessions: "2000"
max-pending: "300"
session-rate: "900"
source-budget: "800"
total-budget: "7000"
length: "4-1.2kB"
deny: "198.51.100.0/24", "2001:db8:bad::/48"
allow: "198.51.100.7"
strict-checksums: "true"
placement: "hash-ip"
pending-timeout: "1m"
idle-timeout: "1h 30m"
stall-timeout: "off"
stale-after: "750ms"
debugger: "true"
inherit: "true"
vouch-budget: "1.5MB"
pool: "27000:placement=suffix:6", "27000:pending-timeout=2m", "27000:idle-timeout=off", "27000:stall-timeout=45s", "27000:stale-after=40s", "27000:debugger=false", "27000:inherit=false", "27000:vouch-budget=64KiB/s", "27001-27009:idle-timeout=100ms"
loops: "2"
tx-worker: "thread"
wait: "sleep"
coalesce: "200us"
pin: "0"
busy-poll: "true"
"#;

#[test]
fn every_key_of_0_1_0_is_read_with_its_values() {
    let path = fixture(EVERY_KEY);
    let output = succeed(Sandbox::new(None).net64(["config", "--check"]).arg(&path));

    let control = format!("control: {:?}", path.with_file_name("stored-control"));
    for expected in VALUES.lines().chain([control.as_str()]) {
        assert!(output.lines().any(|line| line == expected), "expected {expected} in:\n{output}");
    }
}

#[test]
fn the_fixture_has_every_key_of_0_1_0() {
    let keys = settings(&fs::read_to_string(fixture(EVERY_KEY)).unwrap());
    let first_release = &net64_surface::Release::all().unwrap()[0];
    let snapshot = format!("{}:surface/snapshots/settings-net64.txt", first_release.commit);

    for key in net64_surface::git_text(&["show", &snapshot]).unwrap().lines() {
        assert!(keys.contains(&key.replace("pool.7777", "pool.27000")), "{key} is missing");
    }
}

#[test]
fn a_router_runs_as_the_file_of_0_1_0_says() {
    if !Setup::XdpThreads.can_run() {
        return;
    }
    let router = start_from_stored_file();

    let status = router.status();
    assert_eq!(status.iface.as_deref(), Some("server0"));
    assert_eq!(status.addresses, ["192.0.2.1".parse::<IpAddr>().unwrap(), "2001:db8::1".parse().unwrap()]);
    assert_eq!(status.ports, ["7777", "27000-27009"]);
    assert_eq!(status.backend, Backend::XdpCopy);
    assert_eq!(status.metrics, Some("127.0.0.1:9464".parse().unwrap()));
    assert_eq!(status.max_nodes, 5);
    assert_eq!(status.node_frames, 512);
    assert_eq!(status.sessions.max, 2000);
    assert_eq!(status.sessions.max_pending, 300);
    assert_eq!(status.loops, 2);
    assert!(status.tx_threads);
    assert_eq!(succeed(&mut router.net64(["deny"])), "198.51.100.0/24\n2001:db8:bad::/48\n");
    assert_eq!(succeed(&mut router.net64(["allow"])), "198.51.100.7/32\n");

    // The default pool is on the first port, and takes payloads of 4 to 1,200 bytes.
    let _lobby = router.echo("--name lobby");
    assert!(router.status().nodes[0].address.starts_with("n12."));
    let client = router.client();
    client.assert_echoes([4, 1200]);
    client.send(&[0; 3]);
    client.send(&[0; 1201]);
    router.wait_for("both to be dropped", |status| drops(status).iter().map(|(_, count)| count).sum::<u64>() == 2);

    // The table for one port gives its pool a token in the last six bytes.
    let _login = router.echo("--name login --pool 27000");
    succeed(&mut router.net64(["token", "add", "login", &hex::encode("ticket")]));
    let with_token = router.client_of(SocketAddr::new(router.server_ip(false), 27000), 0);
    with_token.send(b"hello ticket");
    assert_eq!(with_token.recv(), b"hello ");

    // The table for a range closes idle sessions on those ports alone.
    let _brief = router.echo("--name brief --pool 27005");
    router.client_of(SocketAddr::new(router.server_ip(false), 27005), 0).send(b"hello");
    router.wait_for("the idle session to close", |status| {
        status.sessions.opened == 3 && status.nodes.iter().map(|node| node.sessions).eq([1, 1, 0])
    });
}

/// Starts a router on a copy of the fixture. Flags undo what a virtual interface or the test's private folder cannot give it.
fn start_from_stored_file() -> TestRouter {
    let mut sandbox = Sandbox::new(Setup::XdpThreads.network());
    sandbox.control = sandbox.path("stored-control");
    let file = sandbox.write_settings(fs::read(fixture(EVERY_KEY)).unwrap());

    // The file has the router drop packets whose checksum was left to a NIC, so the client must finish its own.
    succeed(sandbox.client_command("ethtool").args(["-K", &sandbox.client_host().iface, "tx", "off"]));

    let mut command = sandbox.net64(["router", "--busy-poll=no", "--user=root", "--config"]);
    command.arg(file).env_remove("NET64_CONTROL");
    let process = Process::spawn(command).unwrap();

    // At the file's log level, the router does not say that it serves.
    if let Err(error) = wait_until("the router", || Status::fetch(Some(&sandbox.control)).ok()) {
        panic!("{error}: {}", process.output());
    }
    TestRouter { process, sandbox }
}

#[test]
fn a_list_that_0_1_0_printed_is_loaded_whole() {
    let router = TestRouter::start(Setup::Socket, "");
    succeed(router.net64(["allow", "--file"]).arg(fixture("0.1.0/allow-list.txt")));
    assert_eq!(succeed(&mut router.net64(["allow"])), "198.51.100.128/25 # metered\n203.0.113.7/32\n");
}
