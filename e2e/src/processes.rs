//! Running commands, and stopping processes.

use std::fs;
use std::process::Command;

use net64_testbed::{Host, Process};
use rustix::process::Signal;

use crate::until;

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}\n{stderr}", output.status);
    stdout
}

/// Runs shell commands on a host, all of which must succeed, and returns their output.
#[track_caller]
pub fn run_on(host: &Host, script: &str) -> String {
    succeed(host.namespace.command("sh").args(["-ec", script]))
}

/// Waits for a process to fail without a panic, and checks that it says all of `words`.
#[track_caller]
pub fn assert_fails_saying(process: &Process, words: &[&str]) {
    let code = process.wait_for_exit().unwrap().code();
    let output = process.output();
    assert!(matches!(code, Some(1..=3)), "exit code {code:?}: {output}");
    assert!(words.iter().all(|word| output.contains(word)), "expected {words:?} in: {output}");
}

/// Sends SIGKILL, and waits until the process has gone.
pub fn kill(process: &Process) {
    process.signal(Signal::KILL);
    process.wait_for_exit().unwrap();
}

/// Sends SIGSTOP, and waits until every thread of the process has stopped.
pub fn freeze(process: &Process) {
    process.signal(Signal::STOP);
    let is_stopped = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).unwrap_or_default();
        status.to_lowercase().contains("state:\tt")
    };
    let tasks = format!("/proc/{}/task", process.pid());
    until("a process to stop", || fs::read_dir(&tasks).unwrap().flatten().all(is_stopped));
}
