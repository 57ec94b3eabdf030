//! One host, and Net64's processes on it.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use net64_testbed::{Namespace, Process, wait_until};

use crate::{Lan, NOBODY, SWITCH, as_nobody, ip, output};

/// The game's port on every host.
pub const PORT: u16 = 7777;

/// A network namespace on the switch. Dropping its gateway or its router kills that process.
pub struct Host<'a> {
    pub number: u16,
    pub gateway: Option<Process>,
    pub router: Option<Process>,
    pub namespace: Namespace,
    lan: &'a Lan,
}

impl<'a> Host<'a> {
    pub(crate) fn new(lan: &'a Lan, number: u16, namespace: Namespace) -> Self {
        Self { number, gateway: None, router: None, namespace, lan }
    }

    pub fn ip(&self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, self.number as u8)
    }

    pub fn control(&self) -> PathBuf {
        self.lan.path(&format!("control-{}", self.number))
    }

    /// Prepares a command for one of Net64's programs, which runs on this host.
    pub fn command(&self, program: &str, words: &str) -> Command {
        let mut command = self.namespace.command(self.lan.programs.join(program));
        command.args(words.split_whitespace()).current_dir(self.lan.path(""));
        command.env("NET64_CONTROL", self.control()).env_remove("SUDO_UID");
        command
    }

    /// Returns all of a router's flags but the host's number.
    pub fn router_flags(&self) -> String {
        format!(
            "--iface eth0 --backend xdp --port {PORT} --trust-user {NOBODY} --stall-timeout 30s --session-rate 1000000"
        )
    }

    pub fn start_router(&mut self) {
        self.start_router_as(self.number);
    }

    pub fn start_router_as(&mut self, number: u16) {
        let words = format!("router --host-number {number} {}", self.router_flags());
        self.router = Some(Process::spawn(self.command("net64", &words)).unwrap());
    }

    /// Starts `net64-cluster`. `top` and `etcd` are extra lines for the top of its settings and for their `[etcd]`
    /// table.
    pub fn start_gateway(&mut self, top: &str, etcd: &str) -> &Process {
        let endpoints =
            if etcd.contains("endpoints") { String::new() } else { format!("endpoints = ['http://{SWITCH}:2379']") };
        let path = self.lan.path(&format!("cluster-{}.toml", self.number));
        std::fs::write(&path, format!("address = '{}:7900'\n{top}\n[etcd]\n{endpoints}\n{etcd}\n", self.ip())).unwrap();
        let mut command = as_nobody(&self.namespace, &self.lan.programs, "net64-cluster");
        command.args(["run", "--config"]).arg(path).env("NET64_CONTROL", self.control());
        self.gateway.insert(Process::spawn(command).unwrap())
    }

    pub fn gateway(&self) -> &Process {
        self.gateway.as_ref().expect("it has a gateway")
    }

    /// Returns what `net64-cluster status` prints, which is nothing while it fails.
    pub fn status(&self, flags: &str) -> String {
        String::from_utf8(self.command("net64-cluster", &format!("status {flags}")).output().unwrap().stdout).unwrap()
    }

    #[track_caller]
    pub fn wait_for_links(&self, count: usize) {
        let has_them = || {
            let status = self.status("");
            !status.is_empty() && status.matches(" round trip ").count() == count
        };
        wait_until(&format!("host {} to have {count} links", self.number), || has_them().then_some(())).unwrap();
    }

    /// Makes the host's packets vanish, while its interface stays up.
    pub fn cut_off(&self) {
        ip(&self.lan.switch, &format!("link set port{} nomaster", self.number));
    }

    /// Cuts the host off from etcd and from the other gateways. It still reaches PostgreSQL and its clients.
    pub fn cut_off_from_cluster(&self) {
        self.filter("tcp dport 2379 drop; tcp sport 2379 drop; udp dport 7900 drop;");
    }

    /// Cuts the host off from the other gateways. It still reaches etcd.
    pub fn cut_off_from_gateways(&self) {
        self.filter("udp dport 7900 drop;");
    }

    fn filter(&self, rules: &str) {
        let chain = |hook| format!("chain {hook} {{ type filter hook {hook} priority 0; {rules} }};");
        let table = format!("table inet cut {{ {} {} }}", chain("input"), chain("output"));
        output(self.namespace.command("nft").arg(table));
    }

    /// Undoes every way of cutting the host off.
    pub fn heal(&self) {
        output(self.namespace.command("nft").arg("flush ruleset"));
        ip(&self.lan.switch, &format!("link set port{} master switch", self.number));
    }

    /// Ends the host as a power failure would, so that no other host is told.
    pub fn kill(&mut self) {
        self.cut_off();
        self.gateway = None;
        self.router = None;
    }
}
