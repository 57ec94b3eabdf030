//! What an operator can ask of a running router, and how.
//!
//! A client connects to the admin socket and sends one line of JSON. The router answers with one, and hangs up.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::connect::{ANSWER_TIMEOUT, connect};
use super::lists::ChangeRequest;
use super::status::Status;

/// A request to a router.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Request {
    /// Asks for the [`Status`].
    Status,
    /// Stops or resumes giving new sessions to one process's nodes with this address, name or pid. The answer is their
    /// addresses, with spaces between them.
    Drain { node: String, draining: bool },
    /// Asks for the entries of both lists, in [groups](super::lists::Group).
    Lists,
    /// Changes the lists. The answer is [`Changed`](super::lists::Changed), or null if the router is being taken over and
    /// has changed nothing.
    ChangeLists(ChangeRequest),
    /// Registers all of these tokens, or none. The answer is [`Tokens`].
    AddTokens(TokenRequest),
    /// Stops these tokens, in hexadecimal, from opening sessions. The answer is how many of them were valid.
    RevokeTokens { tokens: Vec<String> },
    /// Asks for a [`SessionPage`] of the sessions whose index is at least `from`.
    Sessions { from: u32 },
    /// Closes the sessions with these [ids](Session::id). The answer is the ids of those that were open.
    Kick { sessions: Vec<u64> },
    /// Starts a [capture](crate::capture).
    Capture { filter: String, snap: u32 },
    /// Starts the conversation of a takeover.
    Takeover,
}

/// Tokens that a matchmaker wants for a node.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// The node's address, name or pid.
    pub node: String,
    /// How many tokens to draw at random. The default is one, or none if there are `tokens`.
    pub count: Option<u32>,
    /// The matchmaker's own tokens, in hexadecimal.
    #[serde(default)]
    pub tokens: Vec<String>,
    /// For how long the tokens can open a session. The default is a minute.
    pub seconds: Option<f64>,
    /// Whether each token opens only one session.
    #[serde(default)]
    pub single_use: bool,
}

/// Tokens that have been registered.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tokens {
    /// The address of the tokens' node.
    pub node: String,
    /// The node's port.
    pub port: u16,
    /// The tokens in hexadecimal: those given, and then those drawn.
    pub tokens: Vec<String>,
}

/// An open session.
#[derive(Debug, Serialize, Deserialize)]
pub struct Session {
    /// The session's address.
    pub session: String,
    /// The session's address as a number, which is how its node knows it.
    #[serde(with = "in_quotes")]
    pub id: u64,
    /// The client's address and port.
    pub peer: SocketAddr,
    /// The router's address and port that the client uses.
    pub local: SocketAddr,
    /// The address of the session's node.
    pub node: String,
    /// Whether the node has accepted the session.
    pub accepted: bool,
    /// Whether the session is safe from floods and from eviction.
    pub established: bool,
    /// Whether the node has sent first to the peer, as it does to a master server.
    #[serde(default)]
    pub outbound: bool,
    /// Whether it has had traffic in both directions for some seconds, at several packets a second, as a player's has.
    #[serde(default)]
    pub busy: bool,
    /// The time since the session opened, or since this router took it over.
    pub age_seconds: f64,
    /// The time since the client's last packet.
    pub idle_seconds: f64,
}

/// Writes a number as a string, because JavaScript and jq would round it.
mod in_quotes {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(number: &u64, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(number)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}

/// A part of the list of sessions, small enough that the control thread is soon free again.
#[derive(Debug, Serialize, Deserialize)]
pub struct SessionPage {
    /// The sessions, in the order of their indices.
    pub sessions: Vec<Session>,
    /// Where the next page starts, if there may be one.
    pub next: Option<u32>,
}

impl Request {
    /// Reads a line that a caller sent.
    pub fn parse(line: &[u8]) -> Result<Self> {
        serde_json::from_slice(line).context("the request is malformed, or is a newer `net64`'s")
    }

    /// Asks the router at `control`, or else the one that a node would find.
    pub fn ask<T: DeserializeOwned>(&self, control: Option<&Path>) -> Result<T> {
        self.ask_within(control, ANSWER_TIMEOUT)
    }

    /// Asks a router, and gives it `timeout` to answer.
    pub(super) fn ask_within<T: DeserializeOwned>(&self, control: Option<&Path>, timeout: Duration) -> Result<T> {
        let (path, mut channel) = connect(control)?;
        // If the router has hung up, its answer says why.
        _ = channel.send(self, &[], timeout);
        let answer = channel.receive(timeout).with_context(|| format!("the router at {}", path.display()))?;

        // Wait until it hangs up, so that the request has left nothing behind in the router when this returns.
        _ = channel.receive::<()>(ANSWER_TIMEOUT);
        Ok(answer)
    }
}

impl Session {
    /// Asks for all sessions of the router at `control`, or else of the one that a node would find.
    pub fn fetch_all(control: Option<&Path>) -> Result<Vec<Self>> {
        let mut sessions = Vec::new();
        let mut next = Some(0);
        while let Some(from) = next {
            let page: SessionPage = Request::Sessions { from }.ask(control)?;
            sessions.extend(page.sessions);
            next = page.next;
        }
        Ok(sessions)
    }
}

/// Returns the control path of the router at `control`, or else of the one that a node would find.
pub fn find_router(control: Option<&Path>) -> Result<std::path::PathBuf> {
    connect(control).map(|(path, _)| path)
}

/// Returns whether a router at `control` answers within `timeout`, even if only to refuse.
pub(crate) fn router_answers(control: &Path, timeout: Duration) -> bool {
    let Ok((_, mut channel)) = connect(Some(control)) else { return false };
    _ = channel.send(&Request::Status, &[], timeout);
    channel.receive_line(timeout).is_ok()
}

impl Status {
    /// Asks for the status of the router at `control`, or else of the one that a node would find.
    pub fn fetch(control: Option<&Path>) -> Result<Self> {
        Request::Status.ask(control)
    }
}
