//! `net64 run`, which supervises a router and its nodes.

use std::fs;

use net64_e2e::{Sandbox, Setup, assert_fails_saying, kill, on_every_backend, programs, until};
use net64_router::status::Status;
use net64_testbed::{Process, privileged, wait_until};
use rustix::process::{Pid, Signal};

on_every_backend!(the_node_and_the_router_are_started_again_and_stopped_in_order);

/// Starts `net64 run`. The node is a shell script, in which `$0` is `net64`.
fn spawn_run(sandbox: &Sandbox, flags: &str, script: &str) -> Process {
    let mut command = sandbox.net64(["run", "--port", &sandbox.port.to_string()]);
    command.args(flags.split_whitespace()).args(["--", "sh", "-c", script, programs::net64()]);
    Process::spawn(command).unwrap()
}

/// Waits until a router answers with a status that meets a condition, and returns that status.
fn wait_for_status(sandbox: &Sandbox, holds: impl Fn(&Status) -> bool) -> Status {
    wait_until("the status", || Status::fetch(Some(&sandbox.control)).ok().filter(&holds)).unwrap()
}

/// Signals a process that `net64 run` started.
fn send(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

fn wait_until_gone(pid: u32) {
    until("a process to end", || status_field(pid, "State").is_none_or(|it| it.starts_with('Z')));
}

fn the_node_and_the_router_are_started_again_and_stopped_in_order(setup: Setup) {
    let sandbox = Sandbox::new(setup.network());
    let run = spawn_run(&sandbox, &setup.flags(""), "exec $0 echo");
    let first = wait_for_status(&sandbox, |status| status.nodes.len() == 1);
    assert_eq!(first.backend, setup.backend());
    sandbox.client().assert_echo(10);

    send(first.nodes[0].pid, Signal::KILL);
    let second = wait_for_status(&sandbox, |status| status.nodes.iter().any(|node| node.pid != first.nodes[0].pid));
    assert!(run.output().contains("the node was ended by SIGKILL; starting it again"), "{}", run.output());
    let client = sandbox.client();
    client.assert_echo(10);

    send(first.pid, Signal::KILL);
    let third = wait_for_status(&sandbox, |status| status.pid != first.pid);
    client.assert_echo(10);
    assert_eq!(third.nodes[0].pid, second.nodes[0].pid);
    assert_eq!(third.sessions.accepted, 1);

    run.signal(Signal::HUP);
    run.wait_for_output("nothing to reload").unwrap();
    run.signal(Signal::INT);
    assert!(run.wait_for_exit().unwrap().success());
    assert_eq!([third.pid, third.nodes[0].pid].map(|pid| status_field(pid, "State")), [None, None]);
    assert!(!sandbox.control.exists());
}

#[test]
fn the_pause_doubles_while_a_node_keeps_failing() {
    let sandbox = Sandbox::new(None);
    let run = spawn_run(&sandbox, "", "exit 3");
    run.wait_for_output("again in 800ms").unwrap();
    let output = run.output();
    let pauses: Vec<_> = output
        .lines()
        .filter_map(|line| line.strip_prefix("net64: the node exited with 3; starting it again in "))
        .collect();
    assert_eq!(pauses[..4], ["100ms", "200ms", "400ms", "800ms"]);
}

#[test]
fn without_a_restart_it_ends_as_the_node_did() {
    let sandbox = Sandbox::new(None);
    let code = |flags, script| spawn_run(&sandbox, flags, script).wait_for_exit().unwrap().code();
    assert_eq!(code("--restart never", "exit 7"), Some(7));
    assert_eq!(code("--restart never", "kill -KILL $$"), Some(137));
    assert_eq!(code("--restart on-failure", r#"mkdir "$NET64_CONTROL.once" 2>/dev/null && exit 1; exit 0"#), Some(0));
}

#[test]
fn a_fatal_status_stops_every_node_and_any_other_does_not() {
    let sandbox = Sandbox::new(None);
    let mark = sandbox.control.with_file_name("ran");
    let script =
        format!("[ $NET64_NODE_INDEX = 0 ] && exec $0 echo; [ -e {0} ] && exit 78; touch {0}; exit 3", mark.display());
    let run = spawn_run(&sandbox, "--copies 2 --fatal-status 78", &script);
    assert_eq!(run.wait_for_exit().unwrap().code(), Some(78));
    assert!(run.output().contains("exited with 3; starting it again"), "{}", run.output());
}

#[test]
fn a_strict_exit_tells_of_a_node_that_did_not_stop_cleanly() {
    for (flags, on_sigterm, code) in [("", "exit 0", 0), ("", "exit 3", 3), ("--grace 100ms", "", 128 + 9)] {
        let sandbox = Sandbox::new(None);
        let script = format!("trap '{on_sigterm}' TERM; echo trapped; while :; do sleep 0.1; done");
        let run = spawn_run(&sandbox, &format!("--strict-exit {flags}"), &script);
        run.wait_for_output("trapped").unwrap();
        run.signal(Signal::TERM);
        assert_eq!(run.wait_for_exit().unwrap().code(), Some(code), "{}", run.output());
    }
}

#[test]
fn a_strict_exit_remembers_a_failure_after_a_restart() {
    let sandbox = Sandbox::new(None);
    let script = r#"mkdir "$NET64_CONTROL.once" 2>/dev/null && exit 3; exit 0"#;
    let run = spawn_run(&sandbox, "--strict-exit --restart on-failure", script);
    assert_eq!(run.wait_for_exit().unwrap().code(), Some(3), "{}", run.output());
    assert!(run.output().contains("the node has failed during this run: it exited with 3"), "{}", run.output());
}

#[test]
fn a_router_outlasts_the_nodes_though_it_gets_sigterm_or_crashes() {
    let sandbox = Sandbox::new(None);
    let script = r#"trap 'echo is asked' TERM; echo is up; until [ -e "$NET64_CONTROL.go" ]; do sleep 0.05; done"#;
    let run = spawn_run(&sandbox, "--grace 10m", script);
    run.wait_for_output("is up").unwrap();
    let first = wait_for_status(&sandbox, |_| true).pid;
    send(first, Signal::TERM);
    run.wait_for_output("is asked").unwrap();
    assert_eq!(wait_for_status(&sandbox, |_| true).pid, first);

    send(first, Signal::KILL);
    wait_for_status(&sandbox, |status| status.pid != first);
    fs::write(sandbox.control.with_added_extension("go"), "").unwrap();
    assert!(run.wait_for_exit().unwrap().success());
    assert!(!sandbox.control.exists());
}

#[test]
fn each_core_that_the_router_leaves_free_gets_a_pinned_copy() {
    let sandbox = Sandbox::new(None);
    let cores = net64_router::allowed_cores().unwrap();
    let run = spawn_run(
        &sandbox,
        "--per-core --loops 1 --tx-worker inline",
        "echo copy $NET64_NODE_INDEX of $NET64_NODE_COUNT; exec $0 echo",
    );

    let free = &cores[usize::from(cores.len() > 1)..];
    let status = wait_for_status(&sandbox, |status| status.nodes.len() == free.len());
    let core_of = |pid| status_field(pid, "Cpus_allowed_list").unwrap().parse::<usize>().unwrap();
    let mut pinned: Vec<_> = status.nodes.iter().map(|node| core_of(node.pid)).collect();
    pinned.sort();
    assert_eq!(pinned, free);

    let tasks = fs::read_dir(format!("/proc/{}/task", status.pid)).unwrap().flatten();
    let mut threads = tasks.map(|task| task.file_name().to_str().unwrap().parse().unwrap());
    assert_eq!(threads.find(|&id| status_field(id, "Name").unwrap() == "net64-loop-0").map(core_of), Some(cores[0]));
    assert!(run.output().contains(&format!("copy {} of {}", free.len() - 1, free.len())));
}

#[test]
fn a_second_sigterm_leaves_the_grace_alone_and_ctrl_c_ends_it() {
    let sandbox = Sandbox::new(None);
    let run = spawn_run(&sandbox, "--grace 10m", "trap 'echo is asked' TERM; echo is up; while :; do sleep 0.05; done");
    run.wait_for_output("is up").unwrap();
    run.signal(Signal::TERM);
    run.wait_for_output("is asked").unwrap();
    run.signal(Signal::TERM);
    let is_pending = |field| status_field(run.pid(), field).is_some_and(|mask| mask.contains(|digit| digit != '0'));
    until("the signal to be taken", || !is_pending("ShdPnd"));
    wait_for_status(&sandbox, |status| status.nodes.is_empty());
    assert!(!run.output().contains("is killed"));
    run.signal(Signal::INT);
    assert!(run.wait_for_exit().unwrap().success());
    assert!(run.output().contains("is killed"));
}

#[test]
fn a_change_to_a_watched_file_starts_the_node_again_and_leaves_nothing_of_the_last() {
    let sandbox = Sandbox::new(None);
    let folder = sandbox.path("src");
    fs::create_dir(&folder).unwrap();

    // The node is a child of its script, and neither heeds SIGTERM.
    let run = spawn_run(
        &sandbox,
        &format!("--grace 50ms --watch {}", folder.display()),
        "trap '' TERM; $0 echo --port 0; true",
    );

    let first = wait_for_status(&sandbox, |status| status.nodes.len() == 1);
    fs::write(folder.join("main.rs"), "changed").unwrap();
    let second = wait_for_status(&sandbox, |status| status.nodes.iter().any(|node| node.pid != first.nodes[0].pid));
    wait_until_gone(first.nodes[0].pid);
    assert_eq!(second.pid, first.pid);
    assert!(run.output().contains("has not stopped, and is killed"));

    run.signal(Signal::TERM);
    assert!(run.wait_for_exit().unwrap().success());
    wait_until_gone(second.nodes[0].pid);
}

#[test]
fn it_outlasts_a_takeover_and_replaces_that_router_when_it_crashes() {
    let sandbox = Sandbox::new(None);
    let _run = spawn_run(&sandbox, "--copies 2", "exec $0 echo");
    let first = wait_for_status(&sandbox, |status| status.nodes.len() == 2);
    let new_router = sandbox.spawn_router("--takeover");
    new_router.wait_for_output("serving").unwrap();
    wait_until_gone(first.pid);
    kill(&new_router);
    let last = wait_for_status(&sandbox, |status| status.pid != new_router.pid());
    assert!(last.nodes.iter().map(|node| node.pid).eq(first.nodes.iter().map(|node| node.pid)));
}

#[test]
fn its_children_die_with_it() {
    let sandbox = Sandbox::new(None);
    let run = spawn_run(&sandbox, "", "exec $0 echo");
    let status = wait_for_status(&sandbox, |status| status.nodes.len() == 1);
    kill(&run);
    wait_until_gone(status.pid);
    wait_until_gone(status.nodes[0].pid);
}

#[test]
fn under_sudo_the_node_is_not_root() {
    if !privileged("other users") {
        return;
    }
    for (flags, user) in [(&[][..], "41000"), (&["--node-user", "42000"], "42000")] {
        let sandbox = Sandbox::new(None);
        let mut command = sandbox.net64(["run", "--port", &sandbox.port.to_string()]);
        command.env("SUDO_UID", "41000").args(flags).arg("--").arg(sandbox.shared_net64()).arg("echo");
        let _run = Process::spawn(command).unwrap();
        let status = wait_for_status(&sandbox, |status| status.nodes.len() == 1);
        assert!(status_field(status.nodes[0].pid, "Uid").unwrap().split('\t').all(|id| id == user));
    }
}

#[test]
fn a_mistake_is_an_error_and_leaves_no_router() {
    let sandbox = Sandbox::new(None);
    let missing =
        Process::spawn(sandbox.net64(["run", "--port", &sandbox.port.to_string(), "--", "./no-such-node"])).unwrap();
    assert_fails_saying(&missing, &["cannot run \"./no-such-node\""]);
    assert!(!sandbox.control.exists());
    assert_fails_saying(&spawn_run(&sandbox, "--watch /nonexistent", "true"), &["cannot watch /nonexistent"]);
    assert_fails_saying(&spawn_run(&sandbox, "--max-nodes 0", "true"), &["must be from 1"]);
    let router = sandbox.start_router("");
    assert_fails_saying(&spawn_run(&router, "", "true"), &["already running", "the router did not start"]);
}
