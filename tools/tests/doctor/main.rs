//! `net64 doctor`, in namespaces, held against what the router then does.

mod firewall;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use net64_testbed::{Network, Process, privileged};
use serde_json::Value;
use tempfile::TempDir;

const NET64: &str = env!("CARGO_BIN_EXE_net64");
const NOBODY: u32 = 65_534;

/// The server's host on a private network.
struct Server {
    network: Network,
    folder: TempDir,
}

impl Server {
    fn new(queues: u32) -> Option<Self> {
        privileged("a veth pair")
            .then(|| Self { network: Network::new(queues).unwrap(), folder: TempDir::new().unwrap() })
    }

    fn command(&self, program: &str, args: &str) -> Command {
        let mut command = self.network.server.namespace.command(program);
        command.args(args.split_whitespace()).env("NET64_CONTROL", self.folder.path().join("control"));
        command
    }

    fn run(&self, program: &str, args: &str) -> String {
        succeed(&mut self.command(program, args))
    }

    fn doctor(&self, iface: &str) -> Value {
        serde_json::from_str(&self.run(NET64, &format!("doctor --json --iface {iface}"))).unwrap()
    }

    fn router(&self, iface: &str) -> Process {
        let router = Process::spawn(self.command(NET64, &format!("router --iface {iface}"))).unwrap();
        router.wait_for_output("serving").unwrap();
        router
    }

    fn assert_predicts(&self, iface: &str, backend: &str) {
        let report = self.doctor(iface);
        let _router = self.router(iface);
        let status: Value = serde_json::from_str(&self.run(NET64, "status --json")).unwrap();
        assert_eq!([&report["backend"], &status["backend"]], [backend; 2], "{report:#}");
        for field in ["memory_bytes", "frame_memory_bytes"] {
            assert_eq!(report["interfaces"][0][field], status[field], "{field}");
        }
    }

    fn add_bridge(&self) {
        for args in ["link add br0 type bridge", "link set server0 master br0", "address add 198.51.100.1/24 dev br0"] {
            self.run("ip", args);
        }
        self.run("ip", "link set br0 up");
    }
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the first finding on this topic, of the host or of the first interface.
fn finding<'a>(report: &'a Value, topic: &str) -> &'a Value {
    let lists = [&report["findings"], &report["interfaces"][0]["findings"]];
    lists.into_iter().filter_map(Value::as_array).flatten().find(|finding| finding["topic"] == topic).unwrap()
}

#[test]
fn the_prediction_for_veth_is_what_the_router_picks() {
    let Some(server) = Server::new(4) else { return };
    let report = server.doctor("server0");
    assert_eq!(finding(&report, "driver")["text"], "veth");
    assert!(finding(&report, "queues")["text"].as_str().unwrap().starts_with("4 "), "{report:#}");
    server.assert_predicts("server0", "xdp-copy");
}

#[test]
fn the_prediction_for_a_bridge_is_what_the_router_picks() {
    let Some(server) = Server::new(1) else { return };
    server.add_bridge();
    assert_eq!(finding(&server.doctor("server0"), "link")["command"], "net64 doctor --iface br0");
    server.assert_predicts("br0", "xdp-generic");
}

#[test]
fn another_interface_whose_alias_and_name_are_not_utf8_is_no_obstacle() {
    let Some(server) = Server::new(1) else { return };
    let script = r"n=$(printf 'b\377'); ip link add $n type bridge && ip link set $n alias $n up &&
                   ip address add 203.0.113.1/24 dev $n";
    succeed(server.command("sh", "-c").arg(script));
    server.assert_predicts("server0", "xdp-copy");
    assert!(server.run(NET64, "doctor").contains("server0"));
}

#[test]
fn an_interface_with_no_address_is_warned_of_and_still_gets_xdp() {
    let Some(server) = Server::new(1) else { return };
    server.run("ip", "address flush server0");
    assert_eq!(finding(&server.doctor("server0"), "link")["level"], "warning");
    server.assert_predicts("server0", "xdp-copy");
}

#[test]
fn a_low_memlock_limit_is_foreseen_to_cost_the_router_xdp() {
    let Some(server) = Server::new(1) else { return };
    let limited = |args: &str| {
        let mut command =
            server.command("prlimit", "--memlock=65536 setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock");
        command.arg(NET64).args(args.split_whitespace());
        command
    };

    let report: Value = serde_json::from_str(&succeed(&mut limited("doctor --json --iface server0"))).unwrap();
    assert_eq!(finding(&report, "memlock")["level"], "warning");
    let router = Process::spawn(limited("router --iface server0")).unwrap();
    router.wait_for_output("serving").unwrap();
    let status: Value = serde_json::from_str(&server.run(NET64, "status --json")).unwrap();
    for backend in [&report["backend"], &status["backend"]] {
        assert_eq!(backend, "socket");
    }
}

