//! The open-loop sender: requests leave on a schedule, whatever becomes of them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use net64_abi::packet::{FRAME_BYTES, Span};
use net64_attach::umem::Umem;
use net64_userspace::interface::Interface;
use net64_userspace::xdp::{BindMode, Socket};
use rustix::time::{ClockId, clock_gettime};

use super::programs::Programs;
use super::shared::{self, Client, Slot};
use super::{Probe, Schedule, Traffic};
use net64_bench_kit::napi::Napi;
use net64_bench_kit::sys;

/// Half of a veth ring. A sender that has fallen behind catches up in bursts of this size.
const LONGEST_BURST: u32 = 128;
const FRAMES: u32 = 2 * LONGEST_BURST;
/// How far behind its schedule the sender may fall before it gives up.
const PATIENCE: Duration = Duration::from_secs(5);

const PORTS_AT: u32 = 34;
const CHECKSUM_AT: u32 = 40;
const PROBE_AT: u32 = 42;

pub struct Sender {
    socket: Socket,
    umem: Umem,
    /// The frames that the kernel is not reading.
    free: Vec<u32>,
    request_bytes: u32,
    constant_sum: u32,
    flows: u64,
    ports: u64,
    /// The same gaps in every run.
    random: fastrand::Rng,
    _relay: Option<(Napi, Programs)>,
}

impl Sender {
    /// Sends straight out of `interface`.
    pub fn new(interface: &Interface) -> Result<Self> {
        let umem = Umem::new(FRAMES * FRAME_BYTES, 0, 0)?;
        let mut socket = Socket::with_umem(&umem, FRAME_BYTES, false)?;
        socket.bind(interface.index, 0, BindMode::Copy)?;
        let (free, random) = ((0..FRAMES).map(|n| n * FRAME_BYTES).collect(), fastrand::Rng::with_seed(64));
        Ok(Self { socket, umem, free, request_bytes: 0, constant_sum: 0, flows: 1, ports: 1, random, _relay: None })
    }

    /// Sends into a spare veth pair, from whose far end an XDP program passes each packet on to `interface`.
    ///
    /// A server behind veth then gets bare frames, as from a NIC. Given the sender's own socket buffers, it would have
    /// to copy them for XDP, and be spared making them for a socket.
    pub fn relayed(interface: &Interface, near: &str, far: &str, core: usize) -> Result<Self> {
        let mut programs = Programs::attach("relay", far)?;
        programs.set(&[(Slot::RelayTo, interface.index.into())])?;
        let napi = Napi::on_core(far, core)?;
        napi.preempt(true)?;
        Ok(Self { _relay: Some((napi, programs)), ..Self::new(&Interface::by_name(near)?)? })
    }

    /// `request` is a whole frame but for its ports, checksum and probe. `constant_sum` is as [`Slot::ConstantSum`].
    pub fn aim(&mut self, request: &[u8], constant_sum: u16, traffic: Traffic) -> Result<()> {
        let memory = self.umem.memory();
        (0..FRAMES)
            .try_for_each(|n| memory.write_bytes(n * FRAME_BYTES, request))
            .context("the request is too long")?;
        (self.request_bytes, self.constant_sum) = (request.len() as u32, constant_sum.into());
        (self.flows, self.ports) = (traffic.flows.into(), traffic.ports.into());
        Ok(())
    }

    /// Keeps the core to itself and to this host's NAPI threads, to which it gives way between bursts.
    pub fn send(&mut self, schedule: Schedule) -> Result<()> {
        sys::schedule(0, libc::SCHED_FIFO).context("cannot give the sender real-time priority")?;
        let outcome = self.keep_to(schedule);
        sys::schedule(0, libc::SCHED_OTHER)?;
        outcome
    }

    fn keep_to(&mut self, Schedule { requests, rate, random, moderation }: Schedule) -> Result<()> {
        let mean_gap = 1_000_000_000 / u64::from(rate);
        let (mut sent, mut due, mut earliest_burst) = (0, now(), 0);
        while sent < requests {
            let now = now();
            ensure!(now < due + PATIENCE.as_nanos() as u64, "the clients cannot send {rate} packets a second");
            if now >= due.max(earliest_burst) {
                self.socket.transmitter.reap(|frame| self.free.push(frame));
                let end = requests.min(sent + LONGEST_BURST);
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
            std::thread::yield_now();
        }
        Ok(())
    }

    /// The request is stamped with when it should have left, so that a late sender cannot flatter the server.
    fn queue(&mut self, frame: u32, number: u32, due: u64) {
        let client = Client::of(number.into(), self.flows, self.ports);
        let probe = Probe { due, requests: 1, player: client.player.into() }.to_bytes();
        let checksum = client.checksum(self.constant_sum + u32::from(shared::sum(&probe)));
        let memory = self.umem.memory();
        memory.write(frame + PORTS_AT, client.ports().map(u16::to_be));
        memory.write(frame + CHECKSUM_AT, checksum.to_be());
        memory.write(frame + PROBE_AT, probe);
        self.socket.transmitter.submit(&[Span { offset: frame, len: self.request_bytes }]);
    }
}

/// By the clock that XDP programs read.
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
