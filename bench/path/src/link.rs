//! The way from the clients to a server: a private veth pair, or a real interface with another host behind it.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::process::{self, Command};
use std::sync::atomic::{AtomicU8, Ordering};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use net64_bench_kit::sys;
use net64_testbed::{Namespace, Network, wait_until};
use net64_userspace::interface::Interface;
use rustix::fs::OFlags;

use crate::clients::Clients;
use crate::interfaces::{ipv4_of, transmit_drops};

/// The server's end of a link, and the clients at its other end.
pub struct NetworkLink {
    pub clients: RefCell<Clients>,
    /// The server's namespace.
    pub namespace: Namespace,
    /// The name of the server's interface.
    pub iface: String,
    /// The server's address.
    pub address: Ipv4Addr,
    pub medium: Medium,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    /// A veth pair, which one contender has to itself.
    Veth,
    /// A real interface, on a host that is left as its owner has tuned it.
    Real,
    /// The NICs of [a guest](crate::guest).
    Emulated,
}

impl NetworkLink {
    /// Makes a veth pair of one queue between two new namespaces, and starts the clients in one of them.
    pub fn veth(client_core: usize) -> Result<Self> {
        let (Network { server, client }, tag) = private_network()?;

        // A spare pair in the clients' namespace, through which their requests are relayed.
        let near = format!("n{tag}");
        let far = format!("f{tag}");
        let one_queue = "numtxqueues 1 numrxqueues 1";
        let add_pair = format!("link add {near} up {one_queue} type veth peer name {far} {one_queue}");
        run_in(&client.namespace, "ip", &add_pair)?;
        run_in(&client.namespace, "ip", &format!("link set {far} up"))?;

        let mut command = client.namespace.command(env::current_exe()?);
        command.args(["clients", &client.iface, "--core", &client_core.to_string(), "--relay", &near, &far]);
        let clients = RefCell::new(Clients::start(command)?);
        Ok(Self {
            clients,
            namespace: server.namespace,
            iface: server.iface,
            address: server.ipv4,
            medium: Medium::Veth,
        })
    }

    /// Uses an interface of this host, and starts the clients on another with a shell command.
    pub fn real(iface: &str, clients: &str) -> Result<Self> {
        let namespace = Namespace::current()?;
        let address = ipv4_of(&Interface::by_name(iface)?)?;
        let mut command = Command::new("sh");
        command.args(["-c", &format!("exec {clients}")]);
        let clients = RefCell::new(Clients::start(command)?);
        Ok(Self { clients, namespace, iface: iface.to_owned(), address, medium: Medium::Real })
    }

    /// Makes the server's end push back when its ring is full, as a NIC does, where veth would drop the packet. It does
    /// that from Linux 6.16, if it has a queueing discipline. AF_XDP goes round the queue itself, but sockets would pay
    /// for it, and are too slow to need it.
    pub fn push_back(&self) -> Result<()> {
        if self.medium != Medium::Veth {
            return Ok(());
        }
        run_in(&self.namespace, "tc", &format!("qdisc replace dev {} root pfifo", self.iface))
    }

    /// How many times slower than usual everything on a schedule runs.
    pub fn slowdown(&self) -> u32 {
        if self.medium == Medium::Emulated { crate::guest::SLOWDOWN } else { 1 }
    }

    /// Waits until the link carries packets. Attaching XDP and binding a queue can each reset a NIC.
    pub fn wait_until_up(&self) -> Result<()> {
        let is_up = |iface: &str| {
            let state = sys::open_in_new_mount("sysfs", &format!("class/net/{iface}/operstate"), OFlags::RDONLY);
            state.and_then(io::read_to_string).is_ok_and(|state| state.trim() == "up").then_some(())
        };
        Ok(self.on_server(|iface| wait_until("the link to come up", || is_up(iface)))?)
    }

    /// How many packets the server's end has failed to pass on, since it was made.
    pub fn server_drops(&self) -> Result<u64> {
        self.on_server(transmit_drops)
    }

    /// Runs `work` in the server's namespace, with the name of its interface.
    pub fn on_server<T: Send>(&self, work: impl FnOnce(&str) -> T + Send) -> T {
        let iface = &self.iface;
        self.namespace.run(|| work(iface))
    }
}

/// Makes a veth pair of one queue between two new namespaces. Returns it with the tag that its interfaces' names end in.
pub fn private_network() -> Result<(Network, String)> {
    static LINKS: AtomicU8 = AtomicU8::new(0);
    // The tag is unique on the machine, so that its NAPI threads can be told apart, and short enough for their names.
    let tag = format!("{:x}{:02x}", process::id(), LINKS.fetch_add(1, Ordering::Relaxed));
    let network = Network::with_names(1, &format!("s{tag}"), &format!("c{tag}"))?;

    // Only IPv4 is used, and the check of an IPv6 address for duplicates would end as a change of the host.
    run_in(&network.server.namespace, "ip", &format!("-6 address flush dev {}", network.server.iface))?;
    Ok((network, tag))
}

/// Runs a program in a namespace, and fails unless it succeeds. Spaces separate the `arguments`.
pub fn run_in(namespace: &Namespace, program: &str, arguments: &str) -> Result<()> {
    let mut command = namespace.command(program);
    let status = command.args(arguments.split(' ')).status().with_context(|| format!("cannot run `{program}`"))?;
    ensure!(status.success(), "`{program} {arguments}` failed");
    Ok(())
}
