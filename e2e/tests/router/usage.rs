//! What a process takes of its host.

use std::fs;
use std::time::Duration;

use net64_e2e::until;
use net64_testbed::Process;

/// A snapshot of a process's descriptors, shared mappings and memory.
#[derive(Debug)]
pub struct Usage {
    descriptors: usize,
    mappings: usize,
    /// The process's own memory in KiB, apart from frames and files.
    memory: u64,
}

/// Returns a field of a process's or a thread's `status`.
pub fn field(status: &str, name: &str) -> String {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim().to_owned()
}

impl Usage {
    pub fn of(process: &Process) -> Self {
        let read = |name| fs::read_to_string(format!("/proc/{}/{name}", process.pid())).unwrap();
        Self {
            descriptors: fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap().count(),
            mappings: read("maps").matches("memfd:").count(),
            memory: field(&read("status"), "RssAnon").trim_end_matches(" kB").parse().unwrap(),
        }
    }

    /// Returns whether nothing has leaked since `before`. The allocator and the tables may keep a little more memory.
    pub fn is_level_with(&self, before: &Self) -> bool {
        self.descriptors <= before.descriptors && self.mappings == before.mappings && self.memory <= before.memory + 512
    }

    /// Waits for a fifth of a second in which the process uses under a tenth of a core.
    pub fn assert_goes_idle(process: &Process) {
        let cpu_time_ns = || -> u64 {
            let tasks = fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten();
            let ticks =
                |stat: String| stat.split(' ').skip(13).take(2).map(|it| it.parse::<u64>().unwrap()).sum::<u64>();
            tasks.map(|task| ticks(fs::read_to_string(task.path().join("stat")).unwrap())).sum::<u64>() * 10_000_000
        };
        until("the router to go idle", || {
            let before = cpu_time_ns();
            std::thread::sleep(Duration::from_millis(200));
            cpu_time_ns() - before < 20_000_000
        });
    }
}
