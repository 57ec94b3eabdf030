//! An AF_XDP socket on every queue of the wire device, in the fastest mode that works.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use net64_attach::umem::Umem;
use net64_userspace::query::device;
use net64_userspace::xdp::{BindMode, Socket, SocketError};

use super::wire::WireDevice;
use super::xdp_program::XdpProgram;
use crate::protocol::status::Backend;
use crate::threads::Threads;

/// How long the packets that are on their way into or out of AF_XDP get, before its sockets are closed for a takeover.
const SETTLING_TIME: Duration = Duration::from_millis(10);

/// How AF_XDP sockets are made.
#[derive(Clone, Copy)]
pub(crate) struct QueueSetup<'a> {
    pub(crate) umem: &'a Umem,
    /// The distance between two frames of the receive area.
    pub(crate) chunk_bytes: u32,
    /// The most frames that the kernel may hold for one loop.
    pub(crate) kernel_frames: u32,
    pub(crate) busy_poll: bool,
    pub(crate) checksum_offload: bool,
}

/// Keeps track of the sockets, which the packet threads hold, and of the frames that closed ones left with the kernel.
pub(super) struct XdpQueues<'a> {
    binding: Option<Binding>,
    /// The index of the device that may still be using the frames of closed sockets. The kernel takes a zero-copy socket
    /// off its queue some time after the close.
    quarantined_for: Option<u32>,
    setup: QueueSetup<'a>,
    threads: &'a Threads,
}

/// What the sockets are bound to, and in which mode.
struct Binding {
    ifindex: u32,
    queues: u32,
    backend: Backend,
}

/// The mode that binding gave, and why.
struct Mode {
    backend: Backend,
    reason: String,
}

impl<'a> XdpQueues<'a> {
    pub(super) fn new(setup: QueueSetup<'a>, threads: &'a Threads) -> Self {
        Self { binding: None, quarantined_for: None, setup, threads }
    }

    /// Returns what carries packets. While no queues are bound, the companion sockets do.
    pub(super) fn backend(&self) -> Backend {
        self.binding.as_ref().map_or(Backend::Socket, |binding| binding.backend)
    }

    pub(super) fn is_bound(&self) -> bool {
        self.binding.is_some()
    }

    /// Returns whether there is a socket on each of the queues that this device has now, and on no other.
    pub(super) fn is_bound_to(&self, wire: WireDevice<'_>) -> bool {
        self.binding.as_ref().is_some_and(|bound| bound.ifindex == wire.index() && bound.queues == wire.rx_queues())
    }

    /// Binds a socket to every queue of the device that `program` is attached to, and gives them to the packet threads.
    /// Returns the reason for their mode. After an error, no queue is bound.
    pub(super) fn bind(&mut self, program: &mut XdpProgram, wire: WireDevice<'_>) -> Result<String> {
        let ifindex = wire.index();
        let queues = wire.rx_queues();

        let mut sockets = Vec::new();
        let mut outcome = self.open_sockets(program, ifindex, queues, &mut sockets);
        if outcome.is_ok() {
            // A queue can be bound only when the kernel has finished with its last socket.
            self.end_quarantine();
        }

        // Even after an error the loops get the sockets, because unbinding is how their frames come back.
        let is_zero_copy = sockets.iter().any(Socket::is_zero_copy);
        for (Socket { receiver, transmitter, .. }, queue) in sockets.into_iter().zip(0..) {
            if let Err(error) = self.threads.read_queue(queue, receiver)
                && outcome.is_ok()
            {
                outcome = Err(error.into());
            }
            if outcome.is_ok() {
                self.threads.send_on_queue(queue, transmitter);
            }
        }

        match outcome {
            Ok(Mode { backend, reason }) => {
                self.binding = Some(Binding { ifindex, queues, backend });
                Ok(reason)
            }
            Err(error) => {
                self.close_sockets(ifindex, is_zero_copy);
                Err(error)
            }
        }
    }

