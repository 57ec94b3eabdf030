//! The clients: an XDP program that takes the replies, and a [`sender`]. An [`agent`] process runs them, on this host or
//! another, and takes its commands as lines of JSON.

pub mod agent;
mod histogram;
pub mod programs;
mod request;
mod sender;
#[allow(dead_code, reason = "some is for the programs alone")]
#[path = "../../../reflector/src/shared.rs"]
mod shared;

use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::histogram::Histogram;
pub use self::shared::{Probe, SERVER_PORT, sum};

/// Who sends what.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Traffic {
    /// How many clients there are.
    pub flows: u32,
    /// How many server ports they are spread over.
    pub ports: u16,
    pub request_bytes: u16,
    pub reply_bytes: u16,
    /// How often the clients look for replies. At zero they are woken for each.
    pub poll: Duration,
}

/// When an open-loop sender's requests leave.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Schedule {
    pub requests: u32,
    /// Requests a second, from all clients together.
    pub rate: u32,
    /// Whether the gaps vary, evenly between nothing and twice their mean.
    pub random: bool,
    /// Requests arrive in bursts at least this far apart, as they do behind a NIC's interrupt moderation.
    pub moderation: Duration,
}

/// What became of a [`Schedule`]'s requests.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub sent: u64,
    /// How many requests were answered. One reply of a game can answer several.
    pub answered: u64,
    pub replies: u64,
    /// Packets for which the link had no room.
    pub link_drops: u64,
    pub round_trips: Histogram,
}

/// How far a closed loop has got.
#[derive(Serialize, Deserialize)]
pub struct LoopProgress {
    /// How many packets have gone round since the loop started.
    pub echoes: u64,
    /// The time since the loop started, by the clients' clock.
    pub elapsed: Duration,
}

/// What the harness asks of an agent. Each command has a method of [`Clients`], which says what it does.
#[derive(Serialize, Deserialize)]
enum AgentCommand {
    SetTraffic { server: Ipv4Addr, traffic: Traffic },
    StartLoop { window: u16 },
    LoopProgress,
    StopLoop { window: u16 },
    Send(Schedule),
}

/// The harness's end of an agent.
pub struct Clients {
    agent: Child,
    answers: BufReader<ChildStdout>,
}

impl Clients {
    /// Runs a command that becomes an agent, out of the way of Ctrl-C. An agent ends when its input does.
    pub fn start(mut command: Command) -> Result<Self> {
        let agent = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn();
        let mut agent = agent.context("cannot start the clients")?;
        let answers = BufReader::new(agent.stdout.take().context("the clients have no output")?);
        Ok(Self { agent, answers })
    }

    /// Sets what all later requests are like.
    pub fn set_traffic(&mut self, server: Ipv4Addr, traffic: Traffic) -> Result<()> {
        self.call(&AgentCommand::SetTraffic { server, traffic })
    }

    /// Sets `window` packets circulating: each reply goes back as the next client's request.
    pub fn start_loop(&mut self, window: u16) -> Result<()> {
        self.call(&AgentCommand::StartLoop { window })
    }

    /// Counts the packets that have gone round since [`Self::start_loop`].
    pub fn loop_progress(&mut self) -> Result<LoopProgress> {
        self.call(&AgentCommand::LoopProgress)
    }

    /// Takes the window out of circulation, and returns how many of its packets were lost.
    pub fn stop_loop(&mut self, window: u16) -> Result<u64> {
        self.call(&AgentCommand::StopLoop { window })
    }

    /// Sends requests whether or not they are answered, and returns when the last has been answered or is overdue.
    pub fn send(&mut self, schedule: Schedule) -> Result<Outcome> {
        self.call(&AgentCommand::Send(schedule))
    }

    /// Sends a command to the agent, and waits for its answer.
    fn call<T: DeserializeOwned>(&mut self, command: &AgentCommand) -> Result<T> {
        let line = serde_json::to_string(command)? + "\n";
        let was_sent = match &mut self.agent.stdin {
            Some(input) => input.write_all(line.as_bytes()).is_ok(),
            None => false,
        };

        let mut answer = String::new();
        if !was_sent || self.answers.read_line(&mut answer)? == 0 {
            bail!("the clients ended ({})", self.agent.wait()?);
        }
        serde_json::from_str(&answer).with_context(|| format!("the clients answered {:?}", answer.trim_end()))
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        // Waiting closes its input first.
        _ = self.agent.wait();
    }
}
