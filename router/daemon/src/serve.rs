//! Start-up, from settings to running threads.

use anyhow::{Context, Result, anyhow, bail};
use net64_attach::umem::Umem;
use net64_engine::{Engine, Policy, Shared, session_file_words};
use net64_userspace::uring;
use rustix::thread::CapabilitySet;

use crate::backend::Xdp;
use crate::control::{Control, Listeners, Resources};
use crate::estate::Estate;
use crate::site::Site;
use crate::status::Backend;
use crate::sys::{raise_descriptor_limit, random};
use crate::takeover::{Predecessor, Step};
use crate::threads::{Alarms, Pinning, Threads};
use crate::{BackendChoice, Config, Plan, Source, Supervisor, privileges};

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

/// Runs a router until its supervisor ends it, or another takes over.
pub fn serve(config: &Config, supervisor: &mut dyn Supervisor) -> Result<()> {
    config.check().map_err(|fault| anyhow!(fault.reason))?;
    Pinning::new(&config.pin)?;
    let site = Site::find(config)?;
    // Before anything touches the interface, so that a second router started by mistake disturbs nothing.
    let (listeners, mut predecessor) = Listeners::open(config)?;
    // Each node takes a descriptor for each loop, and each port one for each address.
    raise_descriptor_limit();

    let has_xdp = predecessor.as_ref().is_some_and(|it| it.link.is_some());
    let mut attempt =
        |mode, reason: &str| serve_with(mode, reason, config, &site, &listeners, &mut predecessor, supervisor);
    let modes: &[Mode] = match config.backend {
        // It is better that the running router goes on than that a slower one replaces it.
        BackendChoice::Auto if has_xdp => &[Mode::Xdp],
        BackendChoice::Auto => &[Mode::Xdp, Mode::IoUring, Mode::Socket],
        BackendChoice::Xdp => &[Mode::Xdp],
        BackendChoice::IoUring => &[Mode::IoUring],
        BackendChoice::Socket => &[Mode::Socket],
    };
    let mut passed_over = Vec::new();
    for &mode in modes {
        let reason = if passed_over.is_empty() { "it was asked for".to_owned() } else { passed_over.join("; ") };
        match attempt(mode, &reason) {
            Ok(()) => return Ok(()),
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Unavailable(why)) => {
                let verb = if modes.len() > 1 { "passed over" } else { "cannot use" };
                passed_over.push(format!("{verb} the {} backend: {why:#}", mode.name()))
            }
        }
    }
    bail!(passed_over.join("; "))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Xdp,
    IoUring,
    Socket,
}

impl Mode {
    /// As `--backend` has it.
    fn name(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::IoUring => "io-uring",
            Self::Socket => "socket",
        }
    }
}

/// `reason` says why this mode is tried. XDP gives a reason of its own, for the mode that the driver allows.
fn serve_with(
    mode: Mode,
    reason: &str,
    config: &Config,
    site: &Site,
    listeners: &Listeners,
    predecessor: &mut Option<Predecessor>,
    supervisor: &mut dyn Supervisor,
) -> Result<(), Failure> {
    let link = predecessor.as_ref().and_then(|predecessor| predecessor.link.as_ref());
    let xdp = (mode == Mode::Xdp).then(|| Xdp::start(site, config, link));
    let (xdp, queues) = xdp.transpose().map_err(Failure::Unavailable)?.unzip();
    let needed = privileges::needed(config, xdp.is_some());
    // io_uring's rings count as locked memory.
    privileges::give_up(config, needed | CapabilitySet::IPC_LOCK, listeners.folder())?;
    let reason = if xdp.is_some() { "" } else { reason };
    let io_uring = mode == Mode::IoUring;
    if io_uring {
        uring::probe()?;
    }
    let source = queues.map_or(if io_uring { Source::IoUring } else { Source::Sockets }, Source::Queues);
    let plan = Plan::new(config, source, std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32));
    let on_nic = xdp.is_some() && site.interface.as_ref().is_some_and(|interface| !interface.software);
    let layout = if on_nic { plan.layout_for_nic() } else { plan.layout() }?;
    let (tx_threads, kernel_frames) = (plan.tx_threads, plan.sizes.kernel_frames);

    let remains = if predecessor.is_none() { Estate::remains(listeners.control()) } else { None };
    let old_key = predecessor.as_ref().map(|it| it.hash_key).or(remains.as_ref().map(|(state, _)| state.hash_key));
    let hash_key = old_key.map_or_else(random, Ok)?;
    let max_tokens = if config.routes_by_token() { config.max_sessions } else { 0 };
    let policy = Policy { hash_key, first_generation: random()?, max_tokens, ..config.policy.clone() };
    let (estate, register) = Estate::new(listeners.control(), session_file_words(&layout, &policy), old_key.is_some())?;
    let guard = xdp.as_ref().map(|xdp| xdp.program.guard()).transpose()?;
    let shared = Shared { guard: guard.map(|words| Box::new(words) as _), register: Some(Box::new(register)) };
    let (umem, engine) = Pinning::new(&config.pin)?.on_core_of(0, || {
        let umem = Umem::new(layout.receive_bytes, layout.send_bytes, layout.max_nodes.into()).with_context(|| {
            format!(
                "cannot allocate {} MiB of frames; lower --max-nodes or --node-frames",
                layout.frame_memory_bytes() >> 20
            )
        })?;
        Ok((umem, Engine::new(layout, policy, shared)?))
    })?;

    let alarms = Alarms::new(&layout)?;
    std::thread::scope(|scope| {
        let (engine, umem, alarms, estate) = (&engine, &umem, &alarms, &estate);
        let threads = Threads::start(scope, engine, umem.memory(), alarms, io_uring, tx_threads, config)?;
        let resources = Resources { config, engine, umem, alarms, estate, hash_key, kernel_frames, tx_threads };
        let backend = if io_uring { Backend::IoUring } else { Backend::Socket };
        let mut control = Control::new(resources, site.clone(), xdp, backend, reason.to_owned(), threads)?;
        predecessor.as_mut().map(|predecessor| predecessor.ask::<()>(Step::Release)).transpose()?;
        control.start_xdp().map_err(Failure::Unavailable)?;
        privileges::keep_only(needed | CapabilitySet::DAC_OVERRIDE)?;
        match predecessor.take() {
            Some(mut predecessor) => control.take_over(&mut predecessor, listeners)?,
            None => control.recover(remains)?,
        }
        Ok(control.run(listeners, supervisor)?)
    })
}
