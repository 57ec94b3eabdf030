//! Start-up, from settings to running threads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use net64_attach::clock::real_time;
use net64_attach::umem::Umem;
use net64_engine::{Engine, ExternalMemory, Layout, Policy, session_file_words};
use net64_userspace::uring;
use rustix::thread::CapabilitySet;
use tracing::info;

use crate::config::{BackendChoice, Config, Plan, Source};
use crate::control::Control;
use crate::datapath::{BackendInUse, Datapath, QueueSetup, ServedAddresses, StartedProgram, XdpPath, XdpProgram};
use crate::listeners::{ControlPath, Listeners};
use crate::lists::StateFolder;
use crate::privileges::{self, Account};
use crate::protocol::admin::router_answers;
use crate::protocol::status::Backend;
use crate::router::{Resources, Router};
use crate::state::{LastRouter, PreviousState, StateFiles};
use crate::supervisor::Supervisor;
use crate::sys::{available_memory, current_user, raise_descriptor_limit, random};
use crate::threads::{Pinning, ThreadSetup, Threads};
use crate::upgrade::{self, Predecessor};
use crate::users::Users;

/// How long a router waits for the control path while the router that has it does not answer. One that was killed has it
/// until the kernel has freed its memory.
const CONTROL_PATH_TIMEOUT: Duration = Duration::from_secs(5);
const CONTROL_PATH_RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// Runs a router until its supervisor ends it, or another takes over.
pub fn serve(config: &Config, supervisor: &mut dyn Supervisor) -> Result<()> {
    config.check().map_err(|fault| anyhow!(fault.reason))?;
    let pinning = Pinning::new(&config.pin)?;
    let addresses = ServedAddresses::find(config)?;
    let users = Users::find(config)?;
    // This comes before anything touches the interface, so that a second router started by mistake disturbs nothing.
    let (listeners, predecessor) = open_listeners(config, &users)?;
    let state_folder = StateFolder::prepare(config, listeners.control().path())?;
    // Each node takes descriptors for each loop, and each port for each address and loop.
    raise_descriptor_limit();

    let modes = modes_to_try(config, predecessor.as_ref());
    let mut startup = Startup { config, users, pinning, addresses, predecessor, listeners, state_folder };
    let mut passed_over = Vec::new();
    for &mode in modes {
        let reason = if passed_over.is_empty() { "it was asked for".to_owned() } else { passed_over.join("; ") };
        match startup.serve_with(mode, reason, supervisor) {
            Ok(()) => return Ok(()),
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Unavailable(why)) => {
                let verb = if modes.len() > 1 { "passed over" } else { "cannot use" };
                passed_over.push(format!("{verb} the {} backend: {why:#}", mode.name()));
            }
        }
    }
    bail!(passed_over.join("; "))
}

/// Takes the control path. With `--takeover`, it also returns the router that has the path, if one does.
fn open_listeners(config: &Config, users: &Users) -> Result<(Listeners, Option<Predecessor>)> {
    let account = Account::to_become(config)?;
    let mut control = ControlPath::prepare(config)?;
    let deadline = Instant::now() + CONTROL_PATH_TIMEOUT;
    loop {
        if let Some(listeners) = Listeners::open(config, &control, users, account)? {
            if config.takeover {
                info!(
                    "there is no router to take over from at {}, so this one starts as usual",
                    control.path().display()
                );
            }
            return Ok((listeners, None));
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() || router_answers(control.path(), left) {
            break;
        }
        std::thread::sleep(CONTROL_PATH_RETRY_INTERVAL);
        // A router that stops cleanly takes its folder with it.
        if !control.folder().is_dir() {
            control = ControlPath::prepare(config)?;
        }
    }

    let shown = control.path().display();
    ensure!(
        config.takeover,
        "a router is already running at {shown}: stop it, replace it with --takeover, or give this one another \
         --control path"
    );
    let user = account.map_or_else(current_user, |account| account.user);
    let (predecessor, shared) = Predecessor::connect(control.path(), user)
        .with_context(|| format!("cannot take over from the router at {shown}"))?;
    Ok((Listeners::open_beside(config, &control, users, shared)?, Some(predecessor)))
}

/// A backend that start-up can try.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Xdp,
    IoUring,
    Socket,
}

