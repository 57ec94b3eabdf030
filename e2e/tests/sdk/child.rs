//! Nodes that run in a child process, which is this test program started with one of its ignored tests.

use std::{env, thread};

use net64_e2e::{Sandbox, TEST_TIMEOUT};
use net64_node::Node;
use net64_testbed::Process;

/// Runs one of this program's ignored tests on the server's host, where [`role`] returns `role`.
pub fn spawn_test(sandbox: &Sandbox, test: &str, role: &str) -> Process {
    let mut command = sandbox.server_command(env::current_exe().unwrap());
    command.args(["--ignored", "--exact", test, "--nocapture"]).env("ROLE", role);
    Process::spawn(command).unwrap()
}

/// Returns what [`spawn_test`] told this process to be, or `None` if something else started it.
pub fn role() -> Option<String> {
    env::var("ROLE").ok()
}

/// Starts a node in the default pool that never reads its inbox.
pub fn idle_node(sandbox: &Sandbox, name: &str) -> Process {
    let process = spawn_test(sandbox, "child::run_as_an_idle_node", name);
    process.wait_for_output("attached").unwrap();
    process
}

#[test]
#[ignore = "other tests start it as a process"]
fn run_as_an_idle_node() {
    let Some(name) = role() else { return };
    let _node = Node::builder().name(name).attach().unwrap();
    println!("attached");
    thread::sleep(2 * TEST_TIMEOUT);
}
