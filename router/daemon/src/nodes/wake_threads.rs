//! A thread for each isolated user, which wakes that user's nodes while they are too costly for a loop to wake.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net64_engine::UserWakes;
use tracing::warn;

use crate::sys::spawn_unprivileged;

/// How often the log may say that one user's nodes are costly to wake.
const WARNING_INTERVAL: Duration = Duration::from_secs(3600);

/// The threads, by user. Dropping this ends them.
#[derive(Default)]
pub(super) struct WakeThreads(BTreeMap<Option<u32>, Arc<UserWakes>>);

impl WakeThreads {
    /// Returns what a user's nodes share, and starts its thread on the first call.
    pub(super) fn of(&mut self, user: Option<u32>) -> io::Result<Arc<UserWakes>> {
        if let Some(wakes) = self.0.get(&user) {
            return Ok(wakes.clone());
        }
        let wakes = Arc::new(UserWakes::default());
        let shared = wakes.clone();
        spawn_unprivileged("net64-wake", move || run(&shared, user))?;
        self.0.insert(user, wakes.clone());
        Ok(wakes)
    }
}

fn run(wakes: &UserWakes, user: Option<u32>) {
    let whose = user.map_or("an unknown user".to_owned(), |user| format!("user {user}"));
    let mut last_warning: Option<Instant> = None;
    wakes.run(|| {
        if last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            last_warning = Some(Instant::now());
            warn!("the nodes of {whose} are costly to wake, so a thread of their own wakes them for a while");
        }
    });
}

impl Drop for WakeThreads {
    fn drop(&mut self) {
        for wakes in self.0.values() {
            wakes.stop();
        }
    }
}
