//! One contender, with a link and clients, ready to take turns.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use net64_bench_kit::napi::Napi;
use net64_bench_kit::sys;
use net64_testbed::Namespace;
use rustix::process::Signal;

use crate::clients::{Clients, Outcome, Schedule, Traffic};
use crate::contenders::{Contender, Router, Server, ServerSetup};
use crate::link::{Medium, NetworkLink};

/// The packets a second of a warm-up: slow enough for any server to open its sessions without loss.
const WARM_UP_RATE: u32 = 50_000;
const WARM_UP_TRIES: u32 = 4;

/// Starts a contender's server when its turn comes, and keeps it out of the way in between.
pub struct Runner<'a> {
    pub contender: &'static Contender,
    /// What the clients send in the next turn.
    pub traffic: Traffic,
    setup: ServerSetup<'a>,
    /// A server with a link to itself stays, and is stopped between its turns so that even its idling disturbs nobody.
    stopped: Option<Started>,
    router_summary: Option<String>,
}

/// A server, and the kernel thread that receives for it.
struct Started {
    napi: Napi,
    server: Server,
}

impl<'a> Runner<'a> {
    pub fn new(contender: &'static Contender, setup: ServerSetup<'a>, traffic: Traffic) -> Self {
        Self { contender, traffic, setup, stopped: None, router_summary: None }
    }

    /// What the contender's router reported after the last turn, if it has a router.
    pub fn router_summary(&self) -> Option<&str> {
        self.router_summary.as_deref()
    }

    /// Runs `work` while this contender has the server core.
    pub fn take_turn<T>(&mut self, work: impl FnOnce(&mut Turn<'_>) -> Result<T>) -> Result<T> {
        let name = self.contender.name;
        let link = &*self.setup.link;
        let is_new = self.stopped.is_none();
        let Started { napi, server } = match self.stopped.take() {
            Some(started) => started,
            None => self.start().with_context(|| format!("cannot start {name}"))?,
        };
        server.signal(Signal::CONT);

        let clients = &mut *link.clients.borrow_mut();
        clients.set_traffic(link.address, self.traffic)?;
        let mut turn = Turn { server: &server, clients, napi: &napi, link };
        // Outside the measurement, sessions open and pages are first touched. Sessions may have expired meanwhile.
        let requests = self.traffic.flows * if is_new { 5 } else { 1 };
        let outcome = turn.warm_up(requests, self.traffic.flows).and_then(|()| {
            let before = server.router.as_ref().map(Router::mark).transpose()?;
            Ok((work(&mut turn)?, before))
        });

        for process in &server.processes {
            if let Some(status) = process.exit_status() {
                bail!("a process of {name} ended ({status}):\n{}", process.output());
            }
        }
        let (outcome, before) = outcome.with_context(|| format!("in a turn of {name}"))?;
        if let Some((router, before)) = server.router.as_ref().zip(before) {
            let summary = router
                .verify(self.traffic.flows, &before)
                .with_context(|| format!("the figures of {name} are void"))?;
            self.router_summary = Some(summary);
        }

        if link.medium == Medium::Veth {
            server.signal(Signal::STOP);
            self.stopped = Some(Started { napi, server });
        }
        Ok(outcome)
    }

    fn start(&self) -> Result<Started> {
        let server = self.contender.start(&self.setup)?;
        self.setup.link.wait_until_up()?;
        let core = self.setup.cores.server;
        let napi = self.setup.link.on_server(|iface| Napi::on_core(iface, core))?;
        Ok(Started { napi, server })
    }
}

/// A server whose turn it is. Its kernel work, like itself, is confined to the server core.
pub struct Turn<'a> {
    pub server: &'a Server,
    pub clients: &'a mut Clients,
    napi: &'a Napi,
    link: &'a NetworkLink,
}

/// What came of [`Turn::send`].
pub struct Measurement {
    pub outcome: Outcome,
    /// The CPU time that the server used meanwhile.
    pub cpu: Duration,
}

impl<'a> Turn<'a> {
    /// The server's namespace.
    pub fn namespace(&self) -> &'a Namespace {
        &self.link.namespace
    }

    /// Sends `requests` slowly, so that every flow has a session. Tries again at half the rate if the link or the router
    /// dropped any, as they do when the host is busy or pauses a core.
    fn warm_up(&mut self, requests: u32, flows: u32) -> Result<()> {
        if requests == 0 {
            return Ok(());
        }
        for attempt in 0..WARM_UP_TRIES {
            let rate = (WARM_UP_RATE / self.link.slowdown()) >> attempt;
            let schedule = Schedule { requests, rate, random: false, moderation: Duration::ZERO };
            let link_drops = self.send(schedule)?.outcome.link_drops;
            let sessions = self.server.router.as_ref().map(Router::accepted_sessions).transpose()?;
            if link_drops == 0 && sessions.is_none_or(|sessions| sessions >= flows) {
                break;
            }
        }
        Ok(())
    }

    /// The server's processes, and its NAPI thread.
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.server.processes.iter().map(|process| process.pid()).chain(self.napi.pids.iter().copied())
    }

    /// The CPU time that those have used, in user space and in the kernel.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(self.pids().map(sys::cpu_time).sum::<Result<_, _>>()?)
    }

    /// Has the clients send open-loop, and measures what that costs the server.
    pub fn send(&mut self, schedule: Schedule) -> Result<Measurement> {
        self.napi.preempt(true)?;
        let cpu_before = self.cpu_time()?;
        let drops_before = self.link.server_drops()?;

        let mut outcome = self.clients.send(schedule)?;

        let cpu = self.cpu_time()? - cpu_before;
        outcome.link_drops += self.link.server_drops()? - drops_before;
        self.napi.preempt(false)?;
        Ok(Measurement { outcome, cpu })
    }
}
