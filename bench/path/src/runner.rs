//! One contender, with a link and clients, ready to take turns.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::Signal;

use crate::clients::{Clients, Outcome, Schedule, Traffic};
use crate::contenders::{Contender, Job, Server, Site};
use crate::link::Link;
use crate::workloads::Bench;
use net64_bench_kit::napi::Napi;
use net64_bench_kit::sys;

/// Slow enough for any server to open its sessions without loss.
const GREETING_RATE: u32 = 50_000;
const GREETING_TRIES: u32 = 3;

pub struct Rig<'a> {
    pub contender: &'static Contender,
    bench: &'a Bench<'a>,
    link: Rc<Link>,
    job: Job,
    pub traffic: Traffic,
    /// A server with a link to itself stays, and is stopped between its turns so that even its idling disturbs nobody.
    resting: Option<Running>,
    /// What its router had to say, if it has one.
    pub remark: Option<String>,
}

struct Running {
    napi: Napi,
    server: Server,
}

/// A server whose turn it is. Its kernel work, like itself, is confined to the server core.
pub struct Turn<'a> {
    pub server: &'a Server,
    pub clients: &'a mut Clients,
    napi: &'a Napi,
    link: &'a Link,
}

impl<'a> Rig<'a> {
    pub fn new(bench: &'a Bench<'a>, contender: &'static Contender, job: Job, traffic: Traffic) -> Result<Self> {
        Ok(Self { contender, bench, link: bench.link()?, job, traffic, resting: None, remark: None })
    }

    /// Runs `work` while this contender has the server core.
    pub fn take_turn<T>(&mut self, work: impl FnOnce(&mut Turn<'_>) -> Result<T>) -> Result<T> {
        let name = self.contender.name;
        let is_new = self.resting.is_none();
        let running = self.resting.take().map_or_else(|| self.start(), Ok);
        let Running { napi, server } = running.with_context(|| format!("cannot start {name}"))?;
        server.processes.iter().for_each(|process| process.signal(Signal::CONT));

        let clients = &mut *self.link.clients.borrow_mut();
        clients.aim(self.link.address, self.traffic)?;
        let mut turn = Turn { server: &server, clients, napi: &napi, link: &self.link };
        // Outside the measurement, sessions open and pages are first touched. Sessions may have expired meanwhile.
        let requests = self.traffic.flows * if is_new { 5 } else { 1 };
        let greeting = Schedule { requests, rate: GREETING_RATE, random: false, moderation: Duration::ZERO };
        let outcome = turn.greet(greeting).and_then(|()| work(&mut turn));

        for process in &server.processes {
            if let Some(status) = process.exit_status() {
                bail!("a process of {name} ended ({status}):\n{}", process.output());
            }
        }
        let outcome = outcome.with_context(|| format!("in a turn of {name}"))?;
        let remark = server.router.as_ref().map(|router| router.verify(self.traffic.flows)).transpose();
        self.remark = remark.with_context(|| format!("the figures of {name} are void"))?;
        if self.link.is_veth {
            server.processes.iter().for_each(|process| process.signal(Signal::STOP));
            self.resting = Some(Running { napi, server });
        }
        Ok(outcome)
    }

    fn start(&self) -> Result<Running> {
        let (link, core) = (&*self.link, self.bench.run.cores.server);
        let server = self.contender.start(&Site { bench: self.bench, link, job: self.job })?;
        Ok(Running { napi: link.on_server(|iface| Napi::on_core(iface, core))?, server })
    }
}

impl Turn<'_> {
    /// Tries again if the link dropped any, as it does when the host pauses a core, since those flows have no session.
    fn greet(&mut self, greeting: Schedule) -> Result<()> {
        for _ in 0..GREETING_TRIES {
            if greeting.requests == 0 || self.send(greeting)?.0.link_drops == 0 {
                break;
            }
        }
        Ok(())
    }

    /// All that the server's processes have used, in user space and in the kernel, and its NAPI thread too.
    pub fn cpu_time(&self) -> Result<Duration> {
        let pids = self.server.processes.iter().map(|process| process.pid()).chain([self.napi.pid]);
        Ok(pids.map(sys::cpu_time).sum::<Result<_, _>>()?)
    }

    /// Sends open-loop, and returns the outcome with the server's CPU time for it.
    pub fn send(&mut self, schedule: Schedule) -> Result<(Outcome, Duration)> {
        self.napi.preempt(true)?;
        let (cpu_before, drops_before) = (self.cpu_time()?, self.link.server_drops()?);
        let mut outcome = self.clients.send(schedule)?;
        let cpu = self.cpu_time()? - cpu_before;
        outcome.link_drops += self.link.server_drops()? - drops_before;
        self.napi.preempt(false)?;
        Ok((outcome, cpu))
    }
}
