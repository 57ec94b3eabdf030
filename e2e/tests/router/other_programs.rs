//! Other XDP programs on the router's interface.

use std::path::PathBuf;

use net64_e2e::{Sandbox, Setup, TestRouter, assert_fails_saying, kill, run_on, succeed, until};
use net64_router::status::Backend;
use net64_testbed::Process;

/// The commands of the manual that load xdp-tools' filter without attaching it.
const LOAD_FILTER: &str = "
    bpftool prog load /usr/lib/*/bpf/xdpfilt_alw_all.o /sys/fs/bpf/filter
    mkdir /sys/fs/bpf/xdp-filter
    mv /sys/fs/bpf/filter_* /sys/fs/bpf/xdp_stats_map /sys/fs/bpf/xdp-filter
";

/// xdp-tools' filter, pinned in a mount namespace of its own, so that it ends with the test.
struct Filter(Process);

impl Filter {
    fn load(sandbox: &Sandbox) -> Self {
        let script = format!("mount -t bpf bpf /sys/fs/bpf; {LOAD_FILTER} echo pinned; exec sleep 600");
        let mut command = sandbox.server_command("unshare");
        command.args(["--mount", "sh", "-ec", &script]);
        let holder = Process::spawn(command).unwrap();
        holder.wait_for_output("pinned\n").unwrap();
        Self(holder)
    }

    fn path(&self) -> PathBuf {
        format!("/proc/{}/root/sys/fs/bpf/filter", self.0.pid()).into()
    }

    fn run(&self, sandbox: &Sandbox, line: &str) {
        let target = self.0.pid().to_string();
        succeed(sandbox.server_command("nsenter").args(["--mount", "--target", &target]).args(line.split(' ')));
    }
}

fn answers_ping(router: &TestRouter) -> bool {
    let mut ping = router.client_command("ping");
    ping.args(["-c", "1", "-W", "0.5", &router.server_ip(false).to_string()]).output().unwrap().status.success()
}

#[test]
fn the_operators_filter_runs_with_ours_which_still_leaves_with_the_router() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let sandbox = Sandbox::new(Setup::Xdp.network());
    let filter = Filter::load(&sandbox);
    let router = sandbox.start_router(&format!("--iface server0 --xdp-filter {}", filter.path().display()));
    let _echo = router.echo("");
    let player = router.client();
    router.assert_echoes_by_xdp(&player);
    assert_eq!(router.status().backend, Backend::XdpCopy);

    let rule = format!("xdp-filter ip --mode src {}", router.client_host().ipv4);
    filter.run(&router, &rule);
    assert!(!answers_ping(&router) && !router.client().try_echo());
    until("the player to be cut off", || !(0..3).any(|_| player.try_echo()));
    router.assert_echoes_by_xdp(&router.client_over(true));

    filter.run(&router, &format!("{rule} --remove"));
    router.assert_echoes_by_xdp(&player);
    kill(&router.process);
    assert!(!run_on(router.server(), "ip link show server0").contains("xdp"));
}

#[test]
fn a_filter_that_is_not_a_pinned_program_is_refused() {
    if Setup::Xdp.can_run() {
        let sandbox = Sandbox::new(Setup::Xdp.network());
        assert_fails_saying(&sandbox.spawn_router("--iface server0 --xdp-filter /etc/passwd"), &["/etc/passwd", "pin"]);
    }
}

#[test]
fn a_router_serves_beside_another_program_and_takes_xdp_when_that_goes() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let sandbox = Sandbox::new(Setup::Xdp.network());
    let filter = Filter::load(&sandbox);
    filter.run(&sandbox, "ip link set server0 xdp pinned /sys/fs/bpf/filter");
    let filtered = sandbox.spawn_router(&format!("--iface server0 --xdp-filter {}", filter.path().display()));
    assert_fails_saying(&filtered, &["another XDP program"]);
    let router = sandbox.start_router("--iface server0");
    let _echo = router.echo("");
    let player = router.client();
    player.assert_echoes([100; 10]);
    let status = router.status();
    assert!(status.backend == Backend::Socket && status.backend_reason.contains("another XDP program"), "{status:#?}");

    run_on(router.server(), "ip link set server0 xdp off");
    router.wait_for("XDP", |status| status.backend == Backend::XdpCopy);
    router.assert_echoes_by_xdp(&player);
    assert_eq!(router.status().sessions.opened, 1);
}
