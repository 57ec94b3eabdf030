//! Who may use the router, how far each user is trusted, and which ports and slots its nodes may have.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use net64_engine::Tenant;

use crate::config::{Config, Confinement, PortRange};
use crate::privileges::Account;
use crate::sys::{current_user, sudo_user};

/// The users whom the settings name, by their ids.
#[derive(Clone)]
pub(crate) struct Users {
    /// The user who started the router, and so owns its sockets. Under `sudo`, that is whoever ran it.
    starter: u32,
    /// The users of `--allow-user` and `--trust-user`.
    may_attach: BTreeSet<u32>,
    /// The users of `--allow-admin`.
    admins: BTreeSet<u32>,
    /// The users of `--trust-user`.
    trusted: BTreeSet<u32>,
    confinements: BTreeMap<u32, Confinement>,
    isolates_all: bool,
}

/// How the router treats one node.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) tenant: Tenant,
    /// Whether the node gets memory of its own, in place of the shared frames.
    pub(crate) is_isolated: bool,
}

/// Who the users are.
impl Users {
    /// Looks up the users of a router that has yet to become the user of `--user`.
    pub(crate) fn find(config: &Config) -> Result<Self> {
        let starter = match current_user() {
            0 => sudo_user().unwrap_or(0),
            user => user,
        };
        Self::of_starter(starter, config)
    }

    /// Looks up the users of new settings for the same router.
    pub(crate) fn reload(&self, config: &Config) -> Result<Self> {
        Self::of_starter(self.starter, config)
    }

    fn of_starter(starter: u32, config: &Config) -> Result<Self> {
        let trusted = find_all("--trust-user", &config.trusted_users)?;
        let mut confinements = BTreeMap::<_, Confinement>::new();
        for (name, confinement) in &config.confinements {
            confinements.entry(Account::find("--confine", name)?.user).or_default().add(confinement);
        }
        Ok(Self {
            starter,
            may_attach: &find_all("--allow-user", &config.allowed_users)? | &trusted,
            admins: find_all("--allow-admin", &config.allowed_admins)?,
            trusted,
            confinements,
            isolates_all: config.isolate_all,
        })
    }

    pub(crate) fn starter(&self) -> u32 {
        self.starter
    }

    /// Returns the users who may attach, besides root and the starter.
    pub(crate) fn may_attach(&self) -> &BTreeSet<u32> {
        &self.may_attach
    }

    /// Returns the users who may administer the router, besides root and the starter.
    pub(crate) fn admins(&self) -> &BTreeSet<u32> {
        &self.admins
    }

    /// Returns whether a user is named as trusted, or could capture all traffic anyway.
    pub(crate) fn is_trusted(&self, user: u32) -> bool {
        [0, self.starter, current_user()].contains(&user) || self.admins.contains(&user) || self.trusted.contains(&user)
    }

    pub(crate) fn tenant_of(&self, user: u32) -> Tenant {
        if self.is_trusted(user) { Tenant::Operator } else { Tenant::User(user) }
    }

    /// Returns how a user's node is treated. A node whose user is not known is isolated if any user's would be.
    pub(crate) fn access_of(&self, user: Option<u32>) -> Access {
        let tenant = match user {
            Some(user) => self.tenant_of(user),
            None if self.may_attach.iter().all(|&user| self.is_trusted(user)) => Tenant::Operator,
            None => Tenant::Unknown,
        };
        Access { tenant, is_isolated: self.isolates_all || tenant != Tenant::Operator }
    }
}

/// What a user's nodes may have. Each error is what the node is told.
impl Users {
    /// Returns whether [`check_port`](Self::check_port) would succeed.
    pub(crate) fn may_have_port(&self, user: u32, port: u16) -> bool {
        match self.ports_of(user) {
            Some(_) => self.was_given(user, port),
            None => self.is_trusted(user) || !self.confinements.values().any(|other| other.names(port)),
        }
    }

