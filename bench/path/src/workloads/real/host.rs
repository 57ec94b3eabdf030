//! A private host that runs a real server one way or the other.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use net64_bench_kit::napi::Napi;
use net64_bench_kit::sys;
use net64_router::status::PortState;
use net64_testbed::games::Home;
use net64_testbed::{Network, Process, wait_until};
use rustix::process::Signal;

use crate::link::run_in;
use crate::workloads::Bench;
use crate::workloads::trial::Trial;

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Exec,
    Socket,
}

impl Way {
    pub const BOTH: [Self; 2] = [Self::Exec, Self::Socket];

    pub fn name(self) -> &'static str {
        match self {
            Self::Exec => "net64 exec",
            Self::Socket => "socket",
        }
    }
}

/// All of the server's work, the kernel's included, is on the server core, and all of the clients' on theirs.
pub struct Host<'a> {
    pub way: Way,
    pub home: Home,
    pub servers: Vec<Process>,
    router: Option<Process>,
    napi: Napi,
    pub clients_napi: Napi,
    pub trial: Trial<'a>,
}

impl<'a> Host<'a> {
    /// Starts a server on each port. `command` gives its words, and it prints `ready` once it serves.
    pub fn start(
        bench: &'a Bench<'a>,
        way: Way,
        ports: RangeInclusive<u16>,
        command: impl Fn(u16) -> Vec<String>,
        ready: &str,
    ) -> Result<Self> {
        let trial = Trial::new(bench)?;
        let Network { server, client } = trial.network();
        // veth hands a socket's packets to its other end's NAPI thread only with these settings, or with an XDP program.
        for end in [server, client] {
            run_in(&end.namespace, "ethtool", &format!("-K {} tso off gro on", end.iface))?;
        }

        let flags = format!("--port {}-{} --max-nodes {}", ports.start(), ports.end(), ports.len().max(8));
        let router = (way == Way::Exec).then(|| trial.start_router("xdp", &flags)).transpose()?;
        let napi = server.namespace.run(|| Napi::on_core(&server.iface, bench.run.cores.server))?;
        let clients_napi = client.namespace.run(|| Napi::on_core(&client.iface, bench.run.cores.client))?;
        napi.preempt(true)?;
        clients_napi.preempt(true)?;

        let home = Home::new(trial.folder())?;
        let net64 = bench.options.servers.net64()?.to_string_lossy();
        let prefix = Vec::from_iter(router.iter().flat_map(|_| [&net64, "exec", "--"]).map(str::to_owned));
        let start =
            |port| trial.start(home.command(&server.namespace, &[prefix.clone(), command(port)].concat()), ready);
        let servers = ports.map(start).collect::<Result<_>>()?;
        Ok(Self { way, home, servers, router, napi, clients_napi, trial })
    }

    /// Waits until the router, if there is one, has taken every port. A server must first have read a packet.
    pub fn wait_until_served(&self) -> Result<()> {
        let is_served = || {
            let ports = self.trial.status().map(|status| status.by_port).unwrap_or_default();
            ports.iter().filter(|port| port.state == PortState::Serving).count() == self.servers.len()
        };
        Ok(wait_until("the router to serve every port", || (self.router.is_none() || is_served()).then_some(()))?)
    }

    /// Returns how much of what the router has received and sent went by XDP, for the report.
    pub fn share_on_xdp(&self) -> Result<String> {
        if self.router.is_none() {
            return Ok("-".to_owned());
        }
        let packets = self.trial.status()?.packets;
        let by_xdp = packets.received_by.xdp + packets.sent_by.xdp;
        Ok(format!("{:.1}%", 100.0 * by_xdp as f64 / (packets.received + packets.sent) as f64))
    }

    /// Stops or continues the host's processes, so that hosts can take turns on the server core.
    pub fn signal(&self, signal: Signal) {
        self.router.iter().chain(&self.servers).for_each(|process| process.signal(signal));
    }

    /// The CPU time that the servers, any router and the NAPI thread have used.
    pub fn cpu_time(&self) -> Result<Duration> {
        let pids = self.router.iter().chain(&self.servers).map(Process::pid).chain(self.napi.pids.iter().copied());
        Ok(pids.map(sys::cpu_time).sum::<Result<_, _>>()?)
    }
}
