//! Which ports a node may have, given the settings, its user and the other nodes.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use net64_attach::handshake::{Claim, NodeRequest};

use crate::config::LiveConfig;
use crate::datapath::PortTable;
use crate::nodes::{Node, NodeRegistry};
use crate::port::Port;
use crate::state::Bindings;
use crate::users::Users;

/// One request for ports, with all that decides on it.
pub(crate) struct PortClaim<'r, 'a> {
    pub(crate) request: &'r NodeRequest,
    pub(crate) user: u32,
    pub(crate) config: &'r LiveConfig,
    pub(crate) users: &'r Users,
    pub(crate) nodes: &'r NodeRegistry<'a>,
    pub(crate) ports: &'r mut PortTable<'a>,
}

impl PortClaim<'_, '_> {
    /// Returns the ports that are to be served for the node. A new one is bound, but not yet served.
    pub(crate) fn grant(&mut self) -> Result<Vec<Arc<Port>>> {
        if matches!(self.request.claim, Claim::Pool | Claim::Own) {
            let first = self.grant_first()?;
            let others = self.request.other_ports.iter().map(|&number| self.grant_other(first.number(), number));
            return [Ok(first.clone())].into_iter().chain(others).collect();
        }
        self.check_bindings()?;
        let bindings = self.bindings();
        let bind = |port| {
            ensure!(!self.nodes.is_draining_on(port), "the last node of port {port} is still leaving");
            self.ports.bind_over(port, bindings.active_ips(port))
        };
        bindings.active_ports().into_iter().map(bind).collect()
    }

    /// Fails unless a preloaded node may have its bindings. It may be a new one, or the one whose ticket the request has.
    pub(crate) fn check_bindings(&self) -> Result<()> {
        let bindings = self.bindings();
        // A node keeps its ports through a reload that no longer allows them.
        let held = self.nodes.preloaded_with(self.request.ticket, self.user).map(|node| node.record().ports());
        for &port in bindings.ports().difference(&held.unwrap_or_default()) {
            self.config.check_allowed(port)?;
            self.users.check_port(self.user, port)?;
        }
        self.others().try_for_each(|other| self.check_sharing(&bindings, other))
    }

    /// Returns whether any other node has one of the ports that are to be served for a preloaded node.
    pub(crate) fn is_shared(&self) -> bool {
        let wanted = self.bindings().active_ports();
        self.others().any(|other| !other.record().ports().is_disjoint(&wanted))
    }

    /// The kernel has already let both programs bind a port that they share. The router can serve both only if any flow may
    /// go to either.
    fn check_sharing(&self, bindings: &Bindings, other: &Node) -> Result<()> {
        let record = other.record();
        for &port in bindings.ports().intersection(&record.ports()) {
            let is_alike = record.is_preloaded() && record.user == Some(self.user);
            ensure!(is_alike, "port {port} is served for {}", self.describe(other));

            let ours = bindings.active_ips(port);
            let theirs = record.bindings.active_ips(port);
            ensure!(
                ours.is_empty() || theirs.is_empty() || ours.keys().eq(theirs.keys()),
                "port {port} is served for {}, on other addresses: give each server a port of its own",
                self.describe(other)
            );
        }
        Ok(())
    }

    fn grant_first(&mut self) -> Result<Arc<Port>> {
        let Self { request, user, users, nodes, .. } = *self;
        let config = self.config.current();
        let may_have = |port| users.may_have_port(user, port);
        let number = match request.port {
            0 if request.claim == Claim::Own => {
                let port = self.ports.bind_any(config, may_have);
                let may_have_all = config.allowed_ports().all(may_have);
                return if may_have_all { port } else { port.with_context(|| users.no_port_for(user)) };
            }
            0 => config.allowed_ports().find(|&port| may_have(port)).with_context(|| users.no_port_for(user))?,
            number => number,
        };
        self.config.check_allowed(number)?;
        users.check_port(user, number)?;
        ensure!(
            !request.wants_cookies || self.config.pool_on(number).placement.token().is_none(),
            "port {number} places its sessions by token, which shows more than a cookie does: leave `.cookies()` out"
        );

        match nodes.any_on_port(number) {
            Some(node) if node.record().other_ports.contains(&number) => {
                bail!("port {number} is a further port of {}: name its first port first", self.describe(node))
            }
            Some(node) if node.record().pool => ensure!(
                request.claim == Claim::Pool,
                "port {number} is shared by a pool with {}: join it, or use another",
                self.describe(node)
            ),
            Some(node) if request.takes_over && request.claim == Claim::Own && self.may_take_over_from(node) => {
                return self.ports.get_or_bind(number);
            }
            Some(node) => {
                let or_take = if self.may_take_over_from(node) { "take it over with `.takeover()`, " } else { "" };
                bail!("port {number} is owned by {}: stop it, {or_take}or use another port", self.describe(node));
            }
            None => {
                ensure!(!nodes.is_draining_on(number), "the last node of port {number} is still leaving: try again")
            }
        }
        if request.only_with_trials
            && let Some(game) = nodes.game_on_port(number)
        {
            bail!(
                "port {number} is served by {}, whose new players this node would take: give it a port of its own with \
                 `--port`, or join that pool on purpose with `--pool {number}`",
                self.describe(game)
            );
        }
        if request.claim == Claim::Pool {
            let members = nodes.iter().map(Node::record).filter(|record| record.port == number);
            users.check_pool(user, number, members.filter_map(|record| record.user))?;
        }
        self.ports.get_or_bind(number)
    }

    /// Grants a further port. Only nodes that have the same `first` port can share it, so they are a pool or builds of one
    /// server there too.
    fn grant_other(&self, first: u16, number: u16) -> Result<Arc<Port>> {
        self.config.check_allowed(number)?;
        self.users.check_port(self.user, number)?;
        ensure!(number != first, "the node has been given port {number} as its first, and asks for it again");
        ensure!(
            self.config.pool_on(number).placement.token().is_none(),
            "port {number} places its sessions by token, which only a node's first port can: give it another placement"
        );
        match self.nodes.any_on_port(number) {
            Some(node) => ensure!(
                node.record().port == first && !node.record().is_preloaded(),
                "port {number} is served for {}: stop it, or use another port",
                self.describe(node)
            ),
            None => ensure!(
                !self.nodes.is_draining_on(number),
                "the last node of port {number} is still leaving: try again"
            ),
        }
        self.ports.get_or_bind(number)
    }

    fn may_take_over_from(&self, owner: &Node) -> bool {
        let is_alike = |other| other == self.user || (self.users.is_trusted(self.user) && self.users.is_trusted(other));
        owner.record().is_owner() && owner.record().user.is_some_and(is_alike)
    }

    fn bindings(&self) -> Bindings {
        Bindings::new(&self.request.bindings)
    }

    fn others(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.record().ticket != self.request.ticket)
    }

    /// Names a node in a refusal, as far as the user may know of it.
    fn describe(&self, node: &Node) -> String {
        let may_know = self.users.is_trusted(self.user) || node.record().user == Some(self.user);
        if may_know { node.to_string() } else { "another user's node".to_owned() }
    }
}
