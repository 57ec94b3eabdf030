//! A PostgreSQL server of a test's own, which listens only on loopback and on a Unix socket in a temporary folder.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use net64_testbed::Process;
use postgres::{Client, NoTls};
use rustix::process::Signal;
use tempfile::TempDir;

/// The user and group that the server runs as if the test is root, which PostgreSQL refuses to be.
const NOBODY: u32 = 65_534;

pub struct PostgresServer {
    pub port: u16,
    process: Process,
    folder: TempDir,
}

impl PostgresServer {
    /// Starts a server with an empty database, which lets anybody in.
    pub fn start() -> Self {
        let folder = TempDir::new().unwrap();
        give_to_server(folder.path());

        let mut initdb = command("initdb", folder.path());
        initdb.args(["--username=world", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8"]);
        let initdb = Process::spawn(initdb).unwrap();
        assert!(initdb.wait_for_exit().unwrap().success());

        // Another test may take the port first.
        for _ in 0..5 {
            let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
            let mut postgres = command("postgres", folder.path());
            postgres.arg("-k").arg(folder.path()).args(["-h", "127.0.0.1", "-p", &port.to_string()]);
            postgres.args(["--fsync=off", "--shared_buffers=8MB", "--dynamic_shared_memory_type=mmap"]);
            let process = Process::spawn(postgres).unwrap();
            if process.wait_for_output("ready to accept connections").is_ok() {
                return Self { port, process, folder };
            }
        }
        panic!("PostgreSQL does not start");
    }

    /// Returns the connection string for the server's Unix socket.
    pub fn url(&self) -> String {
        format!("host={} port={} user=world dbname=postgres", self.folder.path().display(), self.port)
    }

    /// Returns the connection string for a port of loopback that leads to a server.
    pub fn url_at(port: u16) -> String {
        format!("host=127.0.0.1 port={port} user=world dbname=postgres")
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.url(), NoTls).unwrap()
    }

    /// Runs a query that gives one number.
    pub fn count(&self, query: &str) -> i64 {
        self.client().query_one(query, &[]).unwrap().get(0)
    }

    /// Writes a file in the server's data folder, which only the server can read.
    pub fn write_file(&self, name: &str, text: &str) {
        let path = self.folder.path().join("data").join(name);
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        give_to_server(&path);
    }

    /// Returns a command for `psql` that prints only the values of a result.
    pub fn psql() -> Command {
        let mut psql = Command::new(program_folder().join("psql"));
        psql.args(["--no-psqlrc", "--tuples-only", "--no-align"]);
        psql
    }

    pub fn stop(&self) {
        // Unlike SIGKILL, this takes the server's children and its shared memory with it.
        self.process.signal(Signal::QUIT);
        _ = self.process.wait_for_exit();
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        self.stop();
    }
}

fn give_to_server(path: &Path) {
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

/// Returns a command for one of PostgreSQL's programs, which keeps its data in `folder`.
fn command(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program_folder().join(program));
    command.arg("-D").arg(folder.join("data")).current_dir(folder);
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

/// Finds PostgreSQL's programs, which Debian keeps off the `PATH`.
fn program_folder() -> PathBuf {
    let versions = Path::new("/usr/lib/postgresql").read_dir().into_iter().flatten().flatten();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders = versions.map(|version| version.path().join("bin")).chain(std::env::split_paths(&path));
    folders.find(|folder| folder.join("initdb").exists()).expect("PostgreSQL is installed")
}
