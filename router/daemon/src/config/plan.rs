//! How many threads and frames a router gets on a host.

use net64_engine::{Layout, LayoutError, Sizes};
use net64_userspace::uring;
use net64_userspace::xdp::QUEUE_FRAMES;

use super::settings::{Config, TxPlacement};

/// Every node has a lane to every loop, with frames of its own, so more loops than this cost much and seldom help.
const DEFAULT_MAX_LOOPS: u32 = 16;

/// What brings the packets.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// AF_XDP, on this many queues.
    Queues(u32),
    /// Kernel sockets, through io_uring.
    IoUring,
    /// Kernel sockets, through `recvmmsg`.
    Sockets,
}

/// A router's threads and sizes on one host. Unless it is told otherwise, a router leaves half of its cores to the nodes.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Whether TX workers get threads of their own.
    pub tx_threads: bool,
    /// The engine's sizes, which include the number of receive loops.
    pub sizes: Sizes,
}

impl Plan {
    /// Makes the plan of a router that may use this many cores.
    pub fn new(config: &Config, source: Source, cores: u32) -> Self {
        // Cores that are named are the router's half.
        let cores = if config.pin.is_empty() { cores } else { 2 * config.pin.len() as u32 };
        let loops = match source {
            Source::Queues(queues) => config.loops.unwrap_or((cores / 2).clamp(1, DEFAULT_MAX_LOOPS)).min(queues),
            Source::IoUring | Source::Sockets => config.loops.unwrap_or(1),
        };
        let kernel_frames = match source {
            Source::Queues(queues) => queues.div_ceil(loops.max(1)).saturating_mul(QUEUE_FRAMES),
            Source::IoUring => uring::KERNEL_FRAMES,
            Source::Sockets => 0,
        };
        let tx_threads = match config.tx_worker {
            TxPlacement::Auto => loops <= cores / 4,
            TxPlacement::Inline => false,
            TxPlacement::Thread => true,
        };

        let Config { max_nodes, node_frames, max_sessions, .. } = *config;
        Self { tx_threads, sizes: Sizes { max_nodes, node_frames, max_sessions, loops, kernel_frames } }
    }

    /// Lays out the frames.
    pub fn layout(&self) -> Result<Layout, LayoutError> {
        Layout::new(self.sizes)
    }

    /// Lays out the frames for XDP on hardware, which needs them further apart.
    pub fn layout_for_nic(&self) -> Result<Layout, LayoutError> {
        Layout::for_nic(self.sizes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_follow_the_cores_allowed() {
        let plan = |source, cores| {
            let Plan { sizes, tx_threads } = Plan::new(&Config::default(), source, cores);
            (sizes.loops, tx_threads)
        };
        assert_eq!(plan(Source::Queues(8), 1), (1, false));
        assert_eq!(plan(Source::Queues(8), 2), (1, false));
        assert_eq!(plan(Source::Queues(8), 16), (8, false));
        assert_eq!(plan(Source::Queues(8), 32), (8, true));
        assert_eq!(plan(Source::Queues(128), 256), (16, true));
        assert_eq!(plan(Source::Sockets, 2), (1, false));
        assert_eq!(plan(Source::IoUring, 4), (1, true));
    }

    #[test]
    fn cores_that_are_named_are_all_used() {
        let plan = |queues| {
            let config = Config { pin: vec![4, 5, 6, 7], ..Config::default() };
            let Plan { sizes, tx_threads } = Plan::new(&config, Source::Queues(queues), 64);
            (sizes.loops, tx_threads)
        };
        assert_eq!(plan(8), (4, false));
        assert_eq!(plan(2), (2, true));
    }
}
