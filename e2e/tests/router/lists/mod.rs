//! The deny and allow lists: their terms, the files that they are read from, and where they are kept.

mod feeds;
mod folders;
mod storage;
mod terms;

use net64_e2e::{Client, Sandbox, TestRouter, assert_fails_saying, succeed};
use net64_testbed::Process;

/// Runs a `net64` command that must succeed, and returns what it prints.
#[track_caller]
fn net64(sandbox: &Sandbox, line: &str) -> String {
    succeed(&mut sandbox.net64(line.split_whitespace()))
}

fn spawn(sandbox: &Sandbox, line: &str) -> Process {
    Process::spawn(sandbox.net64(line.split_whitespace())).unwrap()
}

#[track_caller]
fn assert_refused(sandbox: &Sandbox, line: &str, words: &[&str]) {
    assert_fails_saying(&spawn(sandbox, line), words);
}

/// Runs a `net64` command that must succeed, and checks that it says `words`.
#[track_caller]
fn assert_succeeds_saying(sandbox: &Sandbox, line: &str, words: &str) {
    let process = spawn(sandbox, line);
    assert!(process.wait_for_exit().unwrap().success() && process.output().contains(words), "{}", process.output());
}

/// Checks that a datagram of this length is dropped as denied, and is counted once.
#[track_caller]
fn assert_denied(router: &TestRouter, client: &Client, len: usize) {
    let before = router.status().drops["denied"];
    client.send(&vec![0; len]);
    router.wait_for("the denial", |status| status.drops["denied"] == before + 1);
}
