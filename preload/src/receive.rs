//! Receiving on a socket that has a port: from its queue, which the rings fill, or from its kernel socket.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::{Instant, SystemTime};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use rustix::io::Errno;
use shm_ring::Interruption;

use crate::ffi::message::{Controls, Incoming};
use crate::ffi::signals::Tally;
use crate::ffi::{inside, sys};
use crate::socket::{Datagram, FileId, Socket, Source, Timestamps};
use crate::state::{self, Locked, State};
use crate::{keeper, wait};

/// Receives as `recvmsg` does. `kernel` makes the program's own call, for a socket of which the library has nothing.
#[inline]
pub(crate) fn receive(
    fd: RawFd,
    message: &mut Incoming<'_>,
    flags: c_int,
    kernel: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    inside::end_if_cancelled();
    let Some(mut state) = keeper::enter() else { return kernel() };
    let Some(id) = state.file_at(fd).filter(|id| flags & libc::MSG_ERRQUEUE == 0 && state.sockets.contains_key(id))
    else {
        drop(state);
        return kernel();
    };
    if !std::mem::replace(&mut state.has_read, true) {
        state.ring_keeper();
    }

    let mut deadline = None;
    let mut handlers = None;
    loop {
        // Another thread may have closed the socket during the wait.
        let socket = state.sockets.get(&id).ok_or(Errno::BADF)?;
        let may_wait = flags & libc::MSG_DONTWAIT == 0 && !socket.options.is_nonblocking;
        let timeout = socket.options.receive_timeout;
        // A thread that is blocked in the kernel would keep a router that comes later from taking the port.
        let waits_here = may_wait && state.watch.is_some() && socket.obstacle.or(socket.options.obstacle).is_none();
        if !socket.is_watched() && !waits_here {
            return receive_from_kernel(state, id, may_wait, kernel);
        }
        if may_wait {
            state.note_habit(id, |socket| socket.habits.note_wait());
        }

        match take(&mut state, id, message, flags) {
            Err(Errno::AGAIN) if may_wait => {}
            Err(Errno::AGAIN) => {
                state.note_habit(id, |socket| socket.habits.note_empty_look());
                return Err(Errno::AGAIN);
            }
            outcome => return outcome,
        }

        deadline = deadline.or_else(|| Instant::now().checked_add(timeout?));
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(Errno::AGAIN);
        }
        // A kernel socket that has a time-out is not restarted after a signal.
        let interruption = if timeout.is_some() { Interruption::Always } else { Interruption::UnlessRestarted };
        let handlers = *handlers.get_or_insert_with(Tally::now);
        state = if state.sockets.get(&id).is_some_and(|socket| socket.is_attached) {
            state.note_kernel_empty(id, true);
            wait::sleep_on_futex(state, deadline, interruption, handlers)?
        } else {
            wait::sleep_on_socket(state, id, deadline, interruption, handlers)?
        };
    }
}

/// Makes the program's own call, and notes what it shows of the program.
fn receive_from_kernel(
    mut state: Locked,
    id: FileId,
    may_wait: bool,
    kernel: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    state.sockets.entry(id).and_modify(|socket| socket.blocked_readers += u32::from(may_wait));
    drop(state);
    let outcome = kernel();

    let Some(mut state) = state::enter() else { return outcome };
    let Some(socket) = state.sockets.get_mut(&id) else { return outcome };
    socket.blocked_readers = socket.blocked_readers.saturating_sub(may_wait.into());
    match outcome {
        _ if may_wait => socket.habits.note_wait(),
        Err(Errno::AGAIN) => socket.habits.note_empty_look(),
        _ => socket.habits.note_datagram(),
    }
    if socket.is_attached {
        state.ring_keeper();
    }
    outcome
}

/// Takes the next datagram of a socket, from whichever source has its turn. It never waits.
#[inline]
fn take(state: &mut State, id: FileId, message: &mut Incoming<'_>, flags: c_int) -> Result<usize, Errno> {
    let is_peek = flags & libc::MSG_PEEK != 0;
    if let Some(fd) = kernel_if_next(state, id) {
        match message.fill_from_kernel(fd, flags) {
            Err(Errno::AGAIN) => state.note_kernel_empty(id, false),
            outcome => {
                note_taken(state, id, Source::Kernel, is_peek && outcome.is_ok());
                return outcome;
            }
        }
    }

    let socket = state.sockets.get_mut(&id).ok_or(Errno::BADF)?;
    socket.announced = None;
    if !is_peek {
        socket.queue.claim_front();
    }
    let is_parents = socket.is_inherited && socket.queue.is_forked();
    let (datagram, payload) = socket.queue.front().ok_or(Errno::AGAIN)?;
    let sender = match datagram.peer {
        SocketAddr::V4(peer) if socket.is_ipv6() => (peer.ip().to_ipv6_mapped(), peer.port()).into(),
        peer => peer,
    };
    let copied = message.fill(sender, payload);
    let interface = || state.ports.get(&socket.port()).map_or(0, |port| port.interface_of(datagram.local_ip));
    describe(&mut message.controls(), socket, &datagram, interface);
    if !is_peek {
        socket.queue.pop();
    }
    note_taken(state, id, Source::Queue, is_peek);
    if is_parents {
        // The child may have been forked for this one datagram.
        state.sockets.entry(id).and_modify(|socket| socket.habits = Default::default());
    }
    Ok(if flags & libc::MSG_TRUNC == 0 { copied } else { datagram.len })
}

