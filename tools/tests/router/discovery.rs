//! Router and node find each other with no flags. Each test has its own `/run`, `/tmp` and network.

use std::process::Command;

use net64_testbed::{Namespace, Process, privileged};

use crate::kit::{NET64, assert_fails_saying, succeed};

const DEVELOPER: u32 = 41_000;
const STRANGER: u32 = 42_000;

struct Machine {
    /// Holds the namespaces open.
    init: Process,
}

impl Machine {
    fn new() -> Option<Self> {
        if !privileged("private mounts, and other users") {
            return None;
        }
        let mut init = Namespace::new().unwrap().command("unshare");
        let script = "mount -t tmpfs none /run && mount -t tmpfs none /tmp && echo ready && exec sleep 600";
        init.args(["--mount", "sh", "-c", script]);
        let machine = Self { init: Process::spawn(init).unwrap() };
        machine.init.wait_for_output("ready").unwrap();
        machine.install(NET64.as_ref(), "net64");
        Some(machine)
    }

    /// The build folder may be hidden or closed to other users.
    fn install(&self, program: &std::path::Path, name: &str) {
        succeed(Command::new("install").arg(program).arg(format!("/proc/{}/root/run/{name}.bin", self.init.pid())));
    }

    /// `line` is an installed program and its arguments.
    fn command(&self, user: u32, line: &str) -> Command {
        let (mut command, id) = (Command::new("nsenter"), user.to_string());
        let (program, args) = line.split_once(' ').unwrap();
        command.args(["--target", &self.init.pid().to_string(), "--mount", "--net", "setpriv", "--pdeathsig", "keep"]);
        command.args(["--clear-groups", "--reuid", &id, "--regid", &id, &format!("/run/{program}.bin")]);
        command.args(args.split(' ')).env_remove("NET64_CONTROL").env_remove("SUDO_UID");
        command
    }

    fn spawn(&self, user: u32, line: &str) -> Process {
        Process::spawn(self.command(user, line)).unwrap()
    }

    /// Starts a router as `sudo` would for the developer.
    fn sudo_router(&self, flags: &str) -> Process {
        let mut command = self.command(0, format!("net64 router {flags}").trim());
        command.env("SUDO_UID", DEVELOPER.to_string());
        let router = Process::spawn(command).unwrap();
        router.wait_for_output("serving").unwrap();
        router
    }

    fn assert_echoes_and_shows(&self, node: &Process) {
        succeed(&mut self.command(STRANGER, "net64 load --clients 2 --rate 100 --seconds 0.1 --linger 60"));
        assert!(succeed(&mut self.command(DEVELOPER, "net64 status")).contains(&node.pid().to_string()));
    }
}

#[test]
fn a_users_node_finds_that_users_router() {
    let Some(machine) = Machine::new() else { return };
    let _router = machine.spawn(DEVELOPER, "net64 router");
    let echo = machine.spawn(DEVELOPER, "net64 echo");
    echo.wait_for_output("echoing on port 7777").unwrap();
    machine.assert_echoes_and_shows(&echo);
    machine.spawn(STRANGER, "net64 echo").wait_for_output("waiting for").unwrap();
}

#[test]
fn a_users_node_waits_for_and_finds_a_router_under_sudo_which_is_closed_to_others() {
    let Some(machine) = Machine::new() else { return };
    let echo = machine.spawn(DEVELOPER, "net64 echo");
    echo.wait_for_output("waiting for").unwrap();
    let _router = machine.sudo_router("");
    echo.wait_for_output("echoing on port 7777").unwrap();
    machine.assert_echoes_and_shows(&echo);
    machine.spawn(STRANGER, "net64 echo").wait_for_output("closed to this user: see --allow-user").unwrap();
    assert_fails_saying(&machine.spawn(STRANGER, "net64 echo --control /run/net64/control"), &["--allow-user"]);
    assert_fails_saying(&machine.spawn(STRANGER, "net64 status"), &["sudo"]);
}

#[test]
fn what_a_killed_router_of_roots_left_behind_does_not_stop_a_users_node() {
    let Some(machine) = Machine::new() else { return };
    machine.spawn(0, "net64 router").wait_for_output("serving").unwrap();
    let echo = machine.spawn(DEVELOPER, "net64 echo");
    echo.wait_for_output("waiting for").unwrap();
    let _router = machine.spawn(DEVELOPER, "net64 router");
    echo.wait_for_output("echoing").unwrap();
}

#[test]
fn a_named_user_may_attach_and_nothing_more() {
    let Some(machine) = Machine::new() else { return };
    let _router = machine.sudo_router(&format!("--allow-user {STRANGER}"));
    let echo = machine.spawn(STRANGER, "net64 echo");
    echo.wait_for_output("echoing").unwrap();
    machine.assert_echoes_and_shows(&echo);
    assert_fails_saying(&machine.spawn(STRANGER, "net64 status"), &["sudo"]);
    assert_fails_saying(&machine.spawn(STRANGER + 1, "net64 echo"), &[&format!("--allow-user {}", STRANGER + 1)]);
}

#[test]
fn a_default_folder_that_another_user_made_is_not_trusted() {
    let Some(machine) = Machine::new() else { return };
    let flags = format!("--control /tmp/net64-{DEVELOPER}/control --allow-user {DEVELOPER}");
    let squatter = machine.spawn(STRANGER, &format!("net64 router {flags}"));
    squatter.wait_for_output("serving").unwrap();
    machine.spawn(DEVELOPER, "net64 echo").wait_for_output("waiting for").unwrap();
    assert_fails_saying(&machine.spawn(DEVELOPER, "net64 router"), &["belongs to another user"]);
}

mod readme {
    include!("../../../node/examples/echo.rs");

    pub fn run() -> Result<(), Error> {
        main()
    }
}

/// The test starts a copy of itself to be the example's process.
#[test]
fn the_readme_shows_the_echo_example_and_it_serves() {
    const ROLE: &str = "NET64_TEST_BE_THE_EXAMPLE";
    if std::env::var_os(ROLE).is_some() {
        return readme::run().unwrap();
    }
    assert!(include_str!("../../../README.md").contains(include_str!("../../../node/examples/echo.rs")));
    let Some(machine) = Machine::new() else { return };
    machine.install(&std::env::current_exe().unwrap(), "tests");
    let mut example = machine.command(DEVELOPER, "tests the_readme_shows_the_echo_example");
    example.env(ROLE, "1");
    let example = Process::spawn(example).unwrap();
    let _router = machine.sudo_router("");
    let is_attached = || succeed(&mut machine.command(0, "net64 status")).contains("1 of 8").then_some(());
    net64_testbed::wait_until("the example to attach", is_attached).unwrap();
    machine.assert_echoes_and_shows(&example);
}