impl Mode {
    /// Returns the mode's name as `--backend` has it.
    fn name(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::IoUring => "io-uring",
            Self::Socket => "socket",
        }
    }
}

fn modes_to_try(config: &Config, predecessor: Option<&Predecessor>) -> &'static [Mode] {
    match config.backend {
        // No other backend would run the filter.
        BackendChoice::Auto if config.xdp_filter.is_some() => &[Mode::Xdp],
        // It is better that a running router with XDP goes on than that a slower one replaces it.
        BackendChoice::Auto if predecessor.is_some_and(|old| !old.links().is_empty()) => &[Mode::Xdp],
        // Sockets are faster than io_uring, and can always be had.
        BackendChoice::Auto => &[Mode::Xdp, Mode::Socket],
        BackendChoice::Xdp => &[Mode::Xdp],
        BackendChoice::IoUring => &[Mode::IoUring],
        BackendChoice::Socket => &[Mode::Socket],
    }
}

/// Why one attempt to serve ended early.
enum Failure {
    /// This backend cannot be had here, and the host is as it was.
    Unavailable(anyhow::Error),
    Fatal(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        if error.is::<uring::Unavailable>() { Self::Unavailable(error) } else { Self::Fatal(error) }
    }
}

/// What all attempts to serve have in common.
struct Startup<'a> {
    config: &'a Config,
    users: Users,
    pinning: Pinning<'a>,
    addresses: ServedAddresses,
    /// The running router to take over from, if there is one.
    predecessor: Option<Predecessor>,
    listeners: Listeners,
    state_folder: StateFolder,
}

/// The memory and the files of one attempt to serve.
struct Storage {
    engine: Engine,
    umem: Arc<Umem>,
    files: StateFiles,
    hash_key: [u64; 7],
}

