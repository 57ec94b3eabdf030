//! Building the test programs, and running programs under `net64 exec`.

use std::path::{Path, PathBuf};
use std::process::Command;

use net64_e2e::{Sandbox, Setup, TestRouter, programs, succeed};
use net64_router::status::{Port, PortState, Status};
use net64_testbed::Process;

/// The router's flags, besides its first port.
pub const FLAGS: &str = "--port 7778-7780 --max-nodes 6 --node-frames 2048 --max-sessions 4096 --stall-timeout 500ms";

/// Returns the path of a file in `programs/`.
pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/exec/programs").join(name)
}

/// Compiles one of the C programs into a sandbox, with the checks that distributions use, and returns its path.
pub fn compile(sandbox: &Sandbox, name: &str, flags: &[&str]) -> String {
    let program = sandbox.path(name);
    let mut cc = Command::new("cc");
    cc.args(["-O1", "-D_FORTIFY_SOURCE=2", "-Wall", "-Wextra", "-Werror", "-pthread"]).args(flags);
    succeed(cc.arg(source(&format!("{name}.c"))).arg("-o").arg(&program));
    program.into_os_string().into_string().unwrap()
}

/// Starts a router on XDP, or returns `None` if this process may not.
pub fn xdp_router() -> Option<TestRouter> {
    Setup::Xdp.can_run().then(|| TestRouter::start(Setup::Xdp, FLAGS))
}

/// Prepares a command that runs under `net64 exec` on the server's host.
pub fn exec(sandbox: &Sandbox, words: &[&str]) -> Command {
    let mut command = sandbox.server_command(programs::net64());
    command.args(["exec", "--"]).args(words);
    command
}

/// Starts a server, and waits until it says that it is listening.
pub fn start(command: Command) -> Process {
    let server = Process::spawn(command).unwrap();
    server.wait_for_output("listening").unwrap();
    server
}

pub fn port_of(status: &Status, number: u16) -> Option<&Port> {
    status.by_port.iter().find(|port| port.port == number)
}

/// Waits until a port is in a state.
#[track_caller]
pub fn wait_for_port(router: &TestRouter, number: u16, state: PortState) -> Status {
    let is_in_state = |status: &Status| port_of(status, number).is_some_and(|port| port.state == state);
    router.wait_for(&format!("port {number} to be {state}"), is_in_state)
}

/// Waits until so many more packets have gone by XDP in each direction.
#[track_caller]
pub fn wait_for_xdp(router: &TestRouter, packets: u64) {
    let before = router.status().packets;
    router.wait_for("packets by XDP", |Status { packets: now, .. }| {
        now.received_by.xdp >= before.received_by.xdp + packets && now.sent_by.xdp >= before.sent_by.xdp + packets
    });
}
