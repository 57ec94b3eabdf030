//! The open-loop sender: requests leave on a schedule, whatever becomes of them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use net64_abi::packet::{FRAME_BYTES, Span};
use net64_attach::umem::Umem;
use net64_bench_kit::napi::Napi;
use net64_bench_kit::sys;
use net64_userspace::interface::Interface;
use net64_userspace::xdp::{BindMode, Socket, Window};
use rustix::time::{ClockId, clock_gettime};

use super::programs::Programs;
use super::request::{CHECKSUM_AT, PORTS_AT, PROBE_AT, RequestTemplate};
use super::shared::{self, Client, Slot};
use super::{Probe, Schedule, Traffic};

/// A sender that has fallen behind catches up in bursts of this size, which is half of a veth ring.
const MAX_BURST: u32 = 128;
const FRAMES: u32 = 2 * MAX_BURST;
/// How far behind its schedule the sender may fall before it gives up.
const MAX_LAG: Duration = Duration::from_secs(5);

/// Sends requests through an AF_XDP socket.
pub struct Sender {
    /// Whether it sleeps between bursts. Otherwise it spins, which keeps better time.
    pub sleeps: bool,
    socket: Socket,
    umem: Umem,
    /// The frames that the kernel is not reading.
    free: Vec<u32>,
    request_bytes: u32,
    constant_sum: u32,
    flows: u64,
    ports: u64,
    /// The source of the gaps between requests. Its seed is fixed, so that every run has the same gaps.
    random: fastrand::Rng,
    _relay: Option<Relay>,
}

/// What passes requests on from the far end of a spare veth pair, for as long as it is not dropped.
struct Relay {
    _napi: Napi,
    _programs: Programs,
}

impl Sender {
    /// Makes a sender that sends straight out of `interface`.
    pub fn new(interface: &Interface) -> Result<Self> {
        let umem = Umem::new(FRAMES * FRAME_BYTES, 0, 0)?;
        let mut socket = Socket::open(&umem, Window::ONLY_SENDING)?;
        socket.bind(interface.index, 0, BindMode::Copy)?;
        let free = (0..FRAMES).map(|n| n * FRAME_BYTES).collect();
        let random = fastrand::Rng::with_seed(64);
        Ok(Self {
            sleeps: false,
            socket,
            umem,
            free,
            request_bytes: 0,
            constant_sum: 0,
            flows: 1,
            ports: 1,
            random,
            _relay: None,
        })
    }

    /// Makes a sender that sends into a spare veth pair, from whose far end an XDP program passes each packet on to `interface`.
    ///
    /// A server behind veth then gets bare frames, as from a NIC. Given the sender's own socket buffers, it would have
    /// to copy them for XDP, and be spared making them for a socket.
    pub fn relayed(interface: &Interface, near: &str, far: &str, core: usize) -> Result<Self> {
        let mut programs = Programs::attach("relay", far)?;
        programs.set(&[(Slot::RelayTo, interface.index.into())])?;
        let napi = Napi::on_core(far, core)?;
        napi.preempt(true)?;
        let relay = Relay { _napi: napi, _programs: programs };
        Ok(Self { _relay: Some(relay), ..Self::new(&Interface::by_name(near)?)? })
    }

    /// Sets what all later requests are like, and writes `request` into every frame.
    pub fn set_traffic(&mut self, request: &RequestTemplate, traffic: Traffic) -> Result<()> {
        let memory = self.umem.memory();
        for index in 0..FRAMES {
            memory.write_bytes(index * FRAME_BYTES, &request.frame).context("the request is too long")?;
        }
        self.request_bytes = request.frame.len() as u32;
        self.constant_sum = request.constant_sum.into();
        self.flows = traffic.flows.into();
        self.ports = traffic.ports.into();
        Ok(())
    }

    /// Sends the requests of `schedule`. Meanwhile the sender shares its core only with this host's NAPI threads, to which
    /// it gives way between bursts.
    pub fn send(&mut self, schedule: Schedule) -> Result<()> {
        sys::schedule(0, libc::SCHED_FIFO).context("cannot give the sender real-time priority")?;
        let outcome = self.keep_to(schedule);
        sys::schedule(0, libc::SCHED_OTHER)?;
        outcome
    }

    fn keep_to(&mut self, Schedule { requests, rate, random, moderation }: Schedule) -> Result<()> {
        let mean_gap = 1_000_000_000 / u64::from(rate);
        let mut sent = 0;
        let mut due = now();
        let mut earliest_burst = 0;
        while sent < requests {
            let now = now();
            ensure!(now < due + MAX_LAG.as_nanos() as u64, "the clients cannot send {rate} packets a second");
            if now >= due.max(earliest_burst) {
                self.socket.transmitter.reap(|frame| self.free.push(frame));
                let end = requests.min(sent + MAX_BURST);
                while sent < end
                    && due <= now
                    && let Some(frame) = self.free.pop()
                {
                    self.queue(frame, sent, due);
                    sent += 1;
                    due += if random { self.random.u64(..=2 * mean_gap) } else { mean_gap };
                }
                self.socket.transmitter.kick();
                earliest_burst = now + moderation.as_nanos() as u64;
            }
            if self.sleeps {
                std::thread::sleep(Duration::from_nanos(due.max(earliest_burst).saturating_sub(now).max(1000)));
            } else {
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    /// Queues one request. It is stamped with when it should have left, so that a late sender cannot flatter the server.
    fn queue(&mut self, frame: u32, number: u32, due: u64) {
        let client = Client::of(number.into(), self.flows, self.ports);
        let probe = Probe { due, requests: 1, player: client.player.into() }.to_bytes();
        let checksum = client.checksum(self.constant_sum + u32::from(shared::sum(&probe)));
        let memory = self.umem.memory();
        memory.write(frame + PORTS_AT, client.ports().map(u16::to_be)).expect("a request lies within its frame");
        memory.write(frame + CHECKSUM_AT, checksum.to_be()).expect("a request lies within its frame");
        memory.write(frame + PROBE_AT, probe).expect("a request lies within its frame");
        self.socket.transmitter.submit(&[Span { offset: frame, len: self.request_bytes }]);
    }
}

/// The time in nanoseconds, by the clock that XDP programs read.
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
