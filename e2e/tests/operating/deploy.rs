//! `net64 deploy` when the new build goes wrong or is turned back. `sdk/arena.rs` has deploys under live players.

use std::fs;

use net64_e2e::{Client, Sandbox, assert_fails_saying, programs, succeed, until};
use net64_router::status::{NodeState, Status};
use net64_testbed::{Process, wait_until};
use rustix::process::{Pid, Signal};

/// A `net64 run` of one echo node that has a player.
struct Host {
    run: Process,
    old: u32,
    player: Client,
    sandbox: Sandbox,
}

impl Host {
    /// The node is a shell script, in which `$0` is `net64`.
    fn start(flags: &str, script: &str) -> Self {
        let sandbox = Sandbox::new(None);
        let mut command = sandbox.net64(["run", "--port", &sandbox.port.to_string(), "--stall-timeout", "200ms"]);
        fs::write(sandbox.path("node.sh"), script).unwrap();
        command.args(flags.split_whitespace()).args(["--", "sh", "-c", ". $1", programs::net64()]);
        command.arg(sandbox.path("node.sh")).env("PORT", sandbox.port.to_string());
        let mut host = Self { run: Process::spawn(command).unwrap(), old: 0, player: sandbox.client(), sandbox };
        host.old = host.wait_for(|status| status.nodes.iter().any(|node| node.receives)).nodes[0].pid;
        host.player.assert_echo(10);
        host
    }

    fn wait_for(&self, holds: impl Fn(&Status) -> bool) -> Status {
        wait_until("the status", || Status::fetch(Some(&self.sandbox.control)).ok().filter(&holds)).unwrap()
    }

    fn deploy(&self, flags: &str) -> Process {
        Process::spawn(self.sandbox.net64(["deploy"].into_iter().chain(flags.split_whitespace()))).unwrap()
    }

    /// Starts a deploy, and returns it with the new build's pid once it waits for the player.
    fn begin_deploy(&self, flags: &str) -> (Process, u32) {
        let deploy = self.deploy(flags);
        until("the deploy to wait for the player", || self.player.try_echo() && deploy.output().contains("1 client"));
        (deploy, self.wait_for(|_| true).nodes.iter().find(|node| node.pid != self.old).unwrap().pid)
    }

    #[track_caller]
    fn assert_old_build_is_kept(&self, deploy: &Process, reason: &str) {
        assert_fails_saying(deploy, &[reason]);
        assert_eq!(deploy.exit_status().unwrap().code(), Some(3));
        self.wait_for(
            |status| matches!(&status.nodes[..], [node] if (node.pid, node.state) == (self.old, NodeState::Serving)),
        );
        self.player.assert_echo(10);
    }
}

fn send(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

const OWNER: &str = "exec $0 echo --port $PORT";
const MEMBER: &str = "exec $0 echo --pool $PORT";

#[test]
fn an_abort_or_a_drain_of_the_new_build_turns_a_deploy_back() {
    for script in [OWNER, MEMBER] {
        let host = Host::start("", script);
        assert_fails_saying(&host.deploy("--abort"), &["no deploy is under way"]);
        let (deploy, _) = host.begin_deploy("");
        let waiting = host.deploy("");
        waiting.wait_for_output("an earlier deploy").unwrap();
        assert!(host.deploy("--abort").wait_for_exit().unwrap().success());
        assert_fails_saying(&waiting, &["aborted"]);
        host.assert_old_build_is_kept(&deploy, "aborted");

        let (deploy, new) = host.begin_deploy("");
        succeed(&mut host.sandbox.net64(["drain", &new.to_string()]));
        host.assert_old_build_is_kept(&deploy, "was drained");
        host.sandbox.client().assert_echo(10);
    }
}

#[test]
fn a_build_that_hangs_after_a_good_start_is_killed() {
    let host = Host::start("", MEMBER);
    let (deploy, new) = host.begin_deploy("--start-timeout 3s");
    send(new, Signal::STOP);
    host.sandbox.client().send(b"anybody?");
    host.assert_old_build_is_kept(&deploy, "was not ready within 3s");
}

#[test]
fn a_new_build_that_crashes_while_the_old_one_ends_is_started_again() {
    // The script never ends by itself, and all that it starts dies with it.
    let script = "own='setpriv --pdeathsig KILL'; trap 'echo ending; $own sleep infinity' TERM
        $own $0 echo --port $PORT & wait $!";
    let host = Host::start("--restart on-failure", script);
    let deploy = host.deploy("--drain-timeout 0s");
    host.run.wait_for_output("ending").unwrap();
    let new = host.wait_for(|status| status.nodes.len() == 1).nodes[0].pid;
    send(new, Signal::KILL);
    assert_fails_saying(&deploy, &["has ended"]);
    host.wait_for(|status| status.nodes.iter().any(|node| ![new, host.old].contains(&node.pid)));
    host.sandbox.client().assert_echo(10);
}
