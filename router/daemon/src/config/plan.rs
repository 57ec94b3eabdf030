//! How many threads and frames a router gets on a host.

use anyhow::{Result, anyhow};
use net64_engine::{Layout, LayoutError, Sizes};
use net64_userspace::uring;

use super::queues::Queues;
use super::settings::{Config, TxPlacement};

/// Every node has a lane to every loop, with frames of its own, so more loops than this cost much and seldom help.
const DEFAULT_MAX_LOOPS: u32 = 16;

/// A router for many nodes runs fewer loops, so that they have no more lanes than this, down to [`LOOPS_FOR_MANY_NODES`].
const DEFAULT_MAX_LANES: u32 = 256;
const LOOPS_FOR_MANY_NODES: u32 = 4;

/// About what a router takes whatever its sizes: its code, its threads and the XDP program.
const BASE_BYTES: u64 = 10 << 20;

/// About what a session takes once it has been opened.
const SESSION_BYTES: u64 = 170;

/// What brings the packets.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// AF_XDP, on these queues.
    Queues(Queues),
    /// Kernel sockets, through io_uring.
    IoUring,
    /// Kernel sockets, through `recvmmsg`.
    Sockets,
}

/// The memory that a router takes when it starts.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// All that the host loses: the frames, the tables, and what the kernel keeps for the queues.
    pub total_bytes: u64,
    /// The receive area and the send areas.
    pub frame_bytes: u64,
    /// What counts against the limit on locked memory. That counts the send areas once for each loop and wire.
    pub locked_bytes: u64,
}

impl Footprint {
    pub(crate) fn of(layout: &Layout, queues: Option<Queues>) -> Self {
        let frames = layout.frame_memory_bytes();
        let windows = || queues.into_iter().flat_map(|queues| queues.windows(layout));
        let in_kernel: u64 = windows().map(|window| window.kernel_bytes(frames)).sum();
        Self {
            total_bytes: BASE_BYTES + u64::from(frames) + layout.table_bytes() + in_kernel,
            frame_bytes: frames.into(),
            locked_bytes: windows().map(|window| u64::from(window.locked_bytes(frames))).sum(),
        }
    }
}

/// A router's threads and sizes on one host. Unless it is told otherwise, a router leaves half of its cores to the nodes.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Whether TX workers get threads of their own.
    pub tx_threads: bool,
    /// The engine's sizes, which include the number of receive loops.
    pub sizes: Sizes,
    queues: Option<Queues>,
}

impl Plan {
    /// Makes the plan of a router that may use this many cores.
    pub fn new(config: &Config, source: Source, cores: u32) -> Self {
        // Cores that are named are the router's half.
        let cores = if config.pin.is_empty() { cores } else { 2 * config.pin.len() as u32 };
        let (loops, queues) = match source {
            Source::Queues(queues) => {
                let most = (DEFAULT_MAX_LANES / u32::from(config.max_nodes.max(1)))
                    .clamp(LOOPS_FOR_MANY_NODES, DEFAULT_MAX_LOOPS);
                let wanted = config.loops.unwrap_or((cores / 2).clamp(1, most));
                (wanted.min(queues.receiving).min(queues.sending), Some(queues))
            }
            Source::IoUring | Source::Sockets => (config.loops.unwrap_or(1), None),
        };
        let kernel_frames = if matches!(source, Source::IoUring) { uring::KERNEL_FRAMES } else { 0 };
        let tx_threads = match config.tx_worker {
            TxPlacement::Auto => loops <= cores / 4,
            TxPlacement::Inline => false,
            TxPlacement::Thread => true,
        };

        let Config { max_nodes, node_frames, max_sessions, .. } = *config;
        Self { tx_threads, sizes: Sizes { max_nodes, node_frames, max_sessions, loops, kernel_frames }, queues }
    }

    /// Makes a plan that fits in the `available` memory with all of its sessions open, or says why there is none. Unless
    /// the number of loops was set, it tries fewer.
    pub fn fitting(config: &Config, source: Source, cores: u32, available: Option<u64>) -> Result<(Self, Layout)> {
        let mut plan = Self::new(config, source, cores);
        loop {
            let outcome = plan.layout().map_err(Into::into).and_then(|layout| {
                let needed = plan.footprint(&layout).total_bytes + u64::from(config.max_sessions) * SESSION_BYTES;
                match available {
                    Some(available) if needed > available => Err(anyhow!(
                        "it would take {} MiB of memory, and {} MiB are available: lower --max-nodes, --node-frames, \
                         --max-sessions or --loops, or the NIC's queues or rings with `ethtool -L` or `-G`",
                        needed >> 20,
                        available >> 20
                    )),
                    _ => Ok((plan, layout)),
                }
            });
            if outcome.is_ok() || config.loops.is_some() || plan.sizes.loops <= 1 {
                return outcome;
            }
            plan.sizes.loops /= 2;
        }
    }