#[test]
fn the_command_given_for_an_offload_mends_it() {
    let Some(server) = Server::new(1) else { return };
    server.add_bridge();
    server.run("ethtool", "-K br0 gro on rx-gro-list on");
    let report = server.doctor("br0");
    assert_eq!(finding(&report, "offloads")["level"], "warning");
    server.run(
        "ethtool",
        finding(&report, "offloads")["command"].as_str().unwrap().strip_prefix("sudo ethtool").unwrap(),
    );
    assert_eq!(finding(&server.doctor("br0"), "offloads")["level"], "ok");
}

#[test]
fn a_program_that_is_attached_already_is_reported_unless_it_is_the_running_routers() {
    let Some(server) = Server::new(1) else { return };
    let _router = server.router("server0");
    let report = server.doctor("server0");
    assert_eq!([&finding(&report, "xdp program")["level"], &report["backend"]], ["ok", "xdp-copy"]);

    let elsewhere = server.folder.path().join("other");
    let arguments = format!("doctor --json --iface server0 --control {}", elsewhere.display());
    let report: Value = serde_json::from_str(&server.run(NET64, &arguments)).unwrap();
    assert_eq!(finding(&report, "xdp program")["level"], "warning");
    assert!(!report["backend"].as_str().unwrap().starts_with("xdp"), "{report:#}");
}

#[test]
fn shapers_and_filters_of_tc_are_reported() {
    let Some(server) = Server::new(1) else { return };
    let finding_after = |args| {
        server.run("tc", args);
        finding(&server.doctor("server0"), "tc").clone()
    };
    assert_eq!(finding_after("qdisc add dev lo root tbf rate 1mbit burst 10k limit 10k")["level"], "ok");
    assert_eq!(finding_after("qdisc add dev server0 clsact")["level"], "ok");
    let filtered = finding_after("filter add dev server0 ingress u32 match ip dport 7777 0xffff classid 1:1");
    assert!(filtered["text"].as_str().unwrap().starts_with("it has filters (u32)"), "{filtered}");
    assert_eq!(finding_after("qdisc add dev server0 root tbf rate 1mbit burst 10k limit 10k")["level"], "warning");
}

#[test]
fn an_ipsec_policy_is_reported_unless_it_is_for_forwarding() {
    let Some(server) = Server::new(1) else { return };
    for (direction, level) in [("fwd", "ok"), ("in", "note")] {
        server.run("ip", &format!("xfrm policy add src 192.0.2.2 dst 192.0.2.1 dir {direction} action block"));
        assert_eq!(finding(&server.doctor("server0"), "ipsec")["level"], level);
    }
}

#[test]
fn nothing_is_attached_bound_or_changed() {
    let Some(server) = Server::new(2) else { return };
    let views = [("ip", "-details address"), ("ethtool", "-k server0"), ("ethtool", "-l server0")];
    let state = || views.map(|(program, args)| server.run(program, args));
    let before = state();
    let log = server.folder.path().join("calls");
    let mut strace = server.command("strace", "-f -e trace=bpf,bind,setsockopt,sendto,openat -o");
    let report = succeed(strace.arg(&log).args([NET64, "doctor"]));

    assert!(report.contains("`net64 router --iface server0` will get xdp-copy"), "{report}");
    assert_eq!(state(), before);
    let calls = std::fs::read_to_string(log).unwrap();
    assert!(calls.contains("BPF_PROG_LOAD"), "{calls}");
    for change in ["BPF_LINK_CREATE", "bind(", "SOL_XDP", "RTM_SETLINK", "RTM_NEW", "O_WRONLY", "O_RDWR"] {
        assert!(!calls.contains(change), "{change} in: {calls}");
    }
}

#[test]
fn without_root_it_says_what_root_would_get_and_what_it_could_not_see() {
    let Some(server) = Server::new(1) else { return };
    server.run("nft", "add table inet t");
    // The build folder may be closed to other users. `cp` holds the copy open for writing, where a thread of this
    // process would let another test's child inherit it and make it unrunnable.
    let copy = server.folder.path().join("net64");
    succeed(Command::new("cp").arg(NET64).arg(&copy));
    for path in [server.folder.path(), &copy] {
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let doctor =
        || succeed(Command::new(&copy).args(["doctor", "--json", "--iface", "server0"]).uid(NOBODY).gid(NOBODY));
    let report: Value = serde_json::from_str(&server.network.server.namespace.run(doctor)).unwrap();
    assert_eq!(report["backend"], "socket", "{report:#}");
    assert_eq!(report["backend_as_root"], "xdp-copy");
    let levels = ["privileges", "firewall", "driver", "offloads"].map(|topic| &finding(&report, topic)["level"]);
    assert_eq!(levels, ["warning", "unknown", "ok", "ok"], "{report:#}");
}

#[test]
fn a_missing_interface_is_an_error_that_lists_the_others() {
    let output = Command::new(NET64).args(["doctor", "--iface", "no-such-link"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("choose one of: lo"), "{output:?}");
}
