//! The way from the clients to a server: a private veth pair, or a real interface with another host behind it.

use std::cell::RefCell;
use std::env;
use std::net::{IpAddr, Ipv4Addr};
use std::process::{self, Command};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, ensure};
use net64_testbed::{Namespace, Network};
use net64_userspace::interface::Interface;

use crate::clients::Clients;

pub struct Link {
    pub clients: RefCell<Clients>,
    /// The server's.
    pub namespace: Namespace,
    pub iface: String,
    pub address: Ipv4Addr,
    pub is_veth: bool,
}

impl Link {
    /// Makes a veth pair of one queue between two new namespaces, and starts the clients in one of them.
    pub fn veth(client_core: usize) -> Result<Self> {
        static LINKS: AtomicU8 = AtomicU8::new(0);
        // Like no other on the machine, so that its NAPI threads can be told apart, and short enough for their names.
        let tag = format!("{:x}{:02x}", process::id(), LINKS.fetch_add(1, Ordering::Relaxed));
        let Network { server, client } = Network::with_names(1, &format!("s{tag}"), &format!("c{tag}"))?;
        let (near, far) = (format!("n{tag}"), format!("f{tag}"));
        let one_queue = "numtxqueues 1 numrxqueues 1";
        let add = format!("link add {near} up {one_queue} type veth peer name {far} {one_queue}");
        for words in [add, format!("link set {far} up")] {
            run(&client.namespace, "ip", &words)?;
        }
        let mut command = client.namespace.command(env::current_exe()?);
        command.args(["clients", &client.iface, "--core", &client_core.to_string(), "--relay", &near, &far]);
        let clients = RefCell::new(Clients::start(command)?);
        Ok(Self { clients, namespace: server.namespace, iface: server.iface, address: server.ipv4, is_veth: true })
    }

    /// Uses an interface of this host, and starts the clients on another with a shell command.
    pub fn real(iface: &str, clients: &str) -> Result<Self> {
        let (namespace, address) = (Namespace::current()?, ipv4_of(&Interface::by_name(iface)?)?);
        let mut command = Command::new("sh");
        command.args(["-c", &format!("exec {clients}")]);
        let clients = RefCell::new(Clients::start(command)?);
        Ok(Self { clients, namespace, iface: iface.to_owned(), address, is_veth: false })
    }

    /// Makes the server's end push back when its ring is full, as a NIC does, where veth would drop the packet. It does
    /// that from Linux 6.16, if it has a queueing discipline. AF_XDP goes round the queue itself, but sockets would pay
    /// for it, and are too slow to need it.
    pub fn push_back(&self) -> Result<()> {
        if !self.is_veth {
            return Ok(());
        }
        run(&self.namespace, "tc", &format!("qdisc replace dev {} root pfifo", self.iface))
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

pub fn run(namespace: &Namespace, program: &str, words: &str) -> Result<()> {
    let status = namespace.command(program).args(words.split(' ')).status();
    ensure!(status.with_context(|| format!("cannot run `{program}`"))?.success(), "`{program} {words}` failed");
    Ok(())
}

pub fn ipv4_of(interface: &Interface) -> Result<Ipv4Addr> {
    let mut addresses = interface.addresses.iter();
    let first = addresses.find_map(|address| if let IpAddr::V4(address) = address { Some(*address) } else { None });
    first.with_context(|| format!("{} has no IPv4 address", interface.name))
}

/// On veth, these are the packets that found the other end's ring full.
pub fn transmit_drops(iface: &str) -> Result<u64> {
    const COLUMN: usize = 11;
    let table = std::fs::read_to_string("/proc/thread-self/net/dev")?;
    let row = table.lines().find_map(|line| line.trim_start().strip_prefix(iface)?.strip_prefix(':'));
    Ok(row.and_then(|row| row.split_whitespace().nth(COLUMN)).context("the interface has gone")?.parse()?)
}
