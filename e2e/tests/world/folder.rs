//! The folder in which a test runs a world.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use net64_e2e::programs;
use net64_router::status::Status;
use net64_testbed::{Process, free_udp_port};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

/// A temporary folder for the files of one world, and a port for its router.
pub struct WorldFolder {
    directory: TempDir,
    pub port: u16,
}

impl WorldFolder {
    pub fn new() -> Self {
        Self { directory: TempDir::new().unwrap(), port: free_udp_port() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>, words: &str) -> Command {
        let mut command = Command::new(program);
        command.args(words.split_whitespace()).current_dir(&self.directory).process_group(0);
        command.env("NET64_CONTROL", self.path("control")).env_remove("SUDO_UID").env_remove("NET64_WORLD");
        command
    }

    /// Starts a `net64-world` command.
    pub fn spawn(&self, words: &str) -> Process {
        Process::spawn(self.command(programs::world(), words)).unwrap()
    }

    /// Starts the world, and waits until its store is attached.
    pub fn serve(&self, flags: &str) -> Process {
        self.serve_with(flags, "--stall-timeout 5s")
    }

    /// Starts the world with these flags for its router too, and waits until its store is attached.
    pub fn serve_with(&self, flags: &str, router_flags: &str) -> Process {
        let world = self.spawn(&format!("serve {flags} -- --port {} --metrics 127.0.0.1:0 {router_flags}", self.port));
        world.wait_for_output("(world-store").unwrap();
        world
    }

    pub fn bots(&self, words: &str) -> Process {
        self.spawn(&format!("bots {words} --server 127.0.0.1:{}", self.port))
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("world-data/world.db")).unwrap()
    }

    /// Runs a query that gives one number on the world's database.
    pub fn query_number(&self, query: &str) -> i64 {
        self.database().query_row(query, [], |row| row.get(0)).unwrap()
    }

    pub fn status(&self) -> Status {
        Status::fetch(Some(&self.path("control"))).unwrap()
    }

    /// Returns the ids of the processes that `serve` has started: the router's, and then each node's.
    pub fn pids(&self) -> Vec<u32> {
        let Ok(status) = Status::fetch(Some(&self.path("control"))) else { return Vec::new() };
        [status.pid].into_iter().chain(status.nodes.iter().map(|node| node.pid)).collect()
    }

    pub fn signal_node(&self, name: &str, signal: Signal) {
        let node = self.status().nodes.into_iter().find(|node| node.name == name).unwrap();
        rustix::process::kill_process(Pid::from_raw(node.pid as i32).unwrap(), signal).unwrap();
    }

    /// Whether the router answers a probe with 200.
    pub fn answers(&self, probe: &str) -> bool {
        let mut stream = TcpStream::connect(self.status().metrics.unwrap()).unwrap();
        stream.write_all(format!("GET {probe} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response.starts_with("HTTP/1.1 200")
    }

    pub fn is_ready(&self) -> bool {
        self.answers("/ready")
    }
}
