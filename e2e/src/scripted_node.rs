//! A node in a process of its own, which says who it is and misbehaves on command, and how a client talks to it.

use std::process::Command;
use std::time::{Duration, Instant};

use net64_testbed::{Process, wait_until};

use crate::{Client, Sandbox, TEST_TIMEOUT, programs};

/// A node process that accepts every session, and replies to each packet with an [`Answer`].
pub struct ScriptedNode {
    /// The node's process.
    pub process: Process,
    /// A random number that identifies the node. Unlike a pid, it is the same from every namespace.
    pub id: u64,
}

impl ScriptedNode {
    /// Starts a node in the pool of a port.
    pub fn in_pool(sandbox: &Sandbox, port: u16) -> Self {
        Self::start(sandbox, "pool", port)
    }

    /// Starts a node that owns a port.
    pub fn owning(sandbox: &Sandbox, port: u16) -> Self {
        Self::start(sandbox, "port", port)
    }

    /// Spawns a command that runs [`programs::scripted_node`], and waits until the node is attached.
    pub fn spawn(command: Command) -> Self {
        let process = Process::spawn(command).unwrap();
        process.wait_for_output("attached as").unwrap();
        let read_id = || process.output().split_once("attached as ")?.1.split_once('.')?.0.parse().ok();
        let id = wait_until("the node's id", read_id).unwrap();
        Self { process, id }
    }

    fn start(sandbox: &Sandbox, claim: &str, port: u16) -> Self {
        let mut command = Command::new(programs::scripted_node());
        command.args([claim, &port.to_string()]).env("NET64_CONTROL", &sandbox.control);
        Self::spawn(command)
    }
}

/// A way in which a [`ScriptedNode`] can misbehave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The node stops reading, and keeps the frames that it holds.
    Leak,
    /// The node writes random bytes over all the memory that it shares with the router.
    Scribble,
}

impl Fault {
    /// Returns the payload that causes the fault. It names the node, because its session may have passed to another.
    pub fn command_for(self, node: u64) -> Vec<u8> {
        format!("{self:?} {node}").into()
    }
}

/// What a [`ScriptedNode`] says of itself and of the client that asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The node's [`ScriptedNode::id`].
    pub node: u64,
    /// The bits of the client's session.
    pub session: u64,
    /// Whether the node inherited the session from another.
    pub inherited: bool,
}

impl Answer {
    /// Returns the reply to a request: the answer as three words, and then the request.
    pub fn reply_to(self, request: &[u8]) -> Vec<u8> {
        let words = [self.node, self.session, self.inherited.into()];
        [bytemuck::cast_slice(&words), request].concat()
    }
}

impl Client {
    /// Asks a [`ScriptedNode`] once, so that a lost packet is a failure.
    #[track_caller]
    pub fn ask(&self) -> Answer {
        self.recv_answer(self.send_question(), TEST_TIMEOUT).expect("no answer")
    }

    /// Asks a [`ScriptedNode`] again and again, until there is an answer.
    pub fn ask_until_answered(&self) -> Answer {
        wait_until("an answer", || self.recv_answer(self.send_question(), Duration::from_millis(100))).unwrap()
    }

    /// Sends a random number, and returns it.
    pub(crate) fn send_question(&self) -> u64 {
        let question = fastrand::u64(..);
        // A send can fail only to report that an earlier packet was refused.
        if self.0.send(&question.to_ne_bytes()).is_err() {
            _ = self.0.send(&question.to_ne_bytes());
        }
        question
    }

    /// Waits for the answer to one question, and skips the answers to others.
    pub(crate) fn recv_answer(&self, question: u64, timeout: Duration) -> Option<Answer> {
        let deadline = Instant::now() + timeout;
        let mut reply = [0_u64; 4];
        loop {
            self.0.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
            // While no router has the port, the kernel refuses packets, and a receive fails.
            let received = self.0.recv(bytemuck::bytes_of_mut(&mut reply));
            let [node, session, inherited, answered] = reply;
            if received.is_ok() && answered == question {
                return Some(Answer { node, session, inherited: inherited == 1 });
            }
        }
    }
}
