//! Changing the settings of a running router.

use anyhow::Result;
use net64_engine::{Lanes, PoolPolicy};
use tracing::{error, warn};

use super::listeners::guests_of;
use super::{Control, Listeners};
use crate::{Config, Supervisor};

impl Control<'_> {
    pub(super) fn reload(&mut self, supervisor: &mut dyn Supervisor, listeners: &Listeners) {
        self.manager.reloading();
        let outcome = supervisor.reload(&mut |config| self.apply(config, listeners));
        if let Err(error) = &outcome {
            error!(event = "reload_failed", "keeping the old settings: {error:#}");
        }
        self.config_reload_ok = outcome.is_ok();
        self.manager.ready();
    }

    /// Takes the ports, the users, the guard's terms, the lists and the pools' limits. What can fail comes first.
    fn apply(&mut self, new: Config, listeners: &Listeners) -> Result<()> {
        let (users, admins) = guests_of(&new)?;
        self.lay_lists(new.lists.clone(), self.added_lists.clone())?;
        self.settings = new;

        for (listener, guests) in [(&listeners.nodes, users), (&listeners.admin, admins)] {
            _ = listener.set_guests(guests).inspect_err(|error| warn!("{error:#}; `--takeover` can"));
        }
        self.resources.engine.set_terms(&self.settings.policy);
        for index in 0..self.resources.engine.layout().loops as usize {
            let policy = self.settings.policy.clone();
            self.threads.on_loop(index, move |receive, _| receive.ingress.set_terms(&policy));
        }
        for (&slot, node) in &self.nodes {
            let (port, pool) = (node.member.port, self.pool_on(node.member.port));
            Lanes::set_stale_after(&node.lanes, &pool);
            self.threads.on_loops(move |receive| receive.ingress.set_pool(slot, pool));
            self.threads.on_tx_workers(move |worker, _| worker.egress.set_vouch_budget(slot, pool.vouch_budget));
            if !self.settings.allows(port) {
                warn!("port {port} is no longer allowed: {node} keeps it, but the next router will not take it over");
            }
        }
        let mut ports = self.settings.ports.iter().flat_map(|range| range.ports());
        if let Some(port) = ports.find(|&port| self.pool_on(port) != self.settings.pool_on(port)) {
            warn!(event = "needs_takeover", "the placement of port {port} changes only with `--takeover` or a restart");
        }
        Ok(())
    }

    /// The placement stays as it started, because the room for tokens was made then.
    pub(super) fn pool_on(&self, port: u16) -> PoolPolicy {
        PoolPolicy { placement: self.resources.config.pool_on(port).placement, ..self.settings.pool_on(port) }
    }
}
