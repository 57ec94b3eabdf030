//! An AF_XDP socket on every queue of every wire, in the fastest mode that works.
//!
//! Each wire is bound and closed by itself, because doing either can take a link down, and a bond's other members should
//! not notice.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use net64_abi::guard::MAX_QUEUES;
use net64_abi::packet::NIC_CHUNK_BYTES;
use net64_attach::umem::Umem;
use net64_engine::Layout;
use net64_userspace::interface::Interface;
use net64_userspace::xdp::{BindMode, Socket, SocketError};

use super::xdp_program::XdpProgram;
use crate::config::Queues;
use crate::protocol::status::Backend;
use crate::threads::Threads;

/// How long the packets that are on their way into or out of AF_XDP get, before its sockets are closed.
pub(super) const SETTLING_TIME: Duration = Duration::from_millis(10);

/// The fewest frames with which a queue is served. A default kernel socket holds about as many packets.
const MIN_FILL_FRAMES: u32 = 256;

/// How AF_XDP sockets are made.
#[derive(Clone, Copy)]
pub(crate) struct QueueSetup<'a> {
    pub(crate) umem: &'a Umem,
    pub(crate) layout: &'a Layout,
    pub(crate) busy_poll: bool,
}

/// Keeps track of the sockets, which the packet threads hold, and of the frames that closed ones left with the kernel.
pub(super) struct XdpQueues<'a> {
    /// The queues among which the frames are divided.
    shape: Queues,
    /// The device that has each wire number of `shape`.
    wires: Vec<Option<Wire>>,
    /// The indices of the devices that may still be using the frames of closed sockets. The kernel takes a zero-copy socket
    /// off its queue some time after the close.
    quarantined_for: Vec<u32>,
    setup: QueueSetup<'a>,
    threads: &'a Threads,
}

/// A device that has a wire number.
pub(super) struct Wire {
    pub(super) ifindex: u32,
    pub(super) binding: Option<Binding>,
}

/// How a wire's sockets are bound, and why.
#[derive(Clone)]
pub(super) struct Binding {
    pub(super) backend: Backend,
    pub(super) reason: String,
    queues: u32,
}

impl Binding {
    /// Whether there is a socket on each of the queues that the device has now, in the mode that the program has.
    pub(super) fn suits(&self, device: &Interface, program: &XdpProgram) -> bool {
        let has_mode = (self.backend == Backend::XdpGeneric) == program.why_not_native().is_some();
        device.up && program.is_on(device) && has_mode && self.queues == device.rx_queues()
    }
}

impl<'a> XdpQueues<'a> {
    pub(super) fn new(setup: QueueSetup<'a>, shape: Queues, threads: &'a Threads) -> Self {
        Self { shape, wires: Vec::new(), quarantined_for: Vec::new(), setup, threads }
    }

    pub(super) fn shape(&self) -> Queues {
        self.shape
    }

    /// Returns each wire, with its number.
    pub(super) fn wires(&self) -> impl Iterator<Item = (u8, &Wire)> {
        (0..).zip(&self.wires).filter_map(|(number, wire)| Some((number, wire.as_ref()?)))
    }

    /// Returns the binding of the slowest wire that has one.
    pub(super) fn slowest(&self) -> Option<&Binding> {
        self.wires().filter_map(|(_, wire)| wire.binding.as_ref()).max_by_key(|binding| binding.backend)
    }

    /// Returns whether the frames are divided in a way that has room for these queues.
    pub(super) fn has_room_for(&self, queues: Queues) -> bool {
        let Queues { wires, receiving, sending, .. } = self.shape;
        let loops = self.setup.layout.loops;
        queues.wires <= wires && queues.receiving <= receiving && queues.sending.min(loops) == sending.min(loops)
    }

