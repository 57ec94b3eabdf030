//! Whom a draining node still serves.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use net64_router::admin::Session;
use net64_router::status::{Node, Status};

/// How many clients a description names.
const NAMED: usize = 3;

/// The sessions of some nodes.
pub struct Occupancy {
    /// The sessions that clients have opened on a node's first port, or on any port of an unmodified server. Also any other
    /// that is as busy as a player's: the node may have sent first to a player, to get through a NAT.
    players: Vec<Session>,
    /// How many others there are. A master server or a monitor would keep those open for ever.
    others: usize,
}

impl Occupancy {
    /// Asks for the sessions of the nodes that `is_wanted` picks.
    pub fn fetch(control: Option<&Path>, is_wanted: impl Fn(&Node) -> bool) -> Result<Self> {
        let mut nodes = Status::fetch(control)?.nodes;
        nodes.retain(|node| is_wanted(node) && node.sessions > 0);
        let mut occupancy = Self { players: Vec::new(), others: 0 };
        for session in if nodes.is_empty() { Vec::new() } else { Session::fetch_all(control)? } {
            match nodes.iter().find(|node| node.address == session.node) {
                Some(node)
                    if session.busy || (!session.outbound && (node.preloaded || session.local.port() == node.port)) =>
                {
                    occupancy.players.push(session);
                }
                Some(_) => occupancy.others += 1,
                None => {}
            }
        }
        Ok(occupancy)
    }

    pub fn is_empty(&self) -> bool {
        self.players.is_empty()
    }
}

impl fmt::Display for Occupancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.players.len() {
            0 => write!(f, "no client is left")?,
            1 => write!(f, "waiting for 1 client:")?,
            count => write!(f, "waiting for {count} clients:")?,
        }
        for (number, Session { peer, local, .. }) in self.players.iter().take(NAMED).enumerate() {
            write!(f, "{} {peer} on port {}", if number == 0 { "" } else { "," }, local.port())?;
        }
        if self.players.len() > NAMED {
            write!(f, " and others")?;
        }
        match self.others {
            0 => Ok(()),
            others => {
                write!(f, " (not counted: {others} quiet, which the node has sent first to or has on a further port)")
            }
        }
    }
}