impl Startup<'_> {
    /// Runs the router with one backend. `reason` says why that is tried; XDP finds a reason of its own, for the mode that
    /// the driver allows.
    fn serve_with(&mut self, mode: Mode, reason: String, supervisor: &mut dyn Supervisor) -> Result<(), Failure> {
        let config = self.config;
        let io_uring = mode == Mode::IoUring;
        let xdp = if mode == Mode::Xdp { Some(self.attach_xdp().map_err(Failure::Unavailable)?) } else { None };

        let mut needed = privileges::needed(config, xdp.is_some());
        if config.user.is_none() && current_user() == 0 && self.state_folder.belongs_to_a_user() {
            needed |= CapabilitySet::DAC_OVERRIDE;
        }
        // io_uring's rings count as locked memory.
        privileges::give_up(config, needed | CapabilitySet::IPC_LOCK, self.listeners.control().folder())?;
        if io_uring {
            uring::probe()?;
        }

        let (plan, layout) = plan_for(config, mode, xdp.as_ref()).map_err(Failure::Unavailable)?;
        let previous = match self.predecessor {
            Some(_) => None,
            None => StateFiles::read_previous(self.listeners.control().path()),
        };
        let Storage { engine, umem, files, hash_key } = &self.allocate(layout, xdp.as_ref(), previous.as_ref())?;

        let thread_setup = ThreadSetup {
            engine,
            umem,
            io_uring,
            tx_threads: plan.tx_threads,
            wait: config.wait,
            coalesce: config.coalesce,
            pinning: self.pinning,
        };
        let queue_setup = QueueSetup { umem, layout: engine.layout(), busy_poll: config.busy_poll };
        let kernel_backend =
            BackendInUse { backend: if io_uring { Backend::IoUring } else { Backend::Socket }, reason };

        std::thread::scope(|scope| {
            let started = Duration::from_nanos(real_time());
            let threads = &Threads::start(scope, &thread_setup)?;
            let xdp = xdp.zip(config.iface.clone());
            let xdp = xdp.map(|(started, name)| XdpPath::new(started, queue_setup, name, config.backend, threads));
            let datapath = Datapath::new(self.addresses.clone(), xdp, kernel_backend, engine, threads);
            let resources = Resources { started, engine, umem, threads, files, hash_key: *hash_key };
            let mut router = Router::new(config, self.users.clone(), self.state_folder.clone(), datapath, resources)?;

            if let Some(predecessor) = &mut self.predecessor {
                predecessor.prepare(&mut router)?;
            }
            router.datapath_mut().start(config).map_err(Failure::Unavailable)?;
            privileges::keep_only(needed | CapabilitySet::DAC_OVERRIDE)?;

            match self.predecessor.take() {
                Some(predecessor) => predecessor.take_over(&mut router, &mut self.listeners)?,
                None => upgrade::recover(&mut router, previous)?,
            }
            Ok(Control::new(router, &mut self.listeners, supervisor)?.run()?)
        })
    }

    fn attach_xdp(&self) -> Result<StartedProgram> {
        XdpProgram::start(&self.addresses, self.config, self.predecessor.as_ref().map_or(&[], Predecessor::links))
    }

    /// Makes the state files, the frames and the engine. `previous` is what a crashed router left.
    fn allocate(
        &self,
        layout: Layout,
        xdp: Option<&StartedProgram>,
        previous: Option<&PreviousState>,
    ) -> Result<Storage> {
        let config = self.config;
        let old_key = match &self.predecessor {
            Some(predecessor) => Some(predecessor.hash_key()),
            None => previous.map(|previous| previous.saved.hash_key),
        };
        let hash_key = match old_key {
            Some(key) => key,
            None => random()?,
        };
        let max_tokens = if config.routes_by_token() { config.max_sessions } else { 0 };
        let policy = Policy {
            hash_key,
            first_generation: random()?,
            max_tokens,
            is_loopback_only: config.is_loopback_only(),
            ..config.policy.clone()
        };

        let words = session_file_words(&layout, &policy);
        let last_router = match (&self.predecessor, previous) {
            (Some(_), _) => LastRouter::Running,
            (None, previous) => LastRouter::Gone(previous),
        };
        let (files, session_file) = StateFiles::new(self.listeners.control().path(), words, last_router)?;
        let mut shared = ExternalMemory { guard: None, session_file: Some(Box::new(session_file)) };
        if let Some(xdp) = xdp {
            shared.guard = Some(Box::new(xdp.program.map_guard()?));
        }

        // Memory comes from the NUMA node of the core that allocates it.
        self.pinning.on_core_of(0, || {
            let umem =
                Umem::new(layout.receive_bytes, layout.send_bytes, layout.max_nodes.into()).with_context(|| {
                    let mib = layout.frame_memory_bytes() >> 20;
                    format!("cannot allocate {mib} MiB of frames; lower --max-nodes or --node-frames")
                })?;
            #[expect(
                clippy::arc_with_non_send_sync,
                reason = "shares go to the receive loops, inside a `MovableWorker`"
            )]
            let umem = Arc::new(umem);
            Ok(Storage { engine: Engine::new(layout, policy, shared)?, umem, files, hash_key })
        })
    }
}

/// Decides how many threads and frames the router gets on this host, and where the frames go.
fn plan_for(config: &Config, mode: Mode, xdp: Option<&StartedProgram>) -> Result<(Plan, Layout)> {
    let source = match xdp {
        Some(xdp) => Source::Queues(xdp.queues),
        None if mode == Mode::IoUring => Source::IoUring,
        None => Source::Sockets,
    };
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    Plan::fitting(config, source, cores, available_memory())
}
