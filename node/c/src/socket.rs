//! The layer that is used like a UDP socket.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::time::Duration;

use net64_node::Socket;

use crate::boundary::{
    Failure, bytes, bytes_mut, free, non_null, read_address, tos_byte, value_or_errno, write_address,
};
use crate::losses::net64_losses;
use crate::options::net64_options;
use crate::packet_info::net64_packet_info;
use crate::system::{give_away, sockaddr, socklen_t, ssize_t};

/// A receive fails with EAGAIN instead of waiting. So does a send, if the router is stuck.
pub const NET64_NONBLOCK: u32 = 1;
/// Only net64_socket_accept() and net64_socket_admit() let a client in. Until then, sending it more than three times as
/// much as it has sent fails with EACCES. Sending to it when it has no session fails with ENOTCONN, unless its address
/// is a broadcast or multicast one.
pub const NET64_MANUAL_ACCEPT: u32 = 2;
/// Sends are held back until net64_socket_flush(), or until a receive has to fetch more packets from the router.
pub const NET64_BUFFERED: u32 = 4;

/// Stands in for a bound UDP socket. Each datagram is copied once.
pub struct net64_socket(Socket);

/// Attaches to the router, and returns a socket, or null if that fails. If no router is running, this waits for one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_socket_open(options: Option<&net64_options>) -> Option<Box<net64_socket>> {
    value_or_errno(None, || {
        // SAFETY: the caller's options hold only null pointers and C strings.
        let socket = unsafe { non_null(options)?.builder() }?.socket()?;
        Ok(Some(Box::new(net64_socket(socket))))
    })
}

/// Returns another handle of the same socket, as dup() does, or null if that fails.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_clone(socket: Option<&net64_socket>) -> Option<Box<net64_socket>> {
    value_or_errno(None, || Ok(Some(Box::new(net64_socket(non_null(socket)?.0.try_clone()?)))))
}

/// Frees a handle, which no other thread may be using. The last one gives the port up. A null pointer does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_free(socket: Option<Box<net64_socket>>) {
    free(socket);
}

/// Runs a call on a socket, and returns zero, or -1 with `errno` set.
fn on_socket(socket: Option<&net64_socket>, call: impl FnOnce(&Socket) -> Result<(), Failure>) -> c_int {
    value_or_errno(-1, || call(&non_null(socket)?.0).map(|()| 0))
}

/// Returns the port that the socket serves.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_port(socket: Option<&net64_socket>) -> c_int {
    value_or_errno(-1, || Ok(non_null(socket)?.0.port().into()))
}

/// Writes the socket's own address, as getsockname() does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_getsockname(
    socket: Option<&net64_socket>,
    address: *mut sockaddr,
    len: Option<&mut socklen_t>,
) -> c_int {
    on_socket(socket, |socket| {
        let (address, len) = (non_null(NonNull::new(address))?, non_null(len)?);
        // SAFETY: `address` is not null, so the caller has `len` writable bytes there.
        *len = unsafe { write_address(socket.local_addr()?, address.as_ptr(), *len) };
        Ok(())
    })
}

/// Sets the socket's flags to any combination of NET64_NONBLOCK, NET64_MANUAL_ACCEPT and NET64_BUFFERED.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_set_flags(socket: Option<&net64_socket>, flags: u32) -> c_int {
    on_socket(socket, |socket| {
        if flags & !(NET64_NONBLOCK | NET64_MANUAL_ACCEPT | NET64_BUFFERED) != 0 {
            return Err(Failure::Invalid("a flag is unknown"));
        }
        socket.set_manual_accept(flags & NET64_MANUAL_ACCEPT != 0);
        socket.set_buffered(flags & NET64_BUFFERED != 0);
        Ok(socket.set_nonblocking(flags & NET64_NONBLOCK != 0)?)
    })
}

/// Makes a receive fail with EAGAIN once it has waited this long. Zero means that it waits for ever.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_set_read_timeout(socket: Option<&net64_socket>, microseconds: u64) -> c_int {
    let timeout = (microseconds > 0).then_some(Duration::from_micros(microseconds));
    on_socket(socket, |socket| Ok(socket.set_read_timeout(timeout)?))
}

/// Sets the TOS, or for IPv6 the traffic class, of every datagram that is sent from now on, as IP_TOS does.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_set_tos(socket: Option<&net64_socket>, tos: c_int) -> c_int {
    on_socket(socket, |socket| {
        socket.set_tos(tos_byte(tos)?);
        Ok(())
    })
}

/// Returns what net64_socket_set_tos() has set.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_get_tos(socket: Option<&net64_socket>) -> c_int {
    value_or_errno(-1, || Ok(non_null(socket)?.0.tos().into()))
}

