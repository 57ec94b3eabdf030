//! `net64 demo`, as a new user runs it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use net64_testbed::{Process, privileged, wait_until};
use rustix::process::{Pid, Signal, geteuid, kill_process, kill_process_group};
use tempfile::TempDir;

const NET64: &str = env!("CARGO_BIN_EXE_net64");
const NOBODY: u32 = 65_534;
/// A number of seconds longer than any test waits, so that a demo which ignores a signal fails its test.
const UNTIL_STOPPED: &str = "120";

/// A running demo with a `TMPDIR` of its own, which holds its files and marks its processes.
struct Demo {
    process: Process,
    tmpdir: TempDir,
}

impl Demo {
    fn start(mut command: Command, seconds: &str) -> Self {
        let tmpdir = folder_for_everyone();
        command.args(["demo", "--duration", &format!("{seconds}s")]).env("TMPDIR", tmpdir.path()).process_group(0);
        Self { process: Process::spawn(command).unwrap(), tmpdir }
    }

    /// Starts a long demo, and waits until its clients are about to send.
    fn under_way() -> Self {
        let demo = Self::start(Command::new(NET64), UNTIL_STOPPED);
        demo.process.wait_for_output("Sending").unwrap();
        assert_eq!(demo.processes().len(), 4, "the demo, the router and two nodes");
        demo
    }

    /// Returns the /proc folders of the demo and of all that it started. Only these can be holding its namespaces.
    fn processes(&self) -> Vec<PathBuf> {
        let mark = format!("TMPDIR={}", self.tmpdir.path().display());
        let marked = |folder: &PathBuf| {
            let environment = fs::read(folder.join("environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|entry| entry == mark.as_bytes())
        };
        fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).filter(marked).collect()
    }

    /// Waits for the end, checks the exit code and that nothing is left, and returns the output.
    fn finish(&self, code: i32) -> String {
        assert_eq!(self.process.wait_for_exit().unwrap().code(), Some(code));
        assert_eq!(self.processes(), [] as [PathBuf; 0]);
        assert_eq!(fs::read_dir(self.tmpdir.path()).unwrap().count(), 0);
        self.process.output()
    }
}

fn folder_for_everyone() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::set_permissions(folder.path(), Permissions::from_mode(0o1777)).unwrap();
    folder
}

/// Returns the rest of each line that starts with `label`.
fn lines<'a>(output: &'a str, label: &str) -> Vec<&'a str> {
    output.lines().filter_map(|line| line.strip_prefix(label)).map(str::trim).collect()
}

fn assert_full_report(output: &str, backend: &str) {
    assert!(lines(output, "backend")[0].starts_with(backend), "{output}");
    for label in ["rate", "loss", "latency"] {
        assert_eq!(lines(output, label).len(), 1, "{output}");
    }
    let sessions = |line: &str| line.split(' ').next().unwrap().parse::<u32>().unwrap();
    let sessions: Vec<_> = lines(output, "node").into_iter().map(sessions).collect();
    assert!(sessions.len() == 2, "both nodes should have sessions:\n{output}");
    assert!(!sessions.contains(&0), "both nodes should have sessions:\n{output}");
}

#[test]
fn with_privileges_the_demo_runs_over_xdp_and_leaves_nothing() {
    if !privileged("XDP on a veth pair") {
        return;
    }
    let demo = Demo::start(Command::new(NET64), "1");
    assert_full_report(&demo.finish(0), "xdp-");
}

#[test]
fn without_privileges_the_demo_runs_on_loopback_and_leaves_nothing() {
    // The build folder may be closed to other users. Another process makes the copy: a file that this one had open
    // for writing while some test forked could not be executed.
    let folder = folder_for_everyone();
    let copy = folder.path().join("net64");
    assert!(Command::new("install").args(["-m", "755", NET64]).arg(&copy).status().unwrap().success());
    let mut command = Command::new(copy);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    let demo = Demo::start(command, "1");
    let output = demo.finish(0);
    assert!(lines(&output, "network")[0].starts_with("loopback, without XDP: cannot"), "{output}");
    assert_full_report(&output, "socket");
}

#[test]
fn ctrl_c_at_a_terminal_ends_the_demo_with_a_report_and_leaves_nothing() {
    let demo = Demo::under_way();
    kill_process_group(Pid::from_raw(demo.process.pid() as i32).unwrap(), Signal::INT).unwrap();
    let output = demo.finish(0);
    assert!(output.contains("Interrupted"), "{output}");
    assert!(lines(&output, "node").len() == 2, "{output}");
}

#[test]
fn a_signal_to_the_demo_alone_leaves_nothing() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let demo = Demo::under_way();
        demo.process.signal(signal);
        assert!(demo.finish(0).contains("Interrupted"));
    }
}

#[test]
fn an_interruption_during_start_up_leaves_nothing() {
    let demo = Demo::start(Command::new(NET64), UNTIL_STOPPED);
    demo.process.wait_for_output("network").unwrap();
    demo.process.signal(Signal::INT);
    assert!(demo.finish(0).contains("Interrupted"));
}

#[test]
fn killing_the_demo_outright_leaves_no_process() {
    let demo = Demo::under_way();
    demo.process.signal(Signal::KILL);
    wait_until("the router and the nodes to die", || demo.processes().is_empty().then_some(())).unwrap();
}

#[test]
fn a_router_that_dies_fails_the_demo_and_leaves_nothing() {
    let demo = Demo::under_way();
    let is_router = |folder: &PathBuf| fs::read_to_string(folder.join("cmdline")).unwrap().contains("\0router\0");
    let router = demo.processes().into_iter().find(is_router).unwrap();
    let pid = router.file_name().unwrap().to_str().unwrap().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    let is_zombie = || fs::read_to_string(router.join("stat")).unwrap().contains(") Z ");
    let has_one_thread = || fs::read_dir(router.join("task")).unwrap().count() == 1;
    wait_until("the router to die", || (is_zombie() && has_one_thread()).then_some(())).unwrap();
    demo.process.signal(Signal::INT);
    assert!(demo.finish(1).contains("the router ended early"));
}
