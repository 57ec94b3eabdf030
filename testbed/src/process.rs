//! Child processes that cannot be left behind.

#![allow(clippy::disallowed_types, reason = "no packet of the router's comes this way")]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::{io, thread};

use rustix::fs::{MemfdFlags, OFlags};
use rustix::process::{Pid, Signal};

pub use self::hook::die_with_spawning_thread;
use crate::wait::wait_until;

/// A child process whose standard output and error are collected together.
///
/// It is killed and reaped when this is dropped, and killed if this process dies first. Dropping it during a panic
/// prints its output.
#[derive(Debug)]
pub struct Process {
    /// The command line, for messages.
    name: String,
    child: Mutex<Child>,
    /// The child's output, in a file in memory. Unlike a pipe it never fills, and it is complete as soon as the child
    /// has exited.
    output: File,
    /// Dropping this ends the thread that spawned the child.
    _parent: mpsc::Sender<()>,
}

impl Process {
    /// Starts `command`, with nothing on its standard input.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");

        let output = File::from(rustix::fs::memfd_create("output", MemfdFlags::CLOEXEC)?);
        rustix::fs::fcntl_setfl(&output, OFlags::APPEND)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        die_with_spawning_thread(&mut command, Signal::KILL);

        // The caller's thread may end long before the child should, so the child gets a thread of its own.
        let (report, spawned) = mpsc::channel();
        let (parent, dropped) = mpsc::channel();
        thread::Builder::new().name("parent".to_owned()).spawn(move || {
            let _ = report.send(command.spawn());
            drop(command);
            let _ = dropped.recv();
        })?;

        let child = spawned.recv().map_err(io::Error::other)?;
        let child = child.map_err(|error| io::Error::new(error.kind(), format!("cannot start `{name}`: {error}")))?;
        Ok(Self { name, child: Mutex::new(child), output, _parent: parent })
    }

    /// Returns the child's process id.
    pub fn pid(&self) -> u32 {
        self.child().id()
    }

    /// Sends the child a signal, unless it has exited.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child();
        // Until it is reaped, which takes this lock, its id cannot pass to another process.
        if let Ok(None) = child.try_wait() {
            rustix::process::kill_process(Pid::from_child(&child), signal).expect("a parent may signal its child");
        }
    }

    /// Returns all that the child has written so far.
    pub fn output(&self) -> String {
        let mut bytes = Vec::new();
        let mut chunk = [0; 8192];
        while let Ok(length @ 1..) = self.output.read_at(&mut chunk, bytes.len() as u64) {
            bytes.extend_from_slice(&chunk[..length]);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Returns how the child ended, or `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child().try_wait().expect("nothing else reaps this child")
    }

    /// Waits until the child's output contains `text`. Fails at once if it exits without having written that.
    pub fn wait_for_output(&self, text: &str) -> io::Result<()> {
        let outcome = wait_until(&format!("`{}` to print {text:?}", self.name), || {
            // The status is read first, or the child could write and exit between the two reads.
            let status = self.exit_status();
            if self.output().contains(text) {
                return Some(Ok(()));
            }
            let message = format!("`{}` ended ({}) without printing {text:?}", self.name, status?);
            Some(Err(io::Error::other(message)))
        });
        outcome.flatten().map_err(|error| self.with_output(&error))
    }

    /// Waits until the child exits.
    pub fn wait_for_exit(&self) -> io::Result<ExitStatus> {
        wait_until(&format!("`{}` to exit", self.name), || self.exit_status()).map_err(|error| self.with_output(&error))
    }

    fn with_output(&self, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{error}; its output:\n{}", self.output()))
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut child = self.child();
        let _ = child.kill();
        let _ = child.wait();
        if thread::panicking() {
            eprintln!("---- output of `{}` (process {}) ----\n{}", self.name, child.id(), self.output());
        }
    }
}

mod hook {
    #![allow(unsafe_code)]

    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use rustix::io::Errno;
    use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

    /// Has the kernel send the child a signal when the thread that spawns it ends.
    pub fn die_with_spawning_thread(command: &mut Command, signal: Signal) {
        let parent = getpid();
        let hook = move || {
            set_parent_process_death_signal(Some(signal))?;
            // No signal comes for a parent that died before it was asked for.
            if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
        };
        // SAFETY: the hook makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(hook) };
    }
}
