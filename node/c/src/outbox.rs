//! Sending, and deciding about sessions.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use net64_node::{Outbox, Session};

use crate::boundary::{Failure, bytes, free, non_null, read_address, slice, tos_byte, value_or_code, zero_or_code};
use crate::losses::net64_losses;
use crate::system::{sockaddr, socklen_t};

/// The sending half of a node. Each call is queued, and the router sees it after the next net64_flush(). A send that
/// finds the outbox full waits for the router to catch up, and fails if that makes no room in a quarter of a second.
pub struct net64_outbox(pub(crate) Outbox);

/// Runs a call on an outbox, and returns zero or a negative code.
#[inline]
pub(crate) fn on_outbox(
    outbox: Option<&mut net64_outbox>,
    call: impl FnOnce(&mut Outbox) -> Result<(), Failure>,
) -> c_int {
    zero_or_code(|| call(&mut non_null(outbox)?.0))
}

/// Flushes an outbox, and frees it. A null pointer does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn net64_outbox_free(outbox: Option<Box<net64_outbox>>) {
    free(outbox);
}

/// Hands all that is queued to the router. Call it after each batch or tick.
#[unsafe(no_mangle)]
pub extern "C" fn net64_flush(outbox: Option<&mut net64_outbox>) -> c_int {
    on_outbox(outbox, |out| {
        out.flush();
        Ok(())
    })
}

/// Writes the node's counts of lost packets to `losses`.
#[unsafe(no_mangle)]
pub extern "C" fn net64_get_losses(
    outbox: Option<&mut net64_outbox>,
    losses: Option<&mut MaybeUninit<net64_losses>>,
) -> c_int {
    on_outbox(outbox, |out| {
        non_null(losses)?.write(net64_losses::new(&out.losses()));
        Ok(())
    })
}

/// Returns the most bytes in a datagram, a message or a session's state.
#[unsafe(no_mangle)]
pub extern "C" fn net64_max_payload(outbox: Option<&mut net64_outbox>) -> c_int {
    value_or_code(|| Ok(non_null(outbox)?.0.max_payload() as c_int))
}

/// Sets the TOS, or for IPv6 the traffic class, of every datagram that is queued from now on, as IP_TOS does for a
/// socket. It starts as zero. This makes no system call, so you may change it for each send.
#[unsafe(no_mangle)]
pub extern "C" fn net64_set_tos(outbox: Option<&mut net64_outbox>, tos: c_int) -> c_int {
    on_outbox(outbox, |out| {
        out.set_tos(tos_byte(tos)?);
        Ok(())
    })
}

/// Returns what net64_set_tos() has set.
#[unsafe(no_mangle)]
pub extern "C" fn net64_get_tos(outbox: Option<&mut net64_outbox>) -> c_int {
    value_or_code(|| Ok(non_null(outbox)?.0.tos().into()))
}

/// Forbids or allows fragmenting the datagrams that are queued from now on. By default it is allowed. While it is
/// forbidden, a datagram that is too long for its path is dropped, and the call that queues it still succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn net64_set_dont_fragment(outbox: Option<&mut net64_outbox>, dont_fragment: bool) -> c_int {
    on_outbox(outbox, |out| {
        out.set_dont_fragment(dont_fragment);
        Ok(())
    })
}

/// Returns 1 if net64_set_dont_fragment() has forbidden fragmenting, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn net64_get_dont_fragment(outbox: Option<&mut net64_outbox>) -> c_int {
    value_or_code(|| Ok(non_null(outbox)?.0.dont_fragment().into()))
}

/// Queues a copy of `payload` as a datagram for the session's client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send(
    outbox: Option<&mut net64_outbox>,
    session: u64,
    payload: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.send(Session::from_bits(session), payload)?)
    })
}

/// Queues a datagram as net64_send() does, but gives this one another TOS than net64_set_tos() has set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send_tos(
    outbox: Option<&mut net64_outbox>,
    session: u64,
    payload: *const c_void,
    len: usize,
    tos: c_int,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.with_tos(tos_byte(tos)?).send(Session::from_bits(session), payload)?)
    })
}

/// Queues a datagram that `write` puts straight into the frame that the NIC will read, which saves a copy.
///
/// `write` is given `context` and a buffer of `max_len` bytes, and returns how many of them it filled. It must neither
/// throw an exception nor use the outbox.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send_with(
    outbox: Option<&mut net64_outbox>,
    session: u64,
    max_len: usize,
    write: Option<unsafe extern "C" fn(context: *mut c_void, buffer: *mut c_void, max_len: usize) -> usize>,
    context: *mut c_void,
) -> c_int {
    on_outbox(outbox, |out| {
        let write = non_null(write)?;
        // SAFETY: the caller's function takes its own context, and a buffer of the length that it is given.
        let fill = |buffer: &mut [u8]| unsafe { write(context, buffer.as_mut_ptr().cast(), buffer.len()) };
        Ok(out.send_with(Session::from_bits(session), max_len, fill)?)
    })
}