    /// Opens, fills and binds a socket for each queue. Every socket that was filled is left in `sockets`, even after an
    /// error.
    fn open_sockets(
        &self,
        program: &mut XdpProgram,
        ifindex: u32,
        queues: u32,
        sockets: &mut Vec<Socket>,
    ) -> Result<Mode> {
        let QueueSetup { umem, chunk_bytes, kernel_frames, busy_poll, checksum_offload } = self.setup;
        // The frames were counted out for the queues that there were at the start, so more queues get fewer each.
        let frames_per_queue = kernel_frames / queues.div_ceil(self.threads.loop_count() as u32);
        let fill = |queue, mut socket: Socket| {
            socket.receiver.limit_frames(frames_per_queue);
            self.threads.fill_queue(queue, socket)
        };

        sockets.push(fill(0, Socket::with_umem(umem, chunk_bytes, checksum_offload)?));
        let mode = bind_first(&mut sockets[0], ifindex, program.why_not_native())?;
        // In copy mode the kernel stands in for a NIC that cannot. In zero-copy mode the request would be ignored.
        ensure!(
            !checksum_offload || !sockets[0].is_zero_copy() || device::finishes_zero_copy_checksums(ifindex),
            "this driver does not finish the checksums of AF_XDP: leave out --checksum-offload"
        );

        for queue in 1..queues {
            sockets.push(fill(queue, Socket::without_umem()?));
            if let [first, .., newest] = &mut sockets[..] {
                newest.bind_shared(first, ifindex, queue)?;
            }
        }

        for (socket, queue) in sockets.iter_mut().zip(0..) {
            socket.transmitter.offloads_checksums = checksum_offload;
            if busy_poll {
                socket.poll_busily()?;
            }
            program.set_socket(queue, socket.as_fd())?;
        }
        Ok(mode)
    }

    /// Moves all traffic to the companion sockets, and then frees the queues. Nothing is lost.
    pub(super) fn drain_and_unbind(&mut self, program: &mut XdpProgram) {
        let Some(binding) = &self.binding else { return };
        for queue in 0..binding.queues {
            program.unset_socket(queue);
        }
        self.threads.stop_sending_on_queues();

        std::thread::sleep(SETTLING_TIME);
        self.threads.empty_queues();
        self.unbind();
    }

    /// Frees the queues at once, if they are bound.
    pub(super) fn unbind(&mut self) {
        if let Some(Binding { ifindex, backend, .. }) = self.binding.take() {
            self.close_sockets(ifindex, backend == Backend::XdpZerocopy);
        }
    }

    fn close_sockets(&mut self, ifindex: u32, is_zero_copy: bool) {
        self.threads.close_queues();
        if is_zero_copy {
            self.quarantined_for = Some(ifindex);
        } else if self.quarantined_for.is_none() {
            // In copy mode, the close has waited for all copying to end.
            self.end_quarantine();
        }
    }

    /// Returns whether the frames of closed sockets wait for this device to let go of them.
    pub(super) fn is_quarantined_for(&self, wire: WireDevice<'_>) -> bool {
        self.quarantined_for == Some(wire.index())
    }

    /// Uses the frames of closed sockets again. The caller knows that no device can touch them.
    pub(super) fn end_quarantine(&mut self) {
        self.quarantined_for = None;
        self.threads.end_quarantine();
    }
}

/// Binds the socket of queue 0, whose mode the others share.
fn bind_first(socket: &mut Socket, ifindex: u32, why_not_native: Option<&str>) -> Result<Mode> {
    if let Some(reason) = why_not_native {
        socket.bind(ifindex, 0, BindMode::Copy)?;
        return Ok(Mode { backend: Backend::XdpGeneric, reason: reason.to_owned() });
    }

    match socket.bind(ifindex, 0, BindMode::ZeroCopy) {
        Ok(()) if socket.is_zero_copy() => {
            Ok(Mode { backend: Backend::XdpZerocopy, reason: "the driver supports zero-copy".to_owned() })
        }
        Ok(()) => Ok(Mode { backend: Backend::XdpCopy, reason: "the kernel reports copy mode".to_owned() }),
        Err(SocketError::Failed(_, cause)) => {
            socket.bind(ifindex, 0, BindMode::Copy)?;
            let reason = format!("the driver runs XDP but refused zero-copy: {cause}");
            Ok(Mode { backend: Backend::XdpCopy, reason })
        }
        Err(error) => Err(error.into()),
    }
}