/// Returns 1 if net64_socket_set_dont_fragment() has forbidden fragmenting, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_get_dont_fragment(socket: Option<&net64_socket>) -> c_int {
    value_or_errno(-1, || Ok(non_null(socket)?.0.dont_fragment().into()))
}

/// Forbids or allows fragmenting the datagrams that are sent from now on, as net64_set_dont_fragment() does for an
/// outbox.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_set_dont_fragment(socket: Option<&net64_socket>, dont_fragment: bool) -> c_int {
    on_socket(socket, |socket| {
        socket.set_dont_fragment(dont_fragment);
        Ok(())
    })
}

/// Fails, once, if a datagram could not be sent to an address that had no session. With no route, errno is ENETUNREACH.
/// The router finds such a failure only after the send has returned.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_take_error(socket: Option<&net64_socket>) -> c_int {
    on_socket(socket, |socket| socket.take_error()?.map_or(Ok(()), |error| Err(error.into())))
}

/// Returns a new file descriptor for poll(), which stays readable until a receive fails with EAGAIN. About ten times a
/// second it is readable with nothing to receive, so set NET64_NONBLOCK. Never read from it, and close it when you are done.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_descriptor(socket: Option<&net64_socket>) -> c_int {
    value_or_errno(-1, || Ok(give_away(non_null(socket)?.0.descriptor()?)))
}

/// Receives a datagram as recvfrom() does. `from` and `from_len` may both be null. A signal handler makes a waiting
/// call fail with EINTR, unless the handler has SA_RESTART and the socket has no read time-out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_recvfrom(
    socket: Option<&net64_socket>,
    buffer: *mut c_void,
    len: usize,
    from: *mut sockaddr,
    from_len: Option<&mut socklen_t>,
) -> ssize_t {
    // SAFETY: the caller passes null or `len` writable bytes at `buffer`, and null or `from_len` writable bytes at
    // `from`.
    unsafe { receive(buffer, len, from, from_len, |buffer| Ok(non_null(socket)?.0.recv_from(buffer)?)) }
}

/// Receives as net64_recvfrom() does, but leaves the datagram for the next call, as MSG_PEEK does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_peekfrom(
    socket: Option<&net64_socket>,
    buffer: *mut c_void,
    len: usize,
    from: *mut sockaddr,
    from_len: Option<&mut socklen_t>,
) -> ssize_t {
    // SAFETY: the caller passes null or `len` writable bytes at `buffer`, and null or `from_len` writable bytes at
    // `from`.
    unsafe { receive(buffer, len, from, from_len, |buffer| Ok(non_null(socket)?.0.peek_from(buffer)?)) }
}

/// Receives as net64_recvfrom() does, and also writes the datagram's local address and TOS to `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_recvfrom_info(
    socket: Option<&net64_socket>,
    buffer: *mut c_void,
    len: usize,
    from: *mut sockaddr,
    from_len: Option<&mut socklen_t>,
    info: Option<&mut MaybeUninit<net64_packet_info>>,
) -> ssize_t {
    let recv_with_info = |buffer: &mut [u8]| {
        let info = non_null(info)?;
        let received = non_null(socket)?.0.recv_with_info(buffer)?;
        info.write(net64_packet_info::new(received.local_addr, received.tos, Some(received.arrived)));
        Ok((received.len, received.peer))
    };
    // SAFETY: the caller passes null or `len` writable bytes at `buffer`, and null or `from_len` writable bytes at
    // `from`.
    unsafe { receive(buffer, len, from, from_len, recv_with_info) }
}

/// Runs a receive call on C's buffer, and writes the sender's address as recvfrom() does.
///
/// # Safety
///
/// `buffer` must be null or point to `len` writable bytes, and `from` must be null or point to `from_len` writable
/// bytes.
unsafe fn receive(
    buffer: *mut c_void,
    len: usize,
    from: *mut sockaddr,
    from_len: Option<&mut socklen_t>,
    call: impl FnOnce(&mut [u8]) -> Result<(usize, SocketAddr), Failure>,
) -> ssize_t {
    value_or_errno(-1, || {
        let from_len = if from.is_null() { None } else { Some(non_null(from_len)?) };
        // SAFETY: the caller passes null, or `len` writable bytes at `buffer`.
        let buffer = unsafe { bytes_mut(buffer, len) }?;

        let (len, peer) = call(buffer)?;
        if let Some(from_len) = from_len {
            // SAFETY: `from` is not null, so the caller has `from_len` writable bytes there.
            *from_len = unsafe { write_address(peer, from, *from_len) };
        }
        Ok(len as ssize_t)
    })
}

