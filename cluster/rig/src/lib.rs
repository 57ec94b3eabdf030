//! Hosts on a switch, each a network namespace. etcd, PostgreSQL and the clients live on the switch itself.
//!
//! **Internal.** It is for tests and benchmarks, and panics when something goes wrong.

mod host;
mod services;

use std::fs::Permissions;
use std::net::UdpSocket;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use host::{Host, PORT};
use net64_testbed::Namespace;
pub use services::{Etcd, Postgres};
use tempfile::TempDir;

/// The switch's own address. Host N is at 192.0.2.N. No namespace has a route beyond that network.
pub const SWITCH: &str = "192.0.2.100";

/// The user and the group of the processes that need no privileges.
const NOBODY: u32 = 65534;

/// A switch in a network namespace, and a folder for the files of all that runs on it.
pub struct Lan {
    switch: Namespace,
    folder: TempDir,
    programs: PathBuf,
}

impl Lan {
    /// Makes a switch with no hosts. `programs` is the folder of `net64` and `net64-cluster`.
    pub fn new(programs: &Path) -> Self {
        assert!(programs.join("net64").exists(), "there is no `net64` in {}", programs.display());
        let switch = Namespace::new().unwrap();
        let folder = TempDir::new().unwrap();
        std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        ip(&switch, "link add switch address 02:00:00:00:64:64 up type bridge");
        ip(&switch, &format!("address add {SWITCH}/24 dev switch"));
        Self { switch, folder, programs: programs.canonicalize().unwrap() }
    }

    /// Returns the path of a file in the temporary folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Plugs a new host in, on which nothing runs yet.
    pub fn host(&self, number: u16) -> Host<'_> {
        let namespace = Namespace::new().unwrap();
        let handle = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_fd().as_raw_fd());
        ip(&self.switch, &format!("link add port{number} up master switch type veth peer name eth0 netns {handle}"));
        ip(&namespace, &format!("address add 192.0.2.{number}/24 dev eth0"));
        ip(&namespace, "link set eth0 up");
        let is_forwarding = || {
            output(self.command("ip").args(["-d", "link", "show", &format!("port{number}")]))
                .contains("state forwarding")
        };
        net64_testbed::wait_until("the cable", || is_forwarding().then_some(())).unwrap();
        Host::new(self, number, namespace)
    }

    /// Starts hosts 1 to `count`, each with a router and a gateway, and waits until all have links to each other.
    pub fn cluster(&self, count: u16) -> Vec<Host<'_>> {
        self.cluster_with(count, "")
    }

    /// Starts a [cluster](Self::cluster) whose gateways have these extra lines at the top of their settings.
    pub fn cluster_with(&self, count: u16, settings: &str) -> Vec<Host<'_>> {
        let mut hosts: Vec<_> = (1..=count).map(|number| self.host(number)).collect();
        for host in &mut hosts {
            host.start_router();
            host.start_gateway(settings, "");
        }
        for host in &hosts {
            host.wait_for_links(hosts.len() - 1);
        }
        hosts
    }

    /// Prepares a command that runs on the switch.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        self.switch.command(program)
    }

    /// Opens a socket on the switch that talks to a host's game port.
    pub fn client(&self, host: &Host<'_>) -> UdpSocket {
        let socket = self.switch.run(|| UdpSocket::bind((SWITCH, 0))).unwrap();
        socket.connect((host.ip(), PORT)).unwrap();
        socket
    }
}

fn ip(namespace: &Namespace, words: &str) {
    output(namespace.command("ip").args(words.split(' ')));
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a program of `folder` without any privilege. It starts there, since it may not be able to pass the folders
/// above.
fn as_nobody(namespace: &Namespace, folder: &Path, program: &str) -> Command {
    let mut command = namespace.command("setpriv");
    command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
    command.args(["--clear-groups", "--pdeathsig=KILL"]).arg(format!("./{program}")).current_dir(folder);
    command
}
