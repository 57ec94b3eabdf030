//! Asking `net64 run` for the shard's next process, so that a shard which is told to end can leave its players to that.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

/// Returns the `net64` that lies beside this program, or else the one on the `PATH`.
pub fn net64() -> PathBuf {
    let beside = std::env::current_exe().map(|this| this.with_file_name("net64"));
    beside.ok().filter(|beside| beside.exists()).unwrap_or_else(|| "net64".into())
}

/// A `net64 deploy` of one shard.
pub struct Replacement(Child);

impl Replacement {
    pub fn ask_for(index: u8) -> Option<Self> {
        let mut command = Command::new(net64());
        command.args(["deploy", &format!("--node={index}")]).stderr(Stdio::null());
        command.spawn().ok().map(Self)
    }

    /// Whether a replacement may still come. None does without a `net64 run`, or from one that is stopping.
    pub fn is_coming(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
