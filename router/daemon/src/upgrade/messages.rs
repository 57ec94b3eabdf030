//! What two routers say to each other in a takeover.
//!
//! They may be of different releases, so the names of the fields are fixed, and a message may only gain fields.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::config::Lists;
use crate::datapath::LinkOffer;
use crate::state::SavedState;

/// The old router's first message. It comes with the descriptor of the control path's lock, and then those of the XDP links
/// and of the metrics' socket, if the router has them.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) user: u32,
    pub(super) network_namespace: u64,
    pub(super) hash_key: [u64; 7],
    pub(super) link: Option<LinkOffer>,
    /// The links on a bond's other members.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) more_links: Vec<LinkOffer>,
    pub(super) has_metrics: bool,
    /// Whether the old router answers [`Step::Lists`], which release 0.1.0 does not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_list_file: bool,
    /// What operators have listed, if the old router is of release 0.1.0. Its [`Handover`] has them again, with any later
    /// change.
    pub(super) lists: Lists,
}

/// What the new router asks of the old one, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Step {
    /// Send the [`ListFileOffer`]. The lists can be long, so they are loaded before the pause, and the old router takes
    /// no change of them meanwhile. A router that skips this step is refused.
    Lists,
    /// Free the queues.
    Release,
    /// Stop reading, and send the [`Handover`].
    Pause,
    /// Agree never to go on.
    Commit,
    /// Leave, because the new router serves.
    Live,
}

/// The answer to [`Step::Lists`]. It comes with the descriptor of a list file, which has what operators have listed.
#[derive(Serialize, Deserialize)]
pub(super) struct ListFileOffer {
    /// False if the old router could not read all of its own list file, which may therefore have more.
    pub(super) is_complete: bool,
}

/// All that the old router has, sent while it is paused. It comes with the descriptors of the session file, of the nodes'
/// connections, of the ports' sockets and of the isolated nodes' memory, in that order.
#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    pub(super) state: SavedState,
    /// The addresses of the nodes that have a connection.
    pub(super) connected: Vec<u64>,
    pub(super) ports: Vec<ServedPort>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) memories: Vec<GivenMemory>,
}

/// The memory that an isolated node has been given, and may still hold.
#[derive(Serialize, Deserialize)]
pub(super) struct GivenMemory {
    pub(super) user: Option<u32>,
    /// Whether the descriptors of its receive area, its send area and its lanes are sent.
    pub(super) has_files: bool,
}

/// A port in a [`Handover`]. In JSON it is an array of its two fields.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(from = "(u16, usize)", into = "(u16, usize)")]
pub(super) struct ServedPort {
    pub(super) number: u16,
    pub(super) socket_count: usize,
}

impl From<(u16, usize)> for ServedPort {
    fn from((number, socket_count): (u16, usize)) -> Self {
        Self { number, socket_count }
    }
}

impl From<ServedPort> for (u16, usize) {
    fn from(port: ServedPort) -> Self {
        (port.number, port.socket_count)
    }
}

/// Returns the number by which an [`Offer`] names this process's network namespace.
pub(super) fn network_namespace() -> Result<u64> {
    Ok(std::fs::metadata("/proc/self/ns/net").context("is /proc mounted?")?.ino())
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;

    fn assert_round_trip<T: Serialize + DeserializeOwned>(released: Value) {
        let message: T = serde_json::from_value(released.clone()).unwrap();
        assert_eq!(serde_json::to_value(message).unwrap(), released);
    }

    #[test]
    fn the_messages_are_as_the_first_release_has_them() {
        assert_round_trip::<Offer>(json!({
            "user": 0,
            "network_namespace": 4_026_531_840_u64,
            "hash_key": [1, 2, 3, 4, 5, 6, 7],
            "link": {"ifindex": 2, "not_native": null, "uses_frags": false},
            "has_metrics": true,
            "lists": {"198.51.100.0/24": "deny"},
        }));
        assert_round_trip::<Vec<Step>>(json!(["release", "pause", "commit", "live"]));
        assert_round_trip::<Handover>(json!({
            "state": {
                "version": 1,
                "hash_key": [1, 2, 3, 4, 5, 6, 7],
                "generations": [41, 40],
                "nodes": [{
                    "address": 41,
                    "ticket": vec![9; 16],
                    "name": "east",
                    "listed_name": "east",
                    "seed": 5,
                    "pid": 1234,
                    "port": 7777,
                    "pool": true,
                    "draining": false,
                }],
                "lists": {"2001:db8::/32": "allow-metered"},
            },
            "connected": [41],
            "ports": [[7777, 2]],
        }));
    }
}
