//! Asking `net64 run` for the shard's next process, so that a shard which is told to end can leave its players to that.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

/// Returns the `net64` that lies beside this program, or else the one on the `PATH`.
pub fn net64() -> PathBuf {
    let beside = std::env::current_exe().map(|this| this.with_file_name("net64"));
    beside.ok().filter(|beside| beside.exists()).unwrap_or_else(|| "net64".into())
}

/// The exit status of a `net64 deploy` that has kept the old build.
const BUILD_HAS_FAILED: i32 = 3;

/// Whether a shard will be replaced.
#[derive(Clone, Copy, PartialEq)]
pub enum Prospect {
    Coming,
    /// The next build does not work.
    Failed,
    /// There is no `net64 run`, or that is stopping.
    None,
}

/// Whether this process has been started to replace another. A stray one must not take a running shard over.
pub fn is_heir() -> bool {
    std::env::var_os("NET64_TAKEOVER").is_some_and(|value| value == "1")
}

/// A `net64 deploy` of one shard.
pub struct Replacement(Child);

impl Replacement {
    pub fn ask_for(index: u8) -> Option<Self> {
        let mut command = Command::new(net64());
        command.args(["deploy", &format!("--node={index}")]).stderr(Stdio::null());
        command.spawn().ok().map(Self)
    }

    pub fn prospect(&mut self) -> Prospect {
        match self.0.try_wait() {
            Ok(None) => Prospect::Coming,
            Ok(Some(status)) if status.code() == Some(BUILD_HAS_FAILED) => Prospect::Failed,
            _ => Prospect::None,
        }
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
