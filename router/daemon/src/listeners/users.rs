//! Who may use the control sockets.

use anyhow::Result;

use crate::config::Config;
use crate::privileges::Account;
use crate::sys::{current_user, sudo_user};

/// The users who may use each socket, besides root and the sockets' owner.
pub(crate) struct AllowedUsers {
    /// The users of `--allow-user`.
    pub(super) nodes: Vec<u32>,
    /// The users of `--allow-admin`.
    pub(super) admins: Vec<u32>,
}

impl AllowedUsers {
    pub(crate) fn find(config: &Config) -> Result<Self> {
        Ok(Self {
            nodes: find_users("--allow-user", &config.allowed_users)?,
            admins: find_users("--allow-admin", &config.allowed_admins)?,
        })
    }
}

fn find_users(flag: &str, names: &[String]) -> Result<Vec<u32>> {
    names.iter().map(|name| Ok(Account::find(flag, name)?.user)).collect()
}

/// Returns the user who started the router, and so owns its sockets. Under `sudo`, that is whoever ran it.
pub(super) fn socket_owner() -> u32 {
    match current_user() {
        0 => sudo_user().unwrap_or(0),
        user => user,
    }
}
