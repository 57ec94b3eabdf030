//! The example, run as two freshly executed processes that share nothing but a name.

use std::env;
use std::process::{Child, Command, Stdio};

use shm_ring::{Error, Segment};

use crate::kit::Name;

// Compiled in, because Cargo builds no example when it is asked for one test.
#[allow(dead_code, reason = "this program has its own `main`")]
#[path = "../../examples/buffers.rs"]
mod buffers;

/// The environment variable that makes a copy of this program run the example. It holds the example's arguments.
const ARGUMENTS: &str = "SHM_RING_EXAMPLE_ARGUMENTS";

struct Process(Child);

impl Process {
    fn start(role: &str, name: &Name) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "example::unrelated_processes_pass_buffers_by_name", "--nocapture"]);
        Self(command.env(ARGUMENTS, format!("{role} {}", name.0)).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn assert_succeeds_with(&mut self, report: &str) {
        let output = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success() && output.contains(report), "{output}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn unrelated_processes_pass_buffers_by_name() {
    if let Ok(arguments) = env::var(ARGUMENTS) {
        // This process is one of the two copies that the test starts below.
        let arguments: Vec<String> = arguments.split(' ').map(String::from).collect();
        buffers::run(&arguments).unwrap();
        return;
    }

    let name = Name::unique();
    let mut receiver = Process::start("receive", &name);
    let mut sender = Process::start("send", &name);
    sender.assert_succeeds_with("sent 10000 buffers");
    receiver.assert_succeeds_with("received 10000 buffers intact");
    assert!(matches!(Segment::open(&name.0), Err(Error::NotFound { .. })));
}
