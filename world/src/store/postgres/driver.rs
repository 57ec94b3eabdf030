//! Waiting for a server, and never for ever. The blocking `postgres` crate has no way to give up a wait.

use std::time::Duration;

use anyhow::Result;
use tokio::runtime::{Builder, Runtime};

use crate::store::fault::NoAnswer;

/// How long a connection that is being closed may take to say goodbye.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

/// The runtime of one connection, which works only during [`run`](Self::run). Dropping it closes the socket.
pub struct Driver {
    /// This is `None` only while the driver is being dropped.
    runtime: Option<Runtime>,
}

impl Driver {
    pub fn new() -> Result<Self> {
        Ok(Self { runtime: Some(Builder::new_current_thread().enable_all().build()?) })
    }

    /// Runs `work` to its end, or fails with [`NoAnswer`] after `timeout`.
    pub fn run<T>(&self, timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let in_time = async { tokio::time::timeout(timeout, work).await.ok() };
        self.runtime.as_ref().and_then(|runtime| runtime.block_on(in_time)).ok_or(NoAnswer(timeout))?
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        _ = self.run(CLOSE_TIMEOUT, async {
            while tokio::runtime::Handle::current().metrics().num_alive_tasks() > 0 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        });
        // Dropping the runtime would wait for a look-up of the server's name.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