/// Sends a datagram as sendto() does. If the address has no session this opens one, and the replies come to this socket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_sendto(
    socket: Option<&net64_socket>,
    payload: *const c_void,
    len: usize,
    to: *const sockaddr,
    to_len: socklen_t,
) -> ssize_t {
    value_or_errno(-1, || {
        let socket = &non_null(socket)?.0;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        // SAFETY: the caller passes null, or `to_len` bytes at `to`.
        let to = unsafe { read_address(to, to_len) }?;
        Ok(socket.send_to(payload, to)? as ssize_t)
    })
}

/// Sends as net64_sendto() does, but gives this one datagram another TOS than net64_socket_set_tos() has set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_sendto_tos(
    socket: Option<&net64_socket>,
    payload: *const c_void,
    len: usize,
    to: *const sockaddr,
    to_len: socklen_t,
    tos: c_int,
) -> ssize_t {
    value_or_errno(-1, || {
        let socket = &non_null(socket)?.0;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        // SAFETY: the caller passes null, or `to_len` bytes at `to`.
        let to = unsafe { read_address(to, to_len) }?;
        Ok(socket.send_with_tos(payload, to, tos_byte(tos)?)? as ssize_t)
    })
}

/// Sends a datagram to an address that you trust, such as a master server's. The session with that address is opened if
/// need be and admitted, even with NET64_MANUAL_ACCEPT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_socket_send_first(
    socket: Option<&net64_socket>,
    payload: *const c_void,
    len: usize,
    to: *const sockaddr,
    to_len: socklen_t,
) -> ssize_t {
    value_or_errno(-1, || {
        let socket = &non_null(socket)?.0;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        // SAFETY: the caller passes null, or `to_len` bytes at `to`.
        let to = unsafe { read_address(to, to_len) }?;
        Ok(socket.send_first(payload, to)? as ssize_t)
    })
}

/// Declares that the client at this address is real, which keeps it safe from floods. It fails with ENOTCONN if the address
/// has no session, or has only brought another address's token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_socket_accept(
    socket: Option<&net64_socket>,
    peer: *const sockaddr,
    peer_len: socklen_t,
) -> c_int {
    on_socket(socket, |socket| {
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        Ok(socket.accept(peer)?)
    })
}

/// Lets a client in as net64_socket_accept() does, but does not vouch for it. Use this if your handshake can be forged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_socket_admit(
    socket: Option<&net64_socket>,
    peer: *const sockaddr,
    peer_len: socklen_t,
) -> c_int {
    on_socket(socket, |socket| {
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        Ok(socket.admit(peer)?)
    })
}

/// Returns 1 if another address's token has come from `peer`, and writes that address to `old` as net64_recvfrom() writes
/// a sender's. Otherwise it returns 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_socket_moved_from(
    socket: Option<&net64_socket>,
    peer: *const sockaddr,
    peer_len: socklen_t,
    old: *mut sockaddr,
    old_len: Option<&mut socklen_t>,
) -> c_int {
    value_or_errno(-1, || {
        let old_len = if old.is_null() { None } else { Some(non_null(old_len)?) };
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        let Some(address) = non_null(socket)?.0.moved_from(peer) else { return Ok(0) };
        if let Some(old_len) = old_len {
            // SAFETY: `old` is not null, so the caller has `old_len` writable bytes there.
            *old_len = unsafe { write_address(address, old, *old_len) };
        }
        Ok(1)
    })
}

/// Moves the session whose token has come from `peer` to that address, and accepts it. Anybody who has seen a token can
/// send it, so first make sure that this is the same player.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_socket_confirm_address(
    socket: Option<&net64_socket>,
    peer: *const sockaddr,
    peer_len: socklen_t,
) -> c_int {
    on_socket(socket, |socket| {
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        Ok(socket.confirm_address(peer)?)
    })
}

/// Ends the sessions with this address, if there are any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_socket_close(
    socket: Option<&net64_socket>,
    peer: *const sockaddr,
    peer_len: socklen_t,
) -> c_int {
    on_socket(socket, |socket| {
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        socket.close(peer);
        Ok(())
    })
}

/// Writes the socket's counts of lost packets to `losses`.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_losses(
    socket: Option<&net64_socket>,
    losses: Option<&mut MaybeUninit<net64_losses>>,
) -> c_int {
    on_socket(socket, |socket| {
        non_null(losses)?.write(net64_losses::new(&socket.losses()));
        Ok(())
    })
}

/// Hands buffered sends to the router.
#[unsafe(no_mangle)]
pub extern "C" fn net64_socket_flush(socket: Option<&net64_socket>) -> c_int {
    on_socket(socket, |socket| {
        socket.flush();
        Ok(())
    })
}
