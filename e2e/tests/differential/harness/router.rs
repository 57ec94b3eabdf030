//! The router of one run of a scenario.

use std::path::PathBuf;

use net64_e2e::freeze;
use net64_node::Builder;
use net64_router::status::Status;
use net64_testbed::Process;
use rustix::process::Signal;

use super::{Lab, PORT};

pub struct Router {
    control: PathBuf,
    process: Process,
}

impl Router {
    /// Starts a router for the lab's kind of server, and checks that it has the right backend. Returns `None` for the
    /// kernel socket. Whatever `flags` leave out has its default.
    pub fn start(lab: &Lab, flags: &str) -> Option<Self> {
        let backend = lab.kind.backend(lab)?;
        let choice = if lab.kind.has_fast_path() { "xdp" } else { &backend };
        let iface = lab.iface();
        let loops = lab.queues();
        let line = format!("router --port {PORT} --iface {iface} --backend {choice} --loops {loops} {flags}");
        let process = Process::spawn(lab.sandbox.net64(line.split_whitespace())).unwrap();
        process.wait_for_output("serving").unwrap();

        let router = Self { control: lab.sandbox.control.clone(), process };
        let status = router.status();
        assert_eq!(status.backend.to_string(), backend, "{}", status.backend_reason);
        Some(router)
    }

    /// Returns a builder for a node of this router.
    pub fn node(&self) -> Builder {
        net64_node::Node::builder().control(&self.control)
    }

    /// Does something while the router stands still.
    pub fn while_frozen(&self, action: &mut dyn FnMut()) {
        freeze(&self.process);
        action();
        self.process.signal(Signal::CONT);
    }

    pub fn status(&self) -> Status {
        Status::fetch(Some(&self.control)).unwrap()
    }
}
