//! Keeps replies to neighbours that never answer from using up the sockets' send buffers.
//!
//! A socket's send buffer is small, so that a node waits for a slow link and the device's queue drops nothing. But the
//! kernel also charges to it each reply that waits seconds for ARP, and a flood with forged sources on the link would
//! hold up every player. So the buffers grow by as much as the unresolved neighbours can hold.

use std::time::{Duration, Instant};

use net64_userspace::query::neighbours;
use tracing::warn;

use super::PortTable;
use crate::sys::PollSet;
use crate::threads::Threads;

/// The most that is added to a send buffer. With the kernel's defaults, all neighbours together hold less.
const MAX_EXTRA_BYTES: usize = 256 << 20;

/// The least time between two looks at the neighbours. On a slow link the sockets are full all the time.
const MIN_INTERVAL: Duration = Duration::from_millis(20);

/// How often the neighbours are looked at while the buffers are larger than usual.
const SHRINK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct SendRoom {
    extra_bytes: usize,
    last_look: Instant,
    next_look: Option<Instant>,
}

impl SendRoom {
    pub(super) fn new() -> Self {
        Self { extra_bytes: 0, last_look: Instant::now(), next_look: None }
    }

    /// Has the control thread woken when [`adjust`](Self::adjust) has work. The packet threads ring its bell too.
    pub(super) fn watch<T>(&self, set: &mut PollSet<'_, T>) {
        if let Some(due) = self.next_look {
            set.wake_by(due);
        }
    }

    /// Sizes the send buffers anew, if a socket has been full or they are due to shrink.
    pub(super) fn adjust(&mut self, threads: &Threads, ports: &PortTable<'_>) {
        if threads.take_full_socket() {
            self.next_look = Some(self.last_look + MIN_INTERVAL);
        }
        let now = Instant::now();
        if self.next_look.is_none_or(|due| now < due) {
            return;
        }

        if let Err(error) = self.resize(ports) {
            warn!("cannot size the sockets' send buffers: {error}");
        }
        self.last_look = now;
        self.next_look = (self.extra_bytes > 0).then_some(now + SHRINK_INTERVAL);
    }

    fn resize(&mut self, ports: &PortTable<'_>) -> std::io::Result<()> {
        let extra_bytes = neighbours::most_bytes_waiting()?.min(MAX_EXTRA_BYTES);
        if extra_bytes > 0 || self.extra_bytes > 0 {
            self.extra_bytes = extra_bytes;
            for socket in ports.served().flat_map(|port| port.sockets()) {
                socket.set_extra_send_room(extra_bytes)?;
            }
        }
        Ok(())
    }
}
