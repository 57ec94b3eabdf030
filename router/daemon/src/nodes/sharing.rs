//! When a preloaded node may have a port that another node has.
//!
//! The kernel has already let both programs bind it. The router can serve both only if any flow may go to either.

use anyhow::{Result, ensure};

use super::Node;
use crate::state::Bindings;

/// Fails unless a node of `user` may have these bindings, besides the `others`. `describe` names a node in the error.
pub(crate) fn check_sharing<'n>(
    bindings: &Bindings,
    user: u32,
    others: impl Iterator<Item = &'n Node>,
    describe: impl Fn(&Node) -> String,
) -> Result<()> {
    for other in others {
        let record = other.record();
        for &port in bindings.ports().intersection(&record.ports()) {
            ensure!(
                record.is_preloaded() && record.user == Some(user),
                "port {port} is served for {}",
                describe(other)
            );

            let ours = bindings.active_ips(port);
            let theirs = record.bindings.active_ips(port);
            ensure!(
                ours.is_empty() || theirs.is_empty() || ours == theirs,
                "port {port} is served for {}, on other addresses: give each server a port of its own",
                describe(other)
            );
        }
    }
    Ok(())
}
