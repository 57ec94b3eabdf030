//! Which ports are served. A port is taken from the kernel when its first node comes, and given back with its last.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::warn;

use super::Control;
use crate::PortRange;
use crate::ports::Port;
use net64_attach::clock::clock;
use net64_attach::handshake::NodeRequest;

/// A router that is killed while it uses io_uring keeps its ports until the kernel has torn its rings down, some
/// milliseconds after the process has gone. For this long after starting, the next router tries a taken port again.
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Claims {
    served: BTreeMap<u16, Arc<Port>>,
    /// The port last given to a node that asked for any.
    last_picked: u16,
    started: Instant,
}

impl Claims {
    pub(super) fn new() -> Self {
        Self { served: BTreeMap::new(), last_picked: 0, started: Instant::now() }
    }

    /// A router that has been taken over keeps its ports for about as long.
    pub(super) fn expect_predecessor(&mut self) {
        self.started = Instant::now();
    }

    pub(super) fn served(&self) -> impl Iterator<Item = &Arc<Port>> {
        self.served.values()
    }

    /// Repeats an attempt to bind for as long as the router before this one may be what stands in its way.
    pub(super) fn patiently(&self, bind: impl Fn() -> Result<Port>) -> Result<Port> {
        loop {
            let is_last = self.started.elapsed() >= PREDECESSOR_PATIENCE;
            match bind() {
                Err(_) if !is_last => std::thread::sleep(RETRY_PAUSE),
                outcome => return outcome,
            }
        }
    }
}

impl Control<'_> {
    /// The port that a node asks for, bound but not yet served if it is new.
    pub(super) fn claim_port(&mut self, request: &NodeRequest) -> Result<Arc<Port>> {
        let allowed = &self.settings.ports;
        let number = match request.port {
            0 if !request.pool => return self.claim_any_port(),
            0 => allowed.iter().flat_map(|range| range.ports()).next().context("the router allows no port")?,
            number => number,
        };
        self.check_allowed(number)?;
        match self.nodes.values().find(|node| node.member.port == number) {
            Some(node) if !node.member.pool => bail!("port {number} is owned by {node}: stop it, or use another port"),
            Some(node) if !request.pool => {
                bail!("port {number} is shared by a pool with {node}: join it, or use another")
            }
            _ => {}
        }
        self.claims.served.get(&number).cloned().map_or_else(|| self.bind_port(number, None), Ok)
    }

    pub(super) fn check_allowed(&self, number: u16) -> Result<()> {
        ensure!(
            self.settings.allows(number),
            "the router allows port {}, not {number}: start it with `--port {number}` as well",
            PortRange::describe(&self.settings.ports)
        );
        Ok(())
    }

    /// With the sockets of a running router's `old` port, as far as it has the addresses.
    pub(super) fn bind_port(&self, number: u16, old: Option<&Port>) -> Result<Arc<Port>> {
        let Some(old) = old else {
            return self.claims.patiently(|| Port::bind(number, &self.site.addresses)).map(Arc::new);
        };
        let mut trouble = None;
        let port = old.moved_to(&self.site.addresses, |error| trouble = Some(anyhow!("{error}")));
        // An address that the old router could not have either is no reason to stop.
        trouble.filter(|_| port.sockets.len() < old.sockets.len()).map_or(Ok(Arc::new(port)), Err)
    }

    /// Goes round the allowed ports, so that a new match does not get the stragglers of the one just ended.
    fn claim_any_port(&mut self) -> Result<Arc<Port>> {
        let allowed = &self.settings.ports;
        let mut ports: Vec<_> = allowed.iter().flat_map(|range| range.ports()).collect();
        let next = ports.iter().position(|&port| port == self.claims.last_picked).map_or(0, |last| last + 1);
        ports.rotate_left(next);
        ports.retain(|port| !self.claims.served.contains_key(port));
        let bind = |number| Port::bind(number, &self.site.addresses).ok();
        let port = self.claims.patiently(|| {
            ports.iter().copied().find_map(bind).with_context(|| {
                format!(
                    "no port of {} is free: start the router with a wider `--port` range",
                    PortRange::describe(allowed)
                )
            })
        })?;
        self.claims.last_picked = port.number;
        Ok(Arc::new(port))
    }

    /// Starts reading a port, unless it is served already. Even after an error,
    /// [`release_port`](Self::release_port) undoes it.
    pub(super) fn serve_port(&mut self, port: Arc<Port>) -> Result<()> {
        let number = port.number;
        if self.claims.served.insert(number, port.clone()).is_none() {
            self.threads.on_loop(self.loop_of(number), |receive, poller| receive.add_port(port, poller))?;
            self.xdp.as_mut().map(|xdp| xdp.program.set_port(number, true)).transpose()?;
        }
        Ok(())
    }

    /// Gives a port back to the kernel, unless a node still serves it.
    pub(super) fn release_port(&mut self, number: u16) {
        if self.nodes.values().any(|node| node.member.port == number) || self.claims.served.remove(&number).is_none() {
            return;
        }
        if let Some(Err(error)) = self.xdp.as_mut().map(|xdp| xdp.program.set_port(number, false)) {
            warn!("XDP still takes the packets of port {number}: {error}");
        }
        self.threads.on_loop(self.loop_of(number), move |receive, poller| receive.remove_port(number, poller));
    }

    /// Leaves all datagrams in their sockets, and all sessions as they are. What has been read reaches its node.
    pub(super) fn pause_ports(&self) {
        for &number in self.claims.served.keys() {
            self.threads.on_loop(self.loop_of(number), move |receive, poller| receive.remove_port(number, poller));
        }
        // The second round is for what crossed between loops in the first.
        for _ in 0..2 {
            self.threads.on_loops(|receive| {
                receive.is_paused = true;
                receive.ingress.interrupt_hand_offs(clock());
                receive.catch_up();
            });
        }
    }

    pub(super) fn resume_ports(&self) {
        self.threads.on_loops(|receive| receive.is_paused = false);
        self.claims.served().cloned().for_each(|port| self.read_port(port));
    }

    fn read_port(&self, port: Arc<Port>) {
        let number = port.number;
        let reading = self.threads.on_loop(self.loop_of(number), move |receive, poller| {
            receive.remove_port(number, poller);
            receive.add_port(port, poller)
        });
        _ = reading.inspect_err(|error| warn!("cannot read the sockets of port {number}: {error}"));
    }

    /// Gives every served port a socket on each of the site's addresses, and on no other.
    pub(super) fn move_ports(&mut self, report: impl Fn(&anyhow::Error)) {
        for old in self.claims.served.values().cloned().collect::<Vec<_>>() {
            let port = Arc::new(old.moved_to(&self.site.addresses, &report));
            self.claims.served.insert(port.number, port.clone());
            for index in 0..self.resources.engine.layout().loops as usize {
                let [outward, inward] = [port.clone(), port.clone()];
                self.threads.on_tx_worker(index, move |worker, _| worker.replace_port(&outward));
                self.threads.on_loop(index, move |receive, _| receive.replace_port(&inward));
            }
            self.read_port(port);
        }
    }

    /// The site's addresses on which every served port has its socket. On any other, some port is another program's.
    pub(super) fn bound_addresses(&self) -> Vec<IpAddr> {
        let has = |port: &Port, ip| port.sockets.iter().any(|socket| socket.address().ip() == ip);
        self.site.ips().into_iter().filter(|&ip| self.claims.served.values().all(|port| has(port, ip))).collect()
    }

    /// The loop that reads a port's kernel sockets.
    fn loop_of(&self, port: u16) -> usize {
        usize::from(port) % self.resources.engine.layout().loops as usize
    }
}
