//! A running router under test.

use std::mem;
use std::ops::Deref;

use net64_node::{Inbox, Outbox, Session};
use net64_router::status::Status;
use net64_testbed::{Process, wait_until};
use rustix::process::Signal;

use crate::{Client, Sandbox, Setup, events, kill, open_session};

/// A `net64 router` process that is serving. It also has the methods of its [`Sandbox`].
pub struct TestRouter {
    /// The router's process.
    pub process: Process,
    /// Where the router runs.
    pub sandbox: Sandbox,
}

impl Deref for TestRouter {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl TestRouter {
    /// Starts a router in a new sandbox, and checks that it has the backend that the setup names.
    pub fn start(setup: Setup, flags: &str) -> Self {
        let router = Sandbox::new(setup.network()).start_router(&setup.flags(flags));
        assert_eq!(router.status().backend, setup.backend());
        router
    }

    /// Kills the router if it is running, and starts another with these flags.
    pub fn crash_and_restart(&mut self, flags: &str) {
        kill(&self.process);
        self.process = self.spawn_router(flags);
        self.process.wait_for_output("serving").unwrap();
    }

    /// Stops the router cleanly, which ends every session, and starts another with these flags.
    pub fn exit_and_restart(&mut self, flags: &str) {
        self.process.signal(Signal::TERM);
        assert!(self.process.wait_for_exit().unwrap().success());
        self.crash_and_restart(flags);
    }

    /// Has a router with these flags take over, and waits for the old one to end.
    pub fn take_over(&mut self, flags: &str) {
        let new = self.spawn_router(&format!("--takeover {flags}"));
        new.wait_for_output("serving").unwrap();
        let old = mem::replace(&mut self.process, new);
        assert!(old.wait_for_exit().unwrap().success());
    }

    /// Fetches the router's status, and checks that it accounts for every frame.
    pub fn status(&self) -> Status {
        let status = Status::fetch(Some(&self.control)).unwrap();
        let frames = &status.frames;
        assert_eq!(frames.free + frames.with_kernel + frames.with_nodes, frames.total, "{frames:?}");
        status
    }

    /// Waits until the router's status meets a condition, and returns that status.
    #[track_caller]
    pub fn wait_for(&self, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        self.poll(what, || {
            let status = self.status();
            holds(&status).then_some(status)
        })
    }

    /// Starts `net64 echo` with these flags, and waits until it is attached.
    pub fn echo(&self, flags: &str) -> Process {
        let mut command = self.net64(["echo"]);
        command.args(flags.split_whitespace());
        let echo = Process::spawn(command).unwrap();
        echo.wait_for_output("echoing on port").unwrap();
        echo
    }

    /// Attaches a node in this process to the default pool.
    pub fn attach(&self) -> (Inbox, Outbox) {
        self.node().attach().unwrap()
    }

    /// Waits until the client's echoes come back, and stay off the companion socket.
    #[track_caller]
    pub fn assert_echoes_by_xdp(&self, client: &Client) {
        let packets_by_socket = || {
            let packets = self.status().packets;
            packets.received_by.socket + packets.sent_by.socket
        };
        self.poll("twenty echoes in a row by XDP", || {
            let before = packets_by_socket();
            let all_came_back = (0..20).all(|_| client.try_echo());
            (all_came_back && packets_by_socket() == before).then_some(())
        });
    }

    /// Has a node of this process accept the client, and echoes for it until a packet has gone by XDP each way.
    #[track_caller]
    pub fn open_on_xdp(&self, client: &Client, inbox: &mut Inbox, out: &mut Outbox) -> Session {
        let session = open_session(client, inbox, b"hello");
        out.accept(session).unwrap();
        self.poll("an echo by XDP", || {
            let before = self.status().packets;
            client.send(b"again");
            events(inbox, 1);
            out.send(session, b"again").unwrap();
            out.flush();
            client.recv();
            let after = self.status().packets;
            (after.received_by.xdp > before.received_by.xdp && after.sent_by.xdp > before.sent_by.xdp).then_some(())
        });
        session
    }

    /// Sends a burst, in steps small enough for any socket buffer, and waits until the router has received it all.
    pub fn deliver(&self, client: &Client, packets: u64) {
        let before = self.status().packets.received;
        for sent in 1..=packets {
            client.send(b"burst");
            if sent % 100 == 0 || sent == packets {
                self.wait_for("a burst to arrive", |status| status.packets.received >= before + sent);
            }
        }
    }

    /// Calls `poll` until it gives a value. If it never does, the panic shows the router's status.
    #[track_caller]
    fn poll<T>(&self, what: &str, poll: impl FnMut() -> Option<T>) -> T {
        match wait_until(what, poll) {
            Ok(value) => value,
            Err(error) => panic!("{error}: {:#?}", self.status()),
        }
    }
}

/// Returns each reason for which the router has dropped anything, with its count.
pub fn drops(status: &Status) -> Vec<(&str, u64)> {
    status.drops.iter().filter(|&(_, &count)| count > 0).map(|(reason, &count)| (reason.as_str(), count)).collect()
}
