//! How long one packet takes from its descriptor to a node in another process that has read all of its payload.
//!
//! The node answers on a bare cache line, so a trip there and back is the path plus one bare hand-off. A trip with bare
//! lines both ways gives that hand-off. The two kinds alternate every millisecond or so, because a hypervisor may move
//! the cores apart or together at any time.

mod lines;
mod node;

use std::process::Child;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lines::{BareLines, await_change};
use net64_bench_kit::core_distance::SHARED_CACHE;
use net64_bench_kit::{Bound, Run, Summary, Targets, print_table};
pub use node::run_node;

use crate::stand_ins::{Clients, ControlSocket, Family, Host, Router};

const SESSIONS: usize = 1000;
const PAYLOAD_BYTES: usize = 64;

/// How many trips of one kind are made in a row.
const TRIPS: usize = 300;

/// The pause before each trip, so that the node is back in its spin, and the NIC's stores have landed.
const PAUSE: Duration = Duration::from_micros(1);

/// One-way times in nanoseconds, each from a row of trips.
struct Sample {
    bare: f64,
    path: f64,
}

pub fn report(run: &Run, targets: &mut Targets) -> Result<()> {
    let host = Host::new()?;
    let control = ControlSocket::open()?;
    let (segment, segment_fd) = BareLines::segment()?;
    let lines = BareLines::on(&segment)?;
    lines.to_node.store(node::USE_SDK, Ordering::Release);

    let mut program = crate::copy_of_self("node")?;
    program.arg(control.path()).arg(run.cores.server.to_string()).stdin(segment_fd);
    let node = KillOnDrop(program.spawn().context("cannot start a node")?);
    let clients = Clients::new(SESSIONS, Family::V4, PAYLOAD_BYTES)?;
    let mut sampler = Sampler::new(Router::new(&host, clients, &control)?, lines)?;

    let started = Instant::now();
    let mut samples = Vec::new();
    while samples.is_empty() || started.elapsed() < 2 * run.rounds * run.round_time {
        run.check_interrupt()?;
        samples.push(sampler.sample()?);
    }
    drop(node);

    let all = samples.len() as f64;
    let (near, far): (Vec<_>, Vec<_>) =
        samples.into_iter().partition(|sample| sample.bare < SHARED_CACHE.as_nanos() as f64);
    let mut table = Vec::new();
    for (cores, samples) in [("share a cache", near), ("share no cache", far)] {
        // Fewer are likely to be those during which the cores moved.
        if samples.len() as f64 >= all / 20.0 {
            let ratio = Summary::by(&samples, |sample| sample.path / sample.bare);
            let bare = Summary::by(&samples, |sample| sample.bare);
            let path = Summary::by(&samples, |sample| sample.path);
            let share = format!("{:.0}%", 100.0 * samples.len() as f64 / all);
            table.push(vec![cores.to_owned(), share, bare.to_string(), path.to_string(), ratio.to_string()]);
            targets.judge(&format!("descriptor to payload over hand-off, cores {cores}"), &ratio, Bound::AtMost(4.0));
        }
    }
    print_table(&["cores", "of the run", "bare hand-off, ns", "descriptor to payload, ns", "ratio"], &table);
    Ok(())
}

/// A child that ends with the benchmark, however that ends.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if self.0.kill().is_ok() {
            _ = self.0.wait();
        }
    }
}

/// Times trips to the node and back.
struct Sampler<'a> {
    router: Router<'a>,
    lines: BareLines<'a>,
    /// What each packet adds to the node's answer.
    digest: u64,
    /// The node's last answer.
    answer: u64,
}

impl<'a> Sampler<'a> {
    fn new(mut router: Router<'a>, lines: BareLines<'a>) -> Result<Self> {
        let digest = node::digest(router.nic.clients.payload());
        let mut answer = 0;
        router.connect_all(|packets| {
            let all_seen = answer + packets as u64 * digest;
            while answer != all_seen {
                answer = await_change(lines.to_harness, answer)?;
            }
            Ok(())
        })?;
        Ok(Self { router, lines, digest, answer })
    }

    fn sample(&mut self) -> Result<Sample> {
        let clock = typical(|| timed(|| Ok(())))?;
        let there_and_back = typical(|| self.packet_trip())? - clock;

        // The node leaves the SDK after the next packet, and then sends this value back.
        let last_answer = self.answer + 2 * self.digest;
        self.lines.to_node.store(last_answer, Ordering::Release);
        self.router.arrive(1)?;
        self.router.receive();
        while self.answer != last_answer {
            self.answer = await_change(self.lines.to_harness, self.answer)?;
        }

        let bare = (typical(|| self.bare_trip())? - clock) / 2.0;
        self.lines.to_node.store(node::USE_SDK, Ordering::Release);
        Ok(Sample { bare, path: there_and_back - bare })
    }

    fn packet_trip(&mut self) -> Result<f64> {
        self.router.arrive(1)?;
        let expected = self.answer + self.digest;
        timed(|| {
            self.router.receive();
            self.expect(expected)
        })
    }

    fn bare_trip(&mut self) -> Result<f64> {
        let expected = self.answer + 1;
        timed(|| {
            self.lines.to_node.store(expected, Ordering::Release);
            self.expect(expected)
        })
    }

    #[inline]
    fn expect(&mut self, answer: u64) -> Result<()> {
        self.answer = await_change(self.lines.to_harness, self.answer)?;
        ensure!(self.answer == answer, "the node saw something other than what was sent");
        Ok(())
    }
}

/// Pauses, and then returns the nanoseconds that `work` takes.
#[inline]
fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    // The pause's length varies, so that a trip may start at any point of the node's spin.
    let pause_ends = Instant::now() + PAUSE + PAUSE * fastrand::u32(..256) / 512;
    let mut began = Instant::now();
    while began < pause_ends {
        began = Instant::now();
    }
    work()?;
    Ok(began.elapsed().as_nanos() as f64)
}

/// Makes a row of trips, and returns the mean of the middle half, which unlike a median is finer than the clock's tick.
fn typical(mut trip: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut times = (0..TRIPS).map(|_| trip()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    let middle = &times[TRIPS / 4..][..TRIPS / 2];
    Ok(middle.iter().sum::<f64>() / middle.len() as f64)
}
