//! Nodes of users who are only allowed to attach try to read, forge, block and take what is not theirs.

mod admission;
mod backlogs;
mod hoarding;
mod memory;
mod sharing;
mod stalling;
mod starving;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use net64_e2e::{Client, Sandbox, Setup, TestRouter, programs, succeed};
use net64_router::status::Node;
use net64_testbed::{Process, free_udp_port, privileged};

/// The hostile user.
const MALLORY: u32 = 46_001;
/// Another user who is only allowed to attach.
const ALICE: u32 = 46_002;
const TRUSTED: u32 = 46_003;

/// A router that admits all three users, and has three ports besides its first.
struct Host {
    router: TestRouter,
    ports: [u16; 3],
    /// The router's flags, for the router that follows it.
    flags: String,
}

impl Host {
    /// Starts a router with more flags, in which `{0}` to `{2}` stand for its ports. Returns `None` if the test cannot
    /// start other users' processes.
    fn start(setup: Setup, flags: &str) -> Option<Self> {
        let sandbox = privileged("other users").then(|| Sandbox::new(setup.network()))?;
        sandbox.shared_net64();
        succeed(Command::new("install").arg(programs::hostile_node()).arg(sandbox.path("hostile")));

        let ports = [(); 3].map(|()| free_udp_port());
        let common = format!("--allow-user {MALLORY},{ALICE} --trust-user {TRUSTED} --node-frames 256");
        let mut flags = setup.flags(&format!("{common} --port {{0}},{{1}},{{2}} {flags}"));
        for (number, port) in ports.iter().enumerate() {
            flags = flags.replace(&format!("{{{number}}}"), &port.to_string());
        }
        Some(Self { router: sandbox.start_router(&flags), ports, flags })
    }

    fn spawn_as(&self, user: u32, program: PathBuf, arguments: &str) -> Process {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).env("NET64_CONTROL", &self.router.control).uid(user).gid(user);
        Process::spawn(command).unwrap()
    }

    /// Starts `net64 echo`, and does not wait for it.
    fn spawn_echo(&self, user: u32, flags: &str) -> Process {
        self.spawn_as(user, self.router.shared_net64(), &format!("echo {flags}"))
    }

    #[track_caller]
    fn echo(&self, user: u32, flags: &str) -> Process {
        let echo = self.spawn_echo(user, flags);
        echo.wait_for_output("echoing").unwrap();
        echo
    }

    /// Starts a hostile node that owns a port, and opens a client of it.
    #[track_caller]
    fn hostile(&self, user: u32, port: u16) -> HostileNode {
        let process = self.spawn_as(user, self.router.path("hostile"), &port.to_string());
        process.wait_for_output("attached").unwrap();
        HostileNode { process, client: self.router.client_of_port(port) }
    }

    /// Returns the status of the node that is this process, if it is attached.
    fn node(&self, process: &Process) -> Option<Node> {
        self.router.status().nodes.into_iter().find(|node| node.pid == process.pid())
    }
}

/// A process of `net64-hostile-node`, whose documentation lists its orders.
struct HostileNode {
    process: Process,
    client: Client,
}

impl HostileNode {
    /// Gives the node an order, and returns its answer.
    #[track_caller]
    fn ask(&self, order: &str) -> String {
        self.client.send(order.as_bytes());
        String::from_utf8(self.client.recv()).unwrap()
    }

    /// Returns whether these bytes are anywhere in the memory that the node has from the router.
    #[track_caller]
    fn finds(&self, bytes: &[u8]) -> bool {
        self.ask(&format!("find {}", hex::encode(bytes))).parse().unwrap()
    }
}
