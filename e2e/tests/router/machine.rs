//! A host with its own `/run`, `/tmp`, `/var/lib` and network, and several users.

use std::process::Command;

use net64_e2e::{programs, succeed};
use net64_testbed::{Namespace, Process, privileged};

pub const DEVELOPER: u32 = 41_000;
pub const OTHER_USER: u32 = 42_000;

pub struct Machine {
    /// The process that holds the namespaces open.
    pub init: Process,
}

impl Machine {
    /// Makes a machine with `net64` installed, or returns `None` if the test is to be skipped.
    pub fn new() -> Option<Self> {
        if !privileged("private mounts, and other users") {
            return None;
        }
        let mut init = Namespace::new().unwrap().command("unshare");
        let script = "mount -t tmpfs none /run && mount -t tmpfs none /tmp && mount -t tmpfs -o mode=755 none /var/lib \
                      && echo ready && exec sleep 600";
        init.args(["--mount", "sh", "-c", script]);
        let machine = Self { init: Process::spawn(init).unwrap() };
        machine.init.wait_for_output("ready").unwrap();
        machine.install(programs::net64().as_ref(), "net64");
        Some(machine)
    }

    /// Copies a program into the machine, because the build folder may be hidden or closed to other users.
    pub fn install(&self, program: &std::path::Path, name: &str) {
        succeed(Command::new("install").arg(program).arg(format!("/proc/{}/root/run/{name}.bin", self.init.pid())));
    }

    /// Prepares a command that runs as `user`. `line` is an installed program and its arguments.
    pub fn command(&self, user: u32, line: &str) -> Command {
        let mut command = Command::new("nsenter");
        let id = user.to_string();
        let (program, args) = line.split_once(' ').unwrap();
        command.args(["--target", &self.init.pid().to_string(), "--mount", "--net", "setpriv", "--pdeathsig", "keep"]);
        command.args(["--clear-groups", "--reuid", &id, "--regid", &id, &format!("/run/{program}.bin")]);
        command.args(args.split(' ')).env_remove("NET64_CONTROL").env_remove("SUDO_UID");
        command.env("HOME", "/var/lib/home").env_remove("XDG_STATE_HOME").env_remove("STATE_DIRECTORY");
        command
    }

    /// Runs shell commands as root, all of which must succeed, and returns their output.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let target = self.init.pid().to_string();
        succeed(Command::new("nsenter").args(["--target", &target, "--mount", "--net", "sh", "-ec", script]))
    }

    pub fn spawn(&self, user: u32, line: &str) -> Process {
        Process::spawn(self.command(user, line)).unwrap()
    }

    /// Starts a router as `sudo` would for the developer.
    pub fn sudo_router(&self, flags: &str) -> Process {
        let mut command = self.command(0, format!("net64 router {flags}").trim());
        command.env("SUDO_UID", DEVELOPER.to_string());
        let router = Process::spawn(command).unwrap();
        router.wait_for_output("serving").unwrap();
        router
    }

    /// Checks that the default port echoes, and that `net64 status` shows this node.
    pub fn assert_echoes_and_shows(&self, node: &Process) {
        succeed(&mut self.command(OTHER_USER, "net64 load --clients 2 --rate 100 --duration 0.1s --linger 60s"));
        assert!(succeed(&mut self.command(DEVELOPER, "net64 status")).contains(&node.pid().to_string()));
    }
}
