//! Keeping a thread on one core.

use crate::Error;

/// Checks that this thread may run on `core`, and returns what pins it there.
#[cfg(target_os = "linux")]
pub(crate) fn prepare(core: usize) -> Result<impl FnOnce() -> Result<(), Error>, Error> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let allowed = sched_getaffinity(None).map_err(Error::system("read this thread's cores"))?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    if !allowed.contains(&core) {
        return Err(Error::Setting(format!("cannot pin to core {core}: this thread may run only on {allowed:?}")));
    }
    let mut only = CpuSet::new();
    only.set(core);
    Ok(move || sched_setaffinity(None, &only).map_err(Error::system("pin this thread")))
}

/// Pins nothing, so that a node which pins itself in production runs unchanged on a laptop.
#[cfg(not(target_os = "linux"))]
pub(crate) fn prepare(_: usize) -> Result<impl FnOnce() -> Result<(), Error>, Error> {
    Ok(|| Ok(()))
}
