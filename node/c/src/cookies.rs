//! The client's side of the cookie handshake.

use std::ffi::{c_int, c_void};

use crate::boundary::{bytes, bytes_mut, value_or_code};

/// For a client of a node that has `cookies`. If the datagram is a challenge, this turns it into the answer to send back,
/// and returns 1. Otherwise it returns 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_answer_challenge(datagram: *mut c_void, len: usize) -> c_int {
    value_or_code(|| {
        // SAFETY: the caller passes null, or `len` bytes at `datagram`.
        let Some(answer) = net64_node::answer_challenge(unsafe { bytes(datagram, len) }?) else { return Ok(0) };
        // SAFETY: those bytes are writable, and no longer borrowed.
        unsafe { bytes_mut(datagram, len) }?.copy_from_slice(&answer);
        Ok(1)
    })
}
