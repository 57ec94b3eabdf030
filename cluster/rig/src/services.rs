//! The servers of the distribution's packages, on the switch.

use std::path::{Path, PathBuf};
use std::process::Command;

use net64_testbed::{Process, wait_until};
use rustix::process::Signal;

use crate::{Lan, NOBODY, SWITCH, as_nobody, output};

/// An etcd server, which is killed when this is dropped. The next one that is started finds its data.
pub struct Etcd<'a> {
    _process: Process,
    lan: &'a Lan,
    /// The flags with which `etcdctl` reaches this server.
    pub client_flags: String,
}

impl<'a> Etcd<'a> {
    pub fn start(lan: &'a Lan) -> Self {
        Self::start_with(lan, "http", "", "")
    }

    /// Starts a server with more flags, for itself and for `etcdctl`. Paths in them are relative to [`Lan::path`].
    pub fn start_with(lan: &'a Lan, scheme: &str, flags: &str, client_flags: &str) -> Self {
        let url = format!("{scheme}://{SWITCH}:2379");
        let mut command = lan.command("etcd");
        command
            .args(["--data-dir=etcd", "--heartbeat-interval=20", "--election-timeout=200"])
            .args(flags.split_whitespace());
        command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]).current_dir(lan.path(""));
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        let process = Process::spawn(command).unwrap();
        process.wait_for_output("ready to serve client requests").unwrap();
        Self { _process: process, lan, client_flags: format!("--endpoints={url} {client_flags}") }
    }

    /// Runs `etcdctl`.
    #[track_caller]
    pub fn ctl(&self, words: &str) -> String {
        let mut command = self.lan.command("etcdctl");
        command.args(self.client_flags.split_whitespace()).args(words.split_whitespace());
        output(command.arg("--command-timeout=60s").env("ETCDCTL_API", "3").current_dir(self.lan.path("")))
    }
}

/// A PostgreSQL server, which stops as in a crash when this is dropped. The next one that is started finds its data.
pub struct Postgres<'a> {
    process: Process,
    lan: &'a Lan,
}

/// Returns the folder of PostgreSQL's programs, which Debian keeps off the `PATH`.
fn postgres_programs() -> PathBuf {
    let debian =
        Path::new("/usr/lib/postgresql").read_dir().into_iter().flatten().flatten().map(|it| it.path().join("bin"));
    let path = std::env::var_os("PATH").unwrap_or_default();
    debian
        .chain(std::env::split_paths(&path))
        .find(|folder| folder.join("initdb").exists())
        .expect("PostgreSQL is installed")
}

impl<'a> Postgres<'a> {
    pub const URL: &'static str = "postgresql://world@192.0.2.100/postgres";

    pub fn start(lan: &'a Lan) -> Self {
        let data = lan.path("postgres");
        let programs = postgres_programs();
        if std::fs::create_dir(&data).is_ok() {
            std::os::unix::fs::chown(&data, Some(NOBODY), Some(NOBODY)).unwrap();
            let flags = ["--username=world", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8"];
            output(as_nobody(&lan.switch, &programs, "initdb").args(flags).arg(&data));
            std::fs::write(data.join("pg_hba.conf"), "host all all 192.0.2.0/24 trust\n").unwrap();
        }

        let mut command = as_nobody(&lan.switch, &programs, "postgres");
        command.arg("-D").arg(&data).args(["-h", SWITCH, "--unix_socket_directories=", "--shared_buffers=8MB"]);
        command.arg("--dynamic_shared_memory_type=mmap");
        let this = Self { process: Process::spawn(command).unwrap(), lan };
        wait_until("PostgreSQL", || this.psql("SELECT 1").output().unwrap().status.success().then_some(())).unwrap();
        this
    }

    fn psql(&self, statements: &str) -> Command {
        let mut command = self.lan.command(postgres_programs().join("psql"));
        command.args(["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--command", statements, Self::URL]);
        command.env("PGOPTIONS", "--search_path=net64_world");
        command
    }

    #[track_caller]
    pub fn query(&self, statements: &str) -> String {
        output(&mut self.psql(statements)).trim().to_owned()
    }
}

impl Drop for Postgres<'_> {
    /// Sends SIGQUIT. Unlike SIGKILL, that ends the server's children and frees its shared memory.
    fn drop(&mut self) {
        self.process.signal(Signal::QUIT);
        _ = self.process.wait_for_exit();
    }
}
