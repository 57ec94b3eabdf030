//! A PostgreSQL server of a test's own, which listens only on a Unix socket in a temporary folder.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use net64_testbed::{Process, wait_until};
use postgres::{Client, NoTls};
use rustix::process::Signal;
use tempfile::TempDir;

/// The user and group that the server runs as if the test is root, which PostgreSQL refuses to be.
const NOBODY: u32 = 65_534;

pub struct PostgresServer {
    process: Process,
    folder: TempDir,
}

impl PostgresServer {
    /// Starts a server whose database has what the SQL in `dump` creates.
    pub fn restore(dump: &str) -> Self {
        let folder = TempDir::new().unwrap();
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }

        let mut initdb = command("initdb", folder.path());
        initdb.args(["--username=world", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8"]);
        let initdb = Process::spawn(initdb).unwrap();
        assert!(initdb.wait_for_exit().unwrap().success());

        let mut postgres = command("postgres", folder.path());
        postgres.arg("-k").arg(folder.path());
        postgres.args([
            "--listen_addresses=",
            "--fsync=off",
            "--shared_buffers=8MB",
            "--dynamic_shared_memory_type=mmap",
        ]);
        let server = Self { process: Process::spawn(postgres).unwrap(), folder };

        let mut client = wait_until("PostgreSQL", || Client::connect(&server.url(), NoTls).ok()).unwrap();
        client.batch_execute(dump).unwrap();
        server
    }

    pub fn url(&self) -> String {
        format!("host={} port=5432 user=world dbname=postgres", self.folder.path().display())
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        // Unlike SIGKILL, this takes the server's children and its shared memory with it.
        self.process.signal(Signal::QUIT);
        _ = self.process.wait_for_exit();
    }
}

/// Returns a command for one of PostgreSQL's programs, which keeps its data in `folder`.
fn command(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program_folder().join(program));
    command.arg("-D").arg(folder.join("data")).current_dir(folder).env_remove("PGPORT");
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
