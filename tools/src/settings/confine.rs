//! The limits that can be set for one user's nodes.

use clap::Args;
use net64_router::{Confinement, PortRange};

use super::values::{Switch, parse_node_count};

/// The settings of one `--confine`.
#[derive(Args)]
pub(super) struct ConfineArgs {
    #[arg(long)]
    port: Vec<PortRange>,
    #[arg(long, switch(), default_value = None)]
    pools: Option<bool>,
    #[arg(long, value_parser = parse_node_count)]
    max_nodes: Option<u16>,
}

/// Reads `alice:port=27000-27009,pools=no`.
pub(super) fn parse_confine(text: &str) -> Result<(String, Confinement), String> {
    let (user, settings) = text
        .split_once(':')
        .filter(|(user, _)| !user.is_empty())
        .ok_or("give a user and settings, such as alice:port=27000-27009,pools=no")?;
    let ConfineArgs { port, pools, max_nodes } = super::parse_inline(settings)?;
    Ok((user.to_owned(), Confinement { ports: port, pools, max_nodes }))
}
