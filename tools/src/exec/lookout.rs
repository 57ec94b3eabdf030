//! Tells the user of a program that the preload library has not reached, and that therefore cannot say so itself.
//!
//! It looks from outside, at the program and all that it starts, for ports that should be a node's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use net64_abi::preload::{Binding, THREAD_NAME};
use net64_node::Error;
use net64_node::preload::{Caller, Ticket};
use procfs::process::{FDTarget, MMapPath, Process};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};

use crate::text::say;

/// The pause between two looks grows by half from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// How long the library may take to start its thread, once a port is bound.
const START_TIME: Duration = Duration::from_millis(200);

/// How long the lookout goes on once it has found a node, because a script may start more servers.
const AFTER_NODE: Duration = Duration::from_secs(60);

/// How long it goes on for the processes that the program has left behind. It keeps their standard error open meanwhile.
const AFTER_END: Duration = Duration::from_secs(3);

/// The variable by which those processes are known. Its value is the program's pid.
pub(super) const MARK_VARIABLE: &str = "NET64_EXEC_PID";

/// The name of a standalone node's thread, as the kernel cuts it.
const STANDALONE_THREAD: &str = "net64-standalon";

pub struct Lookout {
    pid: Pid,
    /// It is readable once the program has ended.
    pidfd: OwnedFd,
    router: Caller,
}

impl Lookout {
    pub fn new(pid: Pid, control: Option<PathBuf>) -> std::io::Result<Self> {
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        Ok(Self { pid, pidfd, router: Caller::new(control, None, std::convert::identity) })
    }

    /// Returns when it has reported a process, or no longer expects to.
    pub fn keep(self) {
        let mut pause = FIRST_PAUSE;
        let mut suspects = BTreeMap::new();
        let mut give_up = None;
        let mut has_ended = false;
        while give_up.is_none_or(|time| Instant::now() < time) {
            if !has_ended && self.ends_within(if suspects.is_empty() { pause } else { START_TIME }) {
                has_ended = true;
                give_up = Some(Instant::now() + AFTER_END);
            }
            if has_ended {
                std::thread::sleep(START_TIME);
            }
            pause = pause.mul_f32(1.5).min(LONGEST_PAUSE);

            let (nodes, others): (Vec<_>, Vec<_>) =
                if has_ended { self.orphans() } else { self.family() }.into_iter().partition(is_node);
            if !nodes.is_empty() {
                give_up = give_up.or(Some(Instant::now() + AFTER_NODE));
            }
            let before = std::mem::take(&mut suspects);
            // A node's parent or child may have its socket too.
            let nodes_ports = Vec::from_iter(nodes.iter().flat_map(ports_of));
            for process in &others {
                let name = process.stat().map(|stat| stat.comm).unwrap_or_default();
                let ports =
                    ports_of(process).into_iter().filter(|port| !nodes_ports.contains(port) && self.is_routers(*port));
                suspects.extend(ports.map(|port| (port, name.clone())));
            }
            if (has_ended && others.is_empty()) || (!suspects.is_empty() && suspects == before) {
                return suspects.iter().for_each(|(&port, name)| report(port, name));
            }
        }
    }

    fn ends_within(&self, time: Duration) -> bool {
        let time = Timespec::try_from(time).unwrap_or_default();
        rustix::event::poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&time)).is_ok_and(|ready| ready > 0)
    }

    /// Returns the program's process and its descendants.
    fn family(&self) -> Vec<Process> {
        let mut family = Vec::new();
        let mut pids = vec![self.pid.as_raw_pid()];
        while let Some(pid) = pids.pop() {
            let Ok(process) = Process::new(pid) else { continue };
            let tasks = process.tasks().into_iter().flatten().flatten();
            pids.extend(tasks.flat_map(|task| task.children()).flatten().map(u32::cast_signed));
            family.push(process);
        }
        family
    }

    /// Returns the processes that the program has left behind, as a daemon does.
    fn orphans(&self) -> Vec<Process> {
        let mark = self.pid.to_string();
        let is_marked = |process: &Process| {
            process
                .environ()
                .is_ok_and(|variables| variables.get(OsStr::new(MARK_VARIABLE)).is_some_and(|value| *value == *mark))
        };
        procfs::process::all_processes().into_iter().flatten().flatten().filter(is_marked).collect()
    }

    /// Whether a router would take this port. Without a router, any port but one that the kernel has chosen may be meant.
    fn is_routers(&self, port: u16) -> bool {
        match self.router.ask(Ticket::default(), &[Binding { ip: [0; _], socket: 0, port, is_active: 0, hop_limit: 0 }])
        {
            Err(Error::NoRouter { .. }) => !crate::bridge::ephemeral_ports().contains(&port),
            answer => answer.is_ok_and(|served| served.is_empty()),
        }
    }
}

/// Returns the ports of a process's UDP sockets.
fn ports_of(process: &Process) -> Vec<u16> {
    let descriptors = process.fd().into_iter().flatten().flatten();
    let inodes: Vec<_> =
        descriptors.filter_map(|fd| if let FDTarget::Socket(inode) = fd.target { Some(inode) } else { None }).collect();
    if inodes.is_empty() {
        return Vec::new();
    }
    let sockets = [process.udp(), process.udp6()].into_iter().flatten().flatten();
    sockets.filter(|socket| inodes.contains(&socket.inode)).map(|socket| socket.local_address.port()).collect()
}

/// Whether a process has the library's thread or a standalone node's, or a node's memory.
fn is_node(process: &Process) -> bool {
    let mut tasks = process.tasks().into_iter().flatten().flatten();
    let is_routers =
        |path: &MMapPath| matches!(path, MMapPath::Path(path) if path.to_string_lossy().starts_with("/memfd:net64"));
    tasks.any(|task| task.stat().is_ok_and(|stat| [THREAD_NAME, STANDALONE_THREAD].contains(&&stat.comm[..])))
        || process.maps().is_ok_and(|maps| maps.iter().any(|map| is_routers(&map.pathname)))
}

fn report(port: u16, name: &str) {
    say(format_args!(
        "port {port} is not accelerated or guarded: {name} does not bind it through the C library. It may be static, \
         32-bit, linked with musl or written in Go, or have lost LD_PRELOAD. It runs as before, and `net64 bridge` can guard it"
    ));
}
