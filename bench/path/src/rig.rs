//! One contender's server, on a network of its own, with a meter on each core.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use net64_testbed::Network;
use rustix::process::Signal;

use crate::contenders::{Contender, Server, Site};
use crate::cores::{self, Cores};
use crate::{sys, veth};

/// A running server whose kernel work, like itself, is confined to the server core.
pub struct Rig {
    pub contender: &'static Contender,
    pub server: Box<dyn Server>,
    pub network: Network,
    cores: Cores,
    /// The kernel thread that receives for the server.
    napi_thread: u32,
}

/// The meters at one moment.
pub struct Reading {
    at: Instant,
    server_cpu: Duration,
    server_core_idle: Duration,
    client_core_idle: Duration,
}

/// What was used between two readings.
pub struct Usage {
    pub elapsed: Duration,
    /// By the server's processes, in user space and in the kernel, and by its NAPI thread.
    pub server_cpu: Duration,
    /// The share of the server core that went to anything else.
    pub disturbance: f64,
    /// The share of the client core that was in use. Near 1, the clients may be the limit.
    pub client_load: f64,
}

impl Rig {
    /// Starts the contender's server, and returns once it serves.
    pub fn start(contender: &'static Contender, cores: Cores, net64: Option<&Path>) -> Result<Self> {
        let network = veth::network()?;
        let site = Site { host: &network.server, core: cores.server, net64 };
        let server = (contender.start)(&site).with_context(|| format!("cannot start {}", contender.name))?;
        let napi_thread = veth::receive_on(&network.server, cores.server)?;
        Ok(Self { contender, server, network, cores, napi_thread })
    }

    /// Stops the server's processes, so that even their idling takes nothing from another contender's turn.
    pub fn pause(&self) {
        self.server.processes().iter().for_each(|process| process.signal(Signal::STOP));
    }

    /// Undoes [`Rig::pause`].
    pub fn resume(&self) {
        self.server.processes().iter().for_each(|process| process.signal(Signal::CONT));
    }

    /// The ids of the server's processes and of its NAPI thread.
    pub fn pids(&self) -> Vec<u32> {
        self.server.processes().iter().map(|process| process.pid()).chain([self.napi_thread]).collect()
    }

    /// Reads the meters. Fails if the server has died.
    pub fn read(&self) -> Result<Reading> {
        for process in self.server.processes() {
            if let Some(status) = process.exit_status() {
                bail!("a process of {} ended ({status}):\n{}", self.contender.name, process.output());
            }
        }
        Ok(Reading {
            server_core_idle: cores::idle_time(self.cores.server)?,
            client_core_idle: cores::idle_time(self.cores.client)?,
            server_cpu: self.pids().into_iter().map(sys::cpu_time).sum::<Result<_, _>>()?,
            at: Instant::now(),
        })
    }
}

impl Reading {
    pub fn since(&self, earlier: &Self) -> Usage {
        let elapsed = self.at - earlier.at;
        let server_cpu = self.server_cpu.saturating_sub(earlier.server_cpu);
        let server_idle = self.server_core_idle.saturating_sub(earlier.server_core_idle);
        let client_idle = self.client_core_idle.saturating_sub(earlier.client_core_idle);
        let share_without = |time| elapsed.saturating_sub(time).div_duration_f64(elapsed);
        Usage {
            elapsed,
            server_cpu,
            disturbance: share_without(server_idle + server_cpu),
            client_load: share_without(client_idle),
        }
    }
}