    /// Lays out the frames.
    pub fn layout(&self) -> Result<Layout, LayoutError> {
        match self.queues {
            Some(queues) => Layout::with_queues(self.sizes, queues.frames(self.sizes.loops)),
            None => Layout::new(self.sizes),
        }
    }

    /// Works out the memory that a router with this plan and its layout takes.
    pub fn footprint(&self, layout: &Layout) -> Footprint {
        Footprint::of(layout, self.queues)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_follow_the_cores_allowed() {
        let plan = |source, cores| {
            let Plan { sizes, tx_threads, .. } = Plan::new(&Config::default(), source, cores);
            (sizes.loops, tx_threads)
        };
        assert_eq!(plan(Source::Queues(Queues::of_count(8)), 1), (1, false));
        assert_eq!(plan(Source::Queues(Queues::of_count(8)), 2), (1, false));
        assert_eq!(plan(Source::Queues(Queues::of_count(8)), 16), (8, false));
        assert_eq!(plan(Source::Queues(Queues::of_count(8)), 32), (8, true));
        assert_eq!(plan(Source::Queues(Queues::of_count(128)), 256), (16, true));
        assert_eq!(plan(Source::Sockets, 2), (1, false));
        assert_eq!(plan(Source::IoUring, 4), (1, true));
    }

    #[test]
    fn cores_that_are_named_are_all_used() {
        let plan = |queues| {
            let config = Config { pin: vec![4, 5, 6, 7], ..Config::default() };
            let Plan { sizes, tx_threads, .. } = Plan::new(&config, Source::Queues(Queues::of_count(queues)), 64);
            (sizes.loops, tx_threads)
        };
        assert_eq!(plan(8), (4, false));
        assert_eq!(plan(2), (2, true));
    }

    fn nic(queues: u32) -> Source {
        Source::Queues(Queues { nic_ring: Some(1024), ..Queues::of_count(queues) })
    }

    /// Returns the loops and the MiB of a router on a host with a core and a queue for each node.
    fn of_host(count: u16, available_mib: Option<u64>) -> Result<(u32, u64)> {
        let config = Config { max_nodes: count, ..Config::default() };
        let (plan, layout) =
            Plan::fitting(&config, nic(count.into()), count.into(), available_mib.map(|mib| mib << 20))?;
        Ok((layout.loops, plan.footprint(&layout).total_bytes >> 20))
    }

    #[test]
    fn memory_is_linear_in_queues_and_nodes() {
        let [(_, small), (_, large)] = [64, 256].map(|count| of_host(count, None).unwrap());
        assert!(small < 1024 && large <= 4 * small, "{small} and {large} MiB");
    }

    #[test]
    fn a_router_takes_fewer_loops_to_fit_and_says_if_none_does() {
        let (loops, mib) = of_host(64, None).unwrap();
        assert!(of_host(64, Some(mib)).unwrap().0 < loops);
        let error = of_host(64, Some(500)).unwrap_err().to_string();
        assert!(error.contains("500 MiB are available"), "{error}");
    }

    #[test]
    fn there_are_no_more_loops_than_queues_that_send() {
        let source = Source::Queues(Queues { sending: 1, ..Queues::of_count(4) });
        assert_eq!(Plan::new(&Config { loops: Some(4), ..Config::default() }, source, 8).sizes.loops, 1);
    }

    #[test]
    fn whatever_the_queues_become_their_windows_lie_apart_in_the_queue_frames() {
        let mut random = fastrand::Rng::with_seed(18);
        for _ in 0..300 {
            let [planned, now] = [(); 2].map(|()| Queues {
                wires: random.u32(1..=3),
                nic_ring: random.bool().then(|| random.u32(..=8192)),
                ..Queues::of_count(random.u32(1..=12))
            });
            let config = Config { loops: Some(random.u32(1..=8)), ..Config::default() };
            let layout = Plan::new(&config, Source::Queues(planned), 8).layout().unwrap();
            let mut banks: Vec<_> = now.windows(&layout).map(|window| window.frames).collect();
            banks.sort_by_key(|bank| bank.offset);
            let end = layout.queue_area(layout.loops as u8).offset;
            assert!(banks.windows(2).all(|pair| pair[0].offset + pair[0].len <= pair[1].offset), "{planned:?} {now:?}");
            assert!(banks.iter().all(|bank| bank.offset % (64 << 10) == 0 && bank.offset + bank.len <= end));
            assert!(planned.windows(&layout).all(|window| window.fill_frames > planned.nic_ring.unwrap_or(0)));
        }
    }
}
