//! CPU affinity.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Returns the cores that this thread may run on.
pub fn allowed_cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None).context("cannot tell which cores are allowed")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// Runs `work` on `core`, if one is given. A thread or process that it starts stays there, and memory that it
/// allocates comes from that core's NUMA node.
pub fn on_core<T>(core: Option<usize>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(core) = core else { return work() };

    let before = sched_getaffinity(None)?;
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).with_context(|| format!("cannot pin to core {core}"))?;

    let outcome = work();
    sched_setaffinity(None, &before)?;
    outcome
}