/// Sends one reply to a pending session, even if it is more than three times what that session has sent. Use this only
/// when you know that the client is real, as when a server browser has just returned your challenge.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send_vouched(
    outbox: Option<&mut net64_outbox>,
    session: u64,
    payload: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.send_vouched(Session::from_bits(session), payload)?)
    })
}

/// Queues the same datagram for each of the sessions, and returns how many it was queued for. The payload is written only
/// once. A session for which net64_send() would fail is left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_broadcast(
    outbox: Option<&mut net64_outbox>,
    sessions: *const u64,
    count: usize,
    payload: *const c_void,
    len: usize,
) -> c_int {
    value_or_code(|| {
        let out = &mut non_null(outbox)?.0;
        // SAFETY: the caller passes null, or `count` values at `sessions`. A `Session` has the layout of a `u64`.
        let sessions = unsafe { slice(sessions.cast::<Session>(), count) }?;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.broadcast(sessions, payload)? as c_int)
    })
}

/// Declares that a pending session's client is real, or takes a session that another node has offered.
#[unsafe(no_mangle)]
pub extern "C" fn net64_accept(outbox: Option<&mut net64_outbox>, session: u64) -> c_int {
    on_outbox(outbox, |out| Ok(out.accept(Session::from_bits(session))?))
}

/// Accepts a session without declaring that its client is real. Use this if your handshake can be forged. The session
/// can be sent any amount, and is safe from floods only after a few seconds of traffic in both directions.
#[unsafe(no_mangle)]
pub extern "C" fn net64_admit(outbox: Option<&mut net64_outbox>, session: u64) -> c_int {
    on_outbox(outbox, |out| Ok(out.admit(Session::from_bits(session))?))
}

/// Ends a session, after the datagrams that are already queued for it.
#[unsafe(no_mangle)]
pub extern "C" fn net64_close(outbox: Option<&mut net64_outbox>, session: u64) -> c_int {
    on_outbox(outbox, |out| {
        out.close(Session::from_bits(session));
        Ok(())
    })
}

/// Sends a datagram to any address that you trust, and opens an accepted session with that address. NET64_CONNECTED or
/// NET64_UNREACHABLE follows, unless the node has already accepted a session with it. The address may be a broadcast or
/// multicast one, and whoever answers then opens a session of their own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send_first(
    outbox: Option<&mut net64_outbox>,
    peer: *const sockaddr,
    peer_len: socklen_t,
    payload: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.send_first(peer, payload)?)
    })
}

/// Sends as net64_send_first() does, from `source`, which must be an address that the router serves. Its port is ignored.
/// Use this to answer a client whose session has ended, from the address that net64_event_info() gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send_first_from(
    outbox: Option<&mut net64_outbox>,
    source: *const sockaddr,
    source_len: socklen_t,
    peer: *const sockaddr,
    peer_len: socklen_t,
    payload: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `source_len` bytes at `source`.
        let source = unsafe { read_address(source, source_len) }?;
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.send_first_from(Some(source.ip()), peer, payload)?)
    })
}

/// Sends as net64_send_first() does, from another of the node's ports than its first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send_first_from_port(
    outbox: Option<&mut net64_outbox>,
    port: u16,
    peer: *const sockaddr,
    peer_len: socklen_t,
    payload: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.send_first_from_port(port, peer, payload)?)
    })
}

/// Returns 1 if the router places the sessions of this node's pool by tokens, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn net64_pool_has_tokens(outbox: Option<&mut net64_outbox>) -> c_int {
    value_or_code(|| Ok(non_null(outbox)?.0.pool_has_tokens().into()))
}

/// Sends a datagram to the address in a session's last NET64_NEW_ADDRESS, so that the client can prove that it is there.
/// The router sends at most three times the bytes that came from that address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_challenge_address(
    outbox: Option<&mut net64_outbox>,
    session: u64,
    peer: *const sockaddr,
    peer_len: socklen_t,
    payload: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.challenge_address(Session::from_bits(session), peer, payload)?)
    })
}

/// Sends the session's replies, from now on, to the address in its last NET64_NEW_ADDRESS. Do this only for a packet that
/// you have authenticated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_confirm_address(
    outbox: Option<&mut net64_outbox>,
    session: u64,
    peer: *const sockaddr,
    peer_len: socklen_t,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `peer_len` bytes at `peer`.
        let peer = unsafe { read_address(peer, peer_len) }?;
        Ok(out.confirm_address(Session::from_bits(session), peer)?)
    })
}
