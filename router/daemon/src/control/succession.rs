//! Going on where an earlier router left off, and keeping what the next will need.
//!
//! Every node gets its lanes before it comes back, so its packets wait for it and never go to another.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use net64_abi::address::Address;
use net64_engine::{NodeSlot, Restored};
use tracing::{info, warn};

use super::listeners::Caller;
use super::{Control, Listeners};
use crate::Lists;
use crate::estate::{Member, State};
use crate::ports::Port;
use crate::takeover::{Legacy, Predecessor, Step};
use net64_attach::clock::clock;

impl Control<'_> {
    /// Takes a running router's place. After an error, that one goes on.
    pub(crate) fn take_over(&mut self, predecessor: &mut Predecessor, listeners: &Listeners) -> Result<()> {
        self.inherit_lists(std::mem::take(&mut predecessor.lists))?;
        let mut legacy = predecessor.pause()?;
        let connections = std::mem::take(&mut legacy.connections);
        let ports = self.restore(legacy, Err)?;
        predecessor.ask::<()>(Step::Commit)?;

        self.claims.expect_predecessor();
        self.go_live(ports);
        for (address, connection) in connections {
            self.reconnect(Address::from_bits(address), connection);
        }
        self.xdp.iter_mut().for_each(|xdp| xdp.enthrone());
        _ = listeners.publish().inspect_err(|error| warn!("{error:#}"));
        predecessor.dismiss();
        Ok(())
    }

    /// Starts with whatever can be had of what a crashed router left.
    pub(crate) fn recover(&mut self, remains: Option<(State, Vec<u8>)>) -> Result<()> {
        let Some((mut state, register)) = remains else {
            self.go_live(Vec::new());
            return Ok(());
        };
        // A node that has died stays for a moment if the others are to have its sessions.
        let (config, estate) = (self.resources.config, self.resources.estate);
        state
            .nodes
            .retain(|node| estate.is_present(Address::from_bits(node.address)) || config.pool_on(node.port).inherit);
        let legacy = Legacy { state, register, connections: Vec::new(), ports: Vec::new() };
        let ports = self.restore(legacy, |loss| {
            warn!("{loss:#}");
            Ok(())
        })?;
        self.go_live(ports);
        Ok(())
    }

    /// Returns the ports to serve. `lose` is told of everything that cannot be kept, and may make that an error.
    fn restore(&mut self, legacy: Legacy, lose: impl Fn(anyhow::Error) -> Result<()>) -> Result<Vec<Arc<Port>>> {
        let Legacy { state, register, ports: old_ports, .. } = legacy;
        self.generations.iter_mut().zip(state.generations).for_each(|(ours, theirs)| *ours = theirs);
        self.inherit_lists(state.lists).or_else(&lose)?;

        let (mut ports, mut members) = (BTreeMap::new(), BTreeMap::new());
        for member in state.nodes {
            let (number, address) = (member.port, Address::from_bits(member.address));
            let port = self.check_fits(&member).and_then(|()| match ports.get(&number) {
                Some(port) => Ok(Arc::clone(port)),
                None => self.bind_port(number, old_ports.iter().find(|old| old.number == number)),
            });
            match port.with_context(|| format!("cannot keep node {address}")) {
                Ok(port) => {
                    ports.insert(number, port);
                    members.insert(address.index() as NodeSlot, member);
                }
                Err(error) => lose(error)?,
            }
        }

        let restored = self.resources.engine.restore(&register, |slot| Some(members.get(&slot)?.port), clock());
        let restored = restored.context("cannot read the last router's sessions; is it a newer version?");
        let Restored { by_loop, mut by_node, addresses, lost, lost_tokens } =
            restored.or_else(|error| lose(error).map(|()| Restored::default()))?;
        if lost > 0 {
            lose(anyhow::anyhow!("cannot keep {lost} sessions: raise --max-sessions"))?;
        }
        if lost_tokens > 0 && self.resources.config.routes_by_token() {
            lose(anyhow::anyhow!("cannot keep {lost_tokens} tokens: raise --max-sessions"))?;
        }
        let is_served =
            |&ip: &IpAddr| ports.values().flat_map(|port| &port.sockets).any(|socket| socket.serves(ip.into()));
        if let Some(ip) = addresses.into_iter().find(|ip| !is_served(ip)) {
            lose(anyhow::anyhow!("sessions use {ip}, which this router does not serve: give it --iface or --listen"))?;
        }
        let (nodes, sessions) = (members.len(), by_loop.iter().map(Vec::len).sum::<usize>());
        for (slot, member) in members {
            let port = ports[&member.port].clone();
            self.prepare(member, port, by_node.remove(&slot).unwrap_or_default())?;
        }
        for (index, sessions) in by_loop.into_iter().enumerate() {
            self.threads.on_loop(index, move |receive, _| receive.ingress.adopt(&sessions, clock()));
        }
        info!(event = "restored", nodes, sessions, "kept {nodes} nodes and {sessions} sessions of the last router");
        Ok(ports.into_values().collect())
    }

    fn inherit_lists(&mut self, added: Lists) -> Result<()> {
        self.lay_lists(self.settings.lists.clone(), added)
    }

    fn check_fits(&self, member: &Member) -> Result<()> {
        let (slot, max_nodes) = (Address::from_bits(member.address).index(), self.resources.config.max_nodes);
        ensure!(slot < max_nodes.into(), "it needs a --max-nodes of at least {}", slot + 1);
        let host = Address::from_bits(member.address).host();
        ensure!(host == self.resources.config.policy.host, "it needs --host-number {host}");
        self.check_allowed(member.port)
    }

    /// Nothing from here on can be taken back, so trouble is reported and the router serves as best it can.
    fn go_live(&mut self, ports: Vec<Arc<Port>>) {
        _ = self.resources.estate.publish().inspect_err(|error| warn!("sessions will not outlive a crash: {error}"));
        self.save();
        for port in ports {
            let number = port.number;
            _ = self.serve_port(port).inspect_err(|error| warn!("cannot serve port {number}: {error:#}"));
        }
    }

    fn reconnect(&mut self, address: Address, connection: OwnedFd) {
        // If this fails the node has gone, and its presence will say so.
        _ = Caller::new(connection).and_then(|caller| self.welcome(address.index() as NodeSlot, &caller));
    }

    pub(super) fn state(&self) -> State {
        let mut state = State::new(self.resources.hash_key);
        (state.generations, state.lists) = (self.generations.clone(), self.added_lists.clone());
        state.nodes = self.nodes.values().map(|node| node.member.clone()).collect();
        state
    }

    pub(super) fn save(&self) {
        let saved = self.resources.estate.save(&self.state());
        _ = saved.inspect_err(|error| warn!("a crash would lose the last change of nodes or lists: {error:#}"));
    }
}