    /// Gives each of the `devices` a wire number, and takes the number from any other. Those must not be bound. If no wire
    /// is bound, the frames are divided anew for these `queues`, and otherwise there must be [room](Self::has_room_for).
    pub(super) fn number(&mut self, devices: &[Interface], queues: Queues) -> Result<()> {
        if self.slowest().is_none() && (self.wires.is_empty() || queues != self.shape) {
            ensure!(queues.count() <= MAX_QUEUES, "it has over {MAX_QUEUES} queues: use fewer, with `ethtool -L`");
            self.threads.divide_queue_frames(queues.banks(self.setup.layout.loops));
            self.shape = queues;
            self.wires.clear();
            self.wires.resize_with(queues.wires as usize, || None);
        }
        for wire in &mut self.wires {
            wire.take_if(|wire| devices.iter().all(|device| device.index != wire.ifindex));
        }
        for device in devices {
            if self.wires().all(|(_, wire)| wire.ifindex != device.index)
                && let Some(free) = self.wires.iter_mut().find(|wire| wire.is_none())
            {
                *free = Some(Wire { ifindex: device.index, binding: None });
            }
        }
        Ok(())
    }

    /// Binds a socket to every queue of a wire, and gives them to the packet threads. After an error, none is bound.
    pub(super) fn bind(
        &mut self,
        wire: u8,
        device: &Interface,
        program: &mut XdpProgram,
        why_copy: Option<&str>,
    ) -> Result<()> {
        let mut sockets = Vec::new();
        let mut outcome = self.open_sockets(wire, device, program.why_not_native(), why_copy, &mut sockets);
        if outcome.is_ok() {
            // A queue can be bound only when the kernel has finished with its last socket.
            self.release_quarantine(|ifindex| ifindex == device.index);
        }

        // Even after an error the loops get the sockets, because closing is how their frames come back.
        let is_zero_copy = sockets.iter().any(|socket| socket.receiver.is_zero_copy());
        for (socket, queue) in sockets.into_iter().zip(0..) {
            let started = self.start_queue(wire, queue, socket, outcome.is_ok().then_some(&mut *program));
            outcome = outcome.and_then(|binding| started.map(|()| binding));
        }

        match outcome {
            Ok(binding) => self.wires[usize::from(wire)] = Some(Wire { ifindex: device.index, binding: Some(binding) }),
            Err(error) => {
                self.close_sockets(wire, device.index, is_zero_copy);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Opens, fills and binds a socket for each queue. Every socket that was filled is left in `sockets`, even after an
    /// error.
    fn open_sockets(
        &self,
        wire: u8,
        device: &Interface,
        why_generic: Option<&str>,
        why_copy: Option<&str>,
        sockets: &mut Vec<Socket>,
    ) -> Result<Binding> {
        let QueueSetup { umem, layout, busy_poll } = self.setup;
        let too_close = device.kind.is_none() && layout.queue_frames.chunk_bytes < NIC_CHUNK_BYTES;
        let why_copy = why_copy.or(too_close.then_some("the router was started without this NIC"));
        let is_ring_too_long = self.shape.window(layout, wire, 0).fill_frames <= self.shape.nic_ring.unwrap_or(0);
        let why_copy = why_copy.or(is_ring_too_long
            .then_some("its rings now have more entries than there are frames: replace the router with --takeover"));
        let queues = device.rx_queues().min(self.shape.receiving);
        let mut binding = match (why_generic, why_copy) {
            (Some(reason), _) => Binding { backend: Backend::XdpGeneric, reason: reason.to_owned(), queues },
            (None, Some(reason)) => Binding { backend: Backend::XdpCopy, reason: reason.to_owned(), queues },
            (None, None) => {
                Binding { backend: Backend::XdpZerocopy, reason: "the driver supports zero-copy".to_owned(), queues }
            }
        };

        for queue in 0..queues {
            let window = self.shape.window(layout, wire, queue);
            ensure!(
                window.fill_frames >= MIN_FILL_FRAMES,
                "it has gained more queues than there are frames for: replace the router with --takeover"
            );
            let socket = self.threads.fill_queue(self.shape.place(layout, wire, queue), Socket::open(umem, window)?);
            let socket = sockets.push_mut(socket);
            bind_socket(socket, device.index, queue, &mut binding)?;
            if busy_poll {
                socket.poll_busily()?;
            }
        }
        Ok(binding)
    }

    /// Has a loop read a socket. With a `program`, the socket is bound, and is also steered to and sent on.
    fn start_queue(&self, wire: u8, queue: u32, socket: Socket, program: Option<&mut XdpProgram>) -> Result<()> {
        let layout = self.setup.layout;
        let place = self.shape.place(layout, wire, queue);
        let Socket { receiver, transmitter, .. } = socket;
        self.threads.read_queue(place, receiver)?;
        let Some(program) = program else { return Ok(()) };

        program.set_socket(place.number, transmitter.as_fd())?;
        if self.shape.window(layout, wire, queue).sends_from.is_some() {
            self.threads.send_on_queue(place, transmitter);
        }
        Ok(())
    }

    /// Marks a wire as not bound, and has the program leave its packets to the companion sockets. The wire must then be
    /// [closed](Self::close).
    pub(super) fn withdraw(&mut self, wire: u8, program: &mut XdpProgram) -> Option<Withdrawn> {
        let Wire { ifindex, binding } = self.wires.get_mut(usize::from(wire))?.as_mut()?;
        let binding = binding.take()?;
        for queue in 0..binding.queues {
            program.unset_socket(self.shape.place(self.setup.layout, wire, queue).number);
        }
        Some(Withdrawn { wire, ifindex: *ifindex, is_zero_copy: binding.backend == Backend::XdpZerocopy })
    }

    /// Frees the queues of wires that nothing more is sent on. The packets that are on their way get through first.
    pub(super) fn close(&mut self, wires: Vec<Withdrawn>) {
        std::thread::sleep(SETTLING_TIME);
        self.threads.empty_queues();
        for Withdrawn { wire, ifindex, is_zero_copy } in wires {
            self.close_sockets(wire, ifindex, is_zero_copy && !self.threads.has_lost_device(wire));
        }
    }

    /// In copy mode, closing waits for all copying to end, so no device `may_use_frames` afterwards.
    fn close_sockets(&mut self, wire: u8, ifindex: u32, may_use_frames: bool) {
        self.threads.close_wire(wire, ifindex);
        if may_use_frames {
            self.quarantined_for.push(ifindex);
        } else if !self.quarantined_for.contains(&ifindex) {
            self.threads.end_quarantine(ifindex);
        }
    }

    /// Uses again the frames of closed sockets whose devices have let go of them.
    pub(super) fn release_quarantine(&mut self, has_let_go: impl Fn(u32) -> bool) {
        for ifindex in self.quarantined_for.extract_if(.., |ifindex| has_let_go(*ifindex)) {
            self.threads.end_quarantine(ifindex);
        }
    }
}

/// A wire whose sockets have yet to be closed.
#[must_use]
pub(super) struct Withdrawn {
    wire: u8,
    ifindex: u32,
    is_zero_copy: bool,
}

/// Binds a socket in the mode of `binding`. If the driver refuses zero-copy for a device's first queue, `binding` changes
/// to copy mode. A later queue may fall back alone, because each socket has a mode of its own.
fn bind_socket(socket: &mut Socket, ifindex: u32, queue: u32, binding: &mut Binding) -> Result<(), SocketError> {
    if binding.backend == Backend::XdpZerocopy {
        match socket.bind(ifindex, queue, BindMode::ZeroCopy) {
            Err(SocketError::Failed(_, cause)) if queue == 0 => {
                binding.backend = Backend::XdpCopy;
                binding.reason = format!("the driver runs XDP but refused zero-copy: {cause}");
            }
            Err(SocketError::Failed(_, cause)) => {
                binding.reason = format!("the driver supports zero-copy, but not on queue {queue}: {cause}");
            }
            outcome => return outcome,
        }
    }
    socket.bind(ifindex, queue, BindMode::Copy)
}