    /// Fails unless a user may have this port.
    pub(crate) fn check_port(&self, user: u32, port: u16) -> Result<()> {
        if self.may_have_port(user, port) {
            return Ok(());
        }
        let remedy = format!("use another, or give the router `--confine {user}:port={port}`");
        match self.ports_of(user) {
            Some(ports) => {
                bail!("user {user} is confined to port {}, and asks for {port}: {remedy}", PortRange::describe(ports))
            }
            None => bail!("port {port} is kept for another user: {remedy}"),
        }
    }

    /// Returns the refusal for a user who asks for any port, and can have none.
    pub(crate) fn no_port_for(&self, user: u32) -> String {
        match self.ports_of(user) {
            Some(ports) => format!("user {user} is confined to port {}", PortRange::describe(ports)),
            None => format!("user {user} may have only the ports that no `--confine` keeps for another"),
        }
    }

    /// Fails unless a user may be in the pool on `port`, whose nodes are those of `members`.
    pub(crate) fn check_pool(&self, user: u32, port: u16, members: impl Iterator<Item = u32>) -> Result<()> {
        let is_kept_out = self.confinements.get(&user).is_some_and(|confinement| confinement.pools == Some(false));
        ensure!(!is_kept_out, "the router keeps user {user} out of pools: have the node ask for a port of its own");

        // Both sides need the right to share, or whoever came first would get a share of the other's players.
        let may_share = |user| self.is_trusted(user) || self.was_given(user, port);
        let remedy = |user| {
            format!("use another port, or give the router `--confine {user}:port={port}` or `--trust-user {user}`")
        };
        for member in members.filter(|&member| member != user) {
            ensure!(may_share(user), "port {port} has another user's pool: {}", remedy(user));
            ensure!(
                may_share(member),
                "port {port} has a pool of user {member}, who is isolated: stop its nodes, {}",
                remedy(member)
            );
        }
        Ok(())
    }

    /// Fails unless a user may take one of `free` slots. `holders` has the user of each slot that is taken.
    pub(crate) fn check_slot(&self, user: u32, holders: &[Option<u32>], free: usize) -> Result<()> {
        let held = holders.iter().filter(|&&holder| holder == Some(user)).count();
        if let Some(max_nodes) = self.confinements.get(&user).and_then(|confinement| confinement.max_nodes) {
            ensure!(
                held < max_nodes.into(),
                "user {user} may have {max_nodes} nodes, and has them: raise `--confine {user}:max-nodes={max_nodes}`"
            );
        } else if held > 0 && !self.is_trusted(user) {
            let without_node = self.may_attach.iter().filter(|&&other| !holders.contains(&Some(other))).count();
            let kept = without_node.min((holders.len() + free) / 2);
            ensure!(
                free > kept,
                "the router keeps its last {kept} nodes for users who have none: start it with a higher --max-nodes, or \
                 with `--confine {user}:max-nodes=N`"
            );
        }
        Ok(())
    }

    /// Fails if more of a user's earlier nodes still hold their memory than twice the nodes that the user may have. That
    /// leaves room for all its nodes to move to a new router, and to be restarted at the same moment.
    pub(crate) fn check_leftovers(&self, user: u32, leftovers: usize, router_max_nodes: u16) -> Result<()> {
        let max_nodes = self.confinements.get(&user).and_then(|confinement| confinement.max_nodes);
        let max_nodes = max_nodes.map_or(router_max_nodes, |max_nodes| max_nodes.min(router_max_nodes));
        ensure!(
            self.is_trusted(user) || leftovers <= 2 * usize::from(max_nodes),
            "user {user} still holds the memory of {leftovers} earlier nodes: end its processes, and then reload the \
             router if that is not enough"
        );
        Ok(())
    }

    /// Returns the ports to which a user is confined, if it is.
    fn ports_of(&self, user: u32) -> Option<&[PortRange]> {
        self.confinements.get(&user).map(|confinement| &confinement.ports[..]).filter(|ports| !ports.is_empty())
    }

    fn was_given(&self, user: u32, port: u16) -> bool {
        self.confinements.get(&user).is_some_and(|confinement| confinement.names(port))
    }
}

fn find_all(flag: &str, names: &[String]) -> Result<BTreeSet<u32>> {
    names.iter().map(|name| Ok(Account::find(flag, name)?.user)).collect()
}