/// Fills a socket's queue if it is empty. Returns the kernel socket if that should be tried before the queue.
#[inline]
fn kernel_if_next(state: &mut State, id: FileId) -> Option<RawFd> {
    let queue = &state.sockets.get(&id)?.queue;
    if queue.is_empty() || queue.is_forked() {
        state.take_news();
    }
    let socket = state.sockets.get(&id)?;
    let is_next = match socket.announced {
        Some(source) => source == Source::Kernel,
        // In these two cases the packets have moved from the router to the kernel, so the queue's are older.
        None if !socket.is_attached => socket.queue.is_empty(),
        None if socket.is_connected() => !socket.kernel.is_quiet() && socket.queue.is_empty(),
        None => !socket.kernel.is_quiet() && (socket.kernel.has_turn() || socket.queue.is_empty()),
    };
    is_next.then_some(socket.fd)
}

/// Notes that the program has been given a datagram, or has only been told of it.
#[inline]
fn note_taken(state: &mut State, id: FileId, source: Source, is_left: bool) {
    let Some(socket) = state.sockets.get_mut(&id) else { return };
    socket.habits.note_datagram();
    socket.announced = is_left.then_some(source);
    if is_left {
        return;
    }
    match source {
        Source::Kernel => socket.kernel.note_own_datagram(),
        Source::Queue => socket.kernel.note_routers_datagram(),
    }

    let port = socket.port();
    if let Some(connection) = &mut socket.connection
        && connection.note_datagram()
        && state.ports.get(&port).is_some_and(|port| port.is_served_on(connection.local().ip()))
        // Datagrams that are left on one side of the change would be mixed up with those on the other.
        && socket.queue.is_empty()
        && !sys::is_readable(socket.fd)
    {
        connection.park(socket.fd);
        socket.kernel.put_first();
    }
}

/// Adds the control messages that the socket has asked for, in the kernel's order.
#[inline]
fn describe(controls: &mut Controls<'_>, socket: &Socket, datagram: &Datagram, interface: impl Fn() -> u32) {
    let options = &socket.options;
    if options.timestamps != Timestamps::None {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(datagram.arrived.elapsed());
        let (kind, fraction) = match options.timestamps {
            Timestamps::Nanos => (libc::SCM_TIMESTAMPNS, time.subsec_nanos()),
            _ => (libc::SCM_TIMESTAMP, time.subsec_micros()),
        };
        controls.add(SOL_SOCKET, kind, &[&time.as_secs().to_ne_bytes(), &u64::from(fraction).to_ne_bytes()]);
    }

    let (ipv4, ipv6) = match datagram.local_ip {
        IpAddr::V4(ip) => (Some(ip), ip.to_ipv6_mapped()),
        IpAddr::V6(ip) => (None, ip),
    };
    if options.ipv6.reports_destination {
        controls.add(IPPROTO_IPV6, libc::IPV6_PKTINFO, &[&ipv6.octets(), &interface().to_ne_bytes()]);
    }
    match ipv4 {
        Some(ip) => {
            if options.ipv4.reports_destination {
                controls.add(IPPROTO_IP, libc::IP_PKTINFO, &[&interface().to_ne_bytes(), &ip.octets(), &ip.octets()]);
            }
            if options.ipv4.reports_tos {
                controls.add(IPPROTO_IP, libc::IP_TOS, &[&[datagram.tos]]);
            }
        }
        None if options.ipv6.reports_tos => {
            controls.add(IPPROTO_IPV6, libc::IPV6_TCLASS, &[&c_int::from(datagram.tos).to_ne_bytes()]);
        }
        None => {}
    }
}

/// Returns the length of a socket's next datagram, as `FIONREAD` does, or `None` if that is the kernel's to say.
pub(crate) fn next_len(fd: RawFd) -> Option<usize> {
    let mut state = keeper::enter()?;
    let id = state.file_at(fd)?;
    let is_watched = state.sockets.get(&id)?.is_watched();
    let kernel = if is_watched { kernel_if_next(&mut state, id) } else { Some(fd) };

    let peek = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
    let in_kernel = kernel.and_then(|fd| match rustix::io::ioctl_fionread(sys::borrow(fd)).ok()? {
        // An empty datagram has this length too. A peek would take the error of a connected socket away.
        0 if state.sockets.get(&id)?.connection.is_some() => None,
        0 => rustix::net::recv(sys::borrow(fd), &mut [0; 0], peek).ok().map(|_| 0),
        len => Some(len as usize),
    });
    if kernel.is_some() && in_kernel.is_none() {
        state.note_kernel_empty(id, false);
    }

    let in_queue = state.sockets.get(&id)?.queue.front().map(|(datagram, _)| datagram.len);
    match (in_kernel, in_queue) {
        (Some(_), _) => note_taken(&mut state, id, Source::Kernel, true),
        (None, Some(_)) => note_taken(&mut state, id, Source::Queue, true),
        (None, None) => state.note_habit(id, |socket| socket.habits.note_empty_look()),
    }
    Some(in_kernel.or(in_queue).unwrap_or(0))
}
