//! Counting system calls with the kernel's own tracepoint.

use anyhow::{Context, Result};
use net64_bench_kit::sys;
use perf_event::events::Tracepoint;
use perf_event::{Builder, Counter};
use rustix::fs::OFlags;

/// Counts every system call made on one core, by whichever process.
pub struct SystemCalls(Counter);

impl SystemCalls {
    pub fn on_core(core: usize) -> Result<Self> {
        Self::open(core).context("cannot count system calls, which takes tracefs and perf events")
    }

    fn open(core: usize) -> Result<Self> {
        let id_file = sys::open_in_new_mount("tracefs", "events/raw_syscalls/sys_enter/id", OFlags::RDONLY)?;
        let tracepoint = Tracepoint::with_id(std::io::read_to_string(id_file)?.trim().parse()?);
        Ok(Self(Builder::new(tracepoint).any_pid().one_cpu(core).include_kernel().enabled(true).build()?))
    }

    pub fn so_far(&mut self) -> Result<u64> {
        Ok(self.0.read()?)
    }
}
