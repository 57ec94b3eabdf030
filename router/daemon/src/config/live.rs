//! The settings of a running router, some of which a reload can change.

use anyhow::{Result, ensure};
use net64_engine::PoolPolicy;

use super::port_range::PortRange;
use super::settings::Config;

/// The settings that a router started with, and those that it last loaded.
pub(crate) struct LiveConfig {
    initial: Config,
    current: Config,
}

impl LiveConfig {
    pub(crate) fn new(config: &Config) -> Self {
        Self { initial: config.clone(), current: config.clone() }
    }

    /// Returns the settings of the start. Whatever a reload cannot change is read from these.
    pub(crate) fn initial(&self) -> &Config {
        &self.initial
    }

    /// Returns the settings as last loaded.
    pub(crate) fn current(&self) -> &Config {
        &self.current
    }

    pub(crate) fn reload(&mut self, config: Config) {
        self.current = config;
    }

    /// Returns the policy that is in force on a port. Its placement stays as it started, because the room for tokens
    /// was made then.
    pub(crate) fn pool_on(&self, port: u16) -> PoolPolicy {
        PoolPolicy { placement: self.initial.pool_on(port).placement, ..self.current.pool_on(port) }
    }

    /// Returns the first port whose placement, as last loaded, is not the one in force.
    pub(crate) fn port_with_changed_placement(&self) -> Option<u16> {
        self.current.allowed_ports().find(|&port| self.pool_on(port) != self.current.pool_on(port))
    }

    /// Fails unless a node may have this port.
    pub(crate) fn check_allowed(&self, port: u16) -> Result<()> {
        ensure!(
            self.current.allows(port),
            "the router allows port {}, not {port}: start it with `--port {port}` as well",
            PortRange::describe(&self.current.ports)
        );
        Ok(())
    }
}
