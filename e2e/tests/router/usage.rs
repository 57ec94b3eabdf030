//! What a process takes of its host.

use std::fs;
use std::time::Duration;

use net64_testbed::{Process, wait_until};

#[derive(Debug)]
pub struct Usage {
    descriptors: usize,
    mappings: usize,
    /// KiB of its own, apart from frames and files.
    memory: u64,
}

/// A field of a process's or a thread's `status`.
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

    /// The allocator and the tables may keep a little more.
    pub fn is_level_with(&self, before: &Self) -> bool {
        self.descriptors <= before.descriptors && self.mappings == before.mappings && self.memory <= before.memory + 512
    }

    /// Waits for a fifth of a second in which it uses under a tenth of a core.
    pub fn assert_goes_idle(process: &Process) {
        let nanos = || -> u64 {
            let tasks = fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten();
            let ticks =
                |stat: String| stat.split(' ').skip(13).take(2).map(|it| it.parse::<u64>().unwrap()).sum::<u64>();
            tasks.map(|task| ticks(fs::read_to_string(task.path().join("stat")).unwrap())).sum::<u64>() * 10_000_000
        };
        let is_idle = || {
            let before = nanos();
            std::thread::sleep(Duration::from_millis(200));
            (nanos() - before < 20_000_000).then_some(())
        };
        wait_until("the router to go idle", is_idle).unwrap();
    }
}
