//! The folder in which a test runs a world.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use net64_e2e::programs;
use net64_testbed::{Process, free_udp_port};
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
        let world = self.spawn(&format!("serve {flags} -- --port {} --stall-timeout 5s", self.port));
        world.wait_for_output("(world-store").unwrap();
        world
    }

    pub fn bots(&self, words: &str) -> Process {
        self.spawn(&format!("bots {words} --server 127.0.0.1:{}", self.port))
    }

    /// Runs a query that gives one number on the world's database.
    pub fn query_number(&self, query: &str) -> i64 {
        let database = rusqlite::Connection::open(self.path("world-data/world.db")).unwrap();
        database.query_row(query, [], |row| row.get(0)).unwrap()
    }

    /// Returns the ids of the processes that `serve` has started: the router's, and then each node's.
    pub fn pids(&self) -> Vec<i32> {
        let output = self.command(programs::net64(), "status --json").output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        text.lines()
            .filter_map(|line| line.trim().strip_prefix("\"pid\": ")?.trim_end_matches(',').parse().ok())
            .collect()
    }
}
