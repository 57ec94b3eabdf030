//! Forked children that can be stopped, stepped and killed, and that never outlive their test.

#![allow(unsafe_code)]

use std::mem::offset_of;
use std::panic::{self, AssertUnwindSafe};
use std::{io, ptr};

use libc::{c_int, c_ulong, c_void, pid_t};

#[derive(Debug, PartialEq, Eq)]
pub enum Status {
    Exited(c_int),
    Killed(c_int),
    Stopped,
}

pub struct Child {
    pid: pid_t,
    reaped: bool,
}

impl Child {
    /// Runs `work` in a copy of this process, which exits with 0 unless `work` panics.
    ///
    /// Other threads may hold locks at the fork, so `work` should keep to atomics and system calls.
    pub fn fork(work: impl FnOnce()) -> Self {
        // SAFETY: the child runs only `work`, and leaves without returning into the test harness.
        let pid = checked("fork", unsafe { libc::fork() });
        if pid == 0 {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as c_ulong);
                work();
            }));
            // SAFETY: this ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        Self { pid, reaped: false }
    }

    /// Forks a traced child to run `work`. The child is stopped just before `work`, to be moved on by `step`.
    pub fn fork_traced(work: impl FnOnce()) -> Self {
        let mut child = Self::fork(|| {
            ptrace(libc::PTRACE_TRACEME as _, 0);
            signal(std::process::id().cast_signed(), libc::SIGSTOP);
            work();
        });
        assert_eq!(child.wait(), Status::Stopped, "this test needs permission to ptrace its own child");
        child
    }

    /// Runs one instruction of a traced child. Returns `false` if that was its last.
    pub fn step(&mut self) -> bool {
        ptrace(libc::PTRACE_SINGLESTEP as _, self.pid);
        let status = self.wait();
        assert!(matches!(status, Status::Stopped | Status::Exited(0)), "{status:?}");
        status == Status::Stopped
    }

    /// Runs a traced child to its end.
    pub fn finish(mut self) {
        ptrace(libc::PTRACE_CONT as _, self.pid);
        assert_eq!(self.wait(), Status::Exited(0));
    }

    pub fn stop(&mut self) {
        signal(self.pid, libc::SIGSTOP);
        assert_eq!(self.wait(), Status::Stopped);
    }

    pub fn resume(&self) {
        signal(self.pid, libc::SIGCONT);
    }

    pub fn kill(mut self) {
        signal(self.pid, libc::SIGKILL);
        assert_eq!(self.wait(), Status::Killed(libc::SIGKILL));
    }

    pub fn is_asleep(&self) -> bool {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid)).unwrap();
        stat.rsplit_once(") ").unwrap().1.starts_with('S')
    }

    pub fn wait(&mut self) -> Status {
        let mut status = 0;
        // SAFETY: `status` is a valid place to write.
        checked("waitpid", unsafe { libc::waitpid(self.pid, &mut status, libc::WUNTRACED) });
        if libc::WIFSTOPPED(status) {
            return Status::Stopped;
        }
        self.reaped = true;
        if libc::WIFEXITED(status) {
            Status::Exited(libc::WEXITSTATUS(status))
        } else {
            Status::Killed(libc::WTERMSIG(status))
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        while !self.reaped {
            signal(self.pid, libc::SIGKILL);
            self.wait();
        }
    }
}

/// Kills the calling child.
pub fn die() {
    signal(std::process::id().cast_signed(), libc::SIGKILL);
}

/// From here on, any system call but the one that ends the child kills it with `SIGSYS`.
///
/// This is a filter, because the kernel refuses seccomp's strict mode in a container that has a filter of its own.
pub fn forbid_system_calls() {
    let instruction = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset_of!(libc::seccomp_data, nr) as u32, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_exit_group as u32, 1),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_KILL_PROCESS, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // The child is meant to be killed, and must leave no core dump behind.
    prctl(libc::PR_SET_DUMPABLE, 0);
    prctl(libc::PR_SET_NO_NEW_PRIVS, 1);
    // SAFETY: `program` points to `len` instructions, which the kernel copies.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, c_ulong::from(libc::SECCOMP_MODE_FILTER), &program) };
    checked("seccomp", result);
}

fn prctl(option: c_int, argument: c_ulong) {
    // SAFETY: the options used here take an integer and touch no memory.
    checked("prctl", unsafe { libc::prctl(option, argument, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong) });
}

fn ptrace(request: u32, pid: pid_t) {
    // SAFETY: the requests used here touch no memory.
    let result = unsafe { libc::ptrace(request as _, pid, ptr::null_mut::<c_void>(), ptr::null_mut::<c_void>()) };
    checked("ptrace", result as c_int);
}

fn signal(pid: pid_t, signal: c_int) {
    // SAFETY: `kill` touches no memory.
    checked("kill", unsafe { libc::kill(pid, signal) });
}

fn checked(call: &str, result: c_int) -> c_int {
    assert!(result >= 0, "{call}: {}", io::Error::last_os_error());
    result
}
