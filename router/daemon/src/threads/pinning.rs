//! Which cores the packet path runs on.

use anyhow::{Result, ensure};

use crate::sys::{allowed_cores, on_core};

/// The cores of `--pin`. Without any, the scheduler decides.
#[derive(Clone, Copy)]
pub(crate) struct Pinning<'a>(&'a [usize]);

impl<'a> Pinning<'a> {
    /// Fails if the router may not run on one of these cores.
    pub(crate) fn new(cores: &'a [usize]) -> Result<Self> {
        let allowed = allowed_cores()?;
        for core in cores {
            ensure!(allowed.contains(core), "cannot pin to core {core}: the router may run only on {allowed:?}");
        }
        Ok(Self(cores))
    }

    /// Runs `work` [on the core](on_core) of the thread with this number. Threads take the cores in turn.
    pub(crate) fn on_core_of<T>(self, thread: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        on_core(self.0.iter().copied().cycle().nth(thread), work)
    }
}
