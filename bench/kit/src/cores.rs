//! Which cores are used, and how busy they are.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores of the benchmark's two sides.
#[derive(Clone, Copy)]
pub struct Cores {
    /// The core of what is measured.
    pub server: usize,
    /// The core of the harness, and of whatever drives the measured side.
    pub client: usize,
}

impl Cores {
    /// Checks the user's choices, and makes those that are left.
    pub fn choose(server: Option<usize>, client: Option<usize>) -> Result<Self> {
        let set = sched_getaffinity(None).context("cannot tell which cores are allowed")?;
        let allowed: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect();
        let too_few = || format!("the benchmark needs two cores, but may use only {allowed:?}; see `taskset`");

        let server = server.or_else(|| allowed.iter().copied().rfind(|&core| Some(core) != client));
        let server = server.with_context(too_few)?;
        let others = allowed.iter().copied().filter(|&core| core != server);
        let nearest = others.min_by_key(|&core| (siblings(core) == siblings(server), core.abs_diff(server)));
        let client = client.or(nearest).with_context(too_few)?;

        ensure!(server != client, "--server-core and --client-core must differ");
        for core in [server, client] {
            ensure!(allowed.contains(&core), "core {core} is not allowed; choose from {allowed:?}");
        }
        Ok(Self { server, client })
    }

    /// Whether the two cores are hardware threads of one physical core.
    pub fn are_siblings(self) -> bool {
        siblings(self.server).is_some() && siblings(self.server) == siblings(self.client)
    }
}

/// The kernel's list of the hardware threads that share a physical core with `core`.
fn siblings(core: usize) -> Option<String> {
    fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")).ok()
}

/// Confines a thread, or else the calling one, to `core`. Threads and processes that it starts inherit that.
pub fn pin(thread: Option<Pid>, core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(thread, &set).with_context(|| format!("cannot pin a thread to core {core}"))
}

/// For how long `core` has had nothing to do since boot, to the nearest hundredth of a second.
pub fn idle_time(core: usize) -> Result<Duration> {
    let stat = fs::read_to_string("/proc/stat").context("cannot read /proc/stat")?;
    let label = format!("cpu{core} ");
    let line = stat.lines().find_map(|line| line.strip_prefix(&label)).context("/proc/stat lacks the core")?;
    // The fourth and fifth figures: idle, and idle with I/O outstanding.
    let ticks = line.split_whitespace().skip(3).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
}
