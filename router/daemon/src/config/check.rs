//! Finds settings that cannot work on any host.

use net64_engine::LayoutError;

use super::lists::check_list_size;
use super::plan::{Plan, Source};
use super::settings::{BackendChoice, Config};

/// A setting that cannot work on any host.
#[derive(Debug)]
pub struct ConfigError {
    /// The setting's flag, without the dashes.
    pub setting: &'static str,
    /// Which of the setting's values is at fault, if it is a list.
    pub index: usize,
    /// What is wrong, as a whole sentence.
    pub reason: String,
}

impl ConfigError {
    fn new(setting: &'static str, reason: impl ToString) -> Self {
        Self { setting, index: 0, reason: reason.to_string() }
    }
}

impl Config {
    /// Checks that the settings agree with each other.
    pub fn check(&self) -> Result<(), ConfigError> {
        check_backend(self)?;
        check_pools(self)?;
        check_confinements(self)?;
        check_list_size(self.lists.len()).map_err(|error| ConfigError::new("deny", error))?;
        check_sizes(self)
    }
}

fn allows_xdp(backend: BackendChoice) -> bool {
    matches!(backend, BackendChoice::Auto | BackendChoice::Xdp)
}

fn check_backend(config: &Config) -> Result<(), ConfigError> {
    if config.backend == BackendChoice::Xdp && config.iface.is_none() {
        return Err(ConfigError::new(
            "backend",
            "cannot use the xdp backend: XDP needs an interface: name one with --iface",
        ));
    }

    for (is_set, name) in [(config.busy_poll, "busy-poll"), (config.xdp_filter.is_some(), "xdp-filter")] {
        if is_set && config.iface.is_none() {
            return Err(ConfigError::new(
                name,
                format!("--{name} is for a NIC: leave it out, or name one with --iface"),
            ));
        }
        if is_set && !allows_xdp(config.backend) {
            return Err(ConfigError::new(name, format!("--{name} is for XDP: leave it out, or change --backend")));
        }
    }
    Ok(())
}

fn check_pools(config: &Config) -> Result<(), ConfigError> {
    for (index, (range, _)) in config.pools.iter().enumerate() {
        if !range.ports().any(|port| config.allows(port)) {
            let reason = format!("--pool names port {range}, which no --port allows");
            return Err(ConfigError { setting: "pool", index, reason });
        }
    }
    Ok(())
}

fn check_confinements(config: &Config) -> Result<(), ConfigError> {
    for (index, (_, confinement)) in config.confinements.iter().enumerate() {
        if let Some(range) = confinement.ports.iter().find(|range| !range.ports().any(|port| config.allows(port))) {
            let reason = format!("--confine names port {range}, which no --port allows");
            return Err(ConfigError { setting: "confine", index, reason });
        }
    }
    Ok(())
}

fn check_sizes(config: &Config) -> Result<(), ConfigError> {
    let mut config = config.clone();
    // XDP runs no more loops than there are queues, so only its first loop is certain to need frames.
    if config.iface.is_some() && allows_xdp(config.backend) {
        config.loops = config.loops.map(|loops| loops.min(1));
    }

    match Plan::new(&config, Source::Sockets, 1).layout() {
        Ok(_) => Ok(()),
        Err(error @ LayoutError::Range { setting, .. }) => Err(ConfigError::new(&setting["--".len()..], error)),
        Err(error @ LayoutError::TooLarge(_)) => Err(ConfigError::new("node-frames", error)),
    }
}
