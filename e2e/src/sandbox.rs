//! The private place in which a test runs a router.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use net64_node::{Builder, Node};
use net64_testbed::{Host, Network, Process, free_udp_port};
use tempfile::TempDir;

use crate::{Client, TEST_TIMEOUT, TestRouter, programs, succeed};

/// The hosts, the port and the control path of a router, which need not be running.
pub struct Sandbox {
    /// The server's and the clients' hosts. Without them, both are this host, on loopback.
    pub network: Option<Network>,
    /// The path of the router's control socket.
    pub control: PathBuf,
    /// The router's first port.
    pub port: u16,
    folder: TempDir,
}

impl Sandbox {
    /// Makes a sandbox on a private network or, given `None`, on loopback.
    pub fn new(network: Option<Network>) -> Self {
        let folder = TempDir::new().unwrap();
        let port = if network.is_some() { 7777 } else { free_udp_port() };
        Self { network, control: folder.path().join("control"), port, folder }
    }

    /// Returns the path of a file in the sandbox's temporary folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes the file `net64.toml`, and returns its path.
    pub fn write_settings(&self, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path("net64.toml");
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Prepares a command that runs on the server's host, and finds the sandbox's router.
    pub fn server_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = match &self.network {
            Some(network) => network.server.namespace.command(program),
            None => Command::new(program),
        };
        command.env("NET64_CONTROL", &self.control).env_remove("SUDO_UID");
        // Unlike `NET64_STATE_DIR`, this only changes the default, so a test's settings file can still name a folder.
        command.env("STATE_DIRECTORY", self.path("state"));
        command
    }

    /// Prepares a command that runs on the clients' host.
    pub fn client_command(&self, program: impl AsRef<OsStr>) -> Command {
        match &self.network {
            Some(network) => network.client.namespace.command(program),
            None => Command::new(program),
        }
    }

    /// Prepares a `net64` command on the server's host.
    pub fn net64<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> Command {
        let mut command = self.server_command(programs::net64());
        command.args(args);
        command
    }

    /// Prepares a `net64` command that runs as another user, on loopback.
    pub fn net64_as(&self, user: u32, args: &[&str]) -> Command {
        let mut command = Command::new(self.shared_net64());
        command.args(args).env("NET64_CONTROL", &self.control).uid(user).gid(user);
        command.env("STATE_DIRECTORY", self.path("state"));
        command
    }

    /// Opens the sandbox's folder to other users, and returns a copy of `net64` there that they can run.
    pub fn shared_net64(&self) -> PathBuf {
        fs::set_permissions(&self.folder, Permissions::from_mode(0o755)).unwrap();
        let path = self.path("net64");
        if !path.exists() {
            // If this process wrote the copy, a test that forked meanwhile would keep it open, and it could not be run.
            succeed(Command::new("cp").arg(programs::net64()).arg(&path));
        }
        path
    }

    /// Starts a router with these flags, and does not wait for it.
    pub fn spawn_router(&self, flags: &str) -> Process {
        let mut command = self.net64(["router", "--port", &self.port.to_string()]);
        command.args(flags.split_whitespace());

        // A test may leave its node's inbox unread for a long time.
        for limit in ["--stall-timeout", "--stale-after"] {
            if !flags.contains(limit) {
                command.args([limit, "off"]);
            }
        }
        // A test may send a great deal on a session that it never accepts.
        if !flags.contains("-budget") {
            command.args(["--source-budget", "100000000", "--total-budget", "100000000"]);
        }
        Process::spawn(command).unwrap()
    }

    /// Starts a router, and waits until it serves.
    pub fn start_router(self, flags: &str) -> TestRouter {
        let process = self.spawn_router(flags);
        process.wait_for_output("serving").unwrap();
        TestRouter { process, sandbox: self }
    }

    /// Returns the server's host, and panics on loopback.
    pub fn server(&self) -> &Host {
        &self.network.as_ref().unwrap().server
    }

    /// Returns the clients' host, and panics on loopback.
    pub fn client_host(&self) -> &Host {
        &self.network.as_ref().unwrap().client
    }

    /// Runs `work` on the server's host.
    pub fn on_server<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.network {
            Some(network) => network.server.namespace.run(work),
            None => work(),
        }
    }

    /// Runs `work` on the clients' host.
    pub fn on_client<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.network {
            Some(network) => network.client.namespace.run(work),
            None => work(),
        }
    }

    /// Returns the settings for a node in this process.
    pub fn node(&self) -> Builder {
        Node::builder().control(&self.control).timeout(TEST_TIMEOUT)
    }

    /// Returns the server's IPv4 or IPv6 address.
    pub fn server_ip(&self, ipv6: bool) -> IpAddr {
        ip_of(self.network.as_ref().map(|network| &network.server), ipv6)
    }

    /// Returns the router's first port on the server's IPv4 address.
    pub fn address(&self) -> SocketAddr {
        (self.server_ip(false), self.port).into()
    }

    /// Opens a client of the router's first port, over IPv4.
    pub fn client(&self) -> Client {
        self.client_over(false)
    }

    /// Opens a client of the router's first port, over IPv4 or IPv6.
    pub fn client_over(&self, ipv6: bool) -> Client {
        self.client_of((self.server_ip(ipv6), self.port).into(), 0)
    }

    /// Opens a client of another of the server's ports, over IPv4.
    pub fn client_of_port(&self, port: u16) -> Client {
        self.client_of((self.server_ip(false), port).into(), 0)
    }

    /// Opens a client of `server`, from this port of the clients' host, or from any port if it is zero.
    pub fn client_of(&self, server: SocketAddr, port: u16) -> Client {
        let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = self.bind_on_client((any, port).into());
        socket.connect(server).unwrap();
        Client(socket)
    }

    /// Opens a socket on the clients' host that is not connected, and so hears from anybody.
    pub fn unconnected_socket(&self, ipv6: bool) -> UdpSocket {
        let ip = ip_of(self.network.as_ref().map(|network| &network.client), ipv6);
        self.bind_on_client((ip, 0).into())
    }

    fn bind_on_client(&self, address: SocketAddr) -> UdpSocket {
        let socket = self.on_client(|| UdpSocket::bind(address)).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket
    }
}

/// Returns a host's address, or the loopback address if there is no host.
fn ip_of(host: Option<&Host>, ipv6: bool) -> IpAddr {
    match (host, ipv6) {
        (Some(host), false) => host.ipv4.into(),
        (Some(host), true) => host.ipv6.into(),
        (None, false) => Ipv4Addr::LOCALHOST.into(),
        (None, true) => Ipv6Addr::LOCALHOST.into(),
    }
}
