//! The handshake by which a client shows that it is at its address, before it is given a session.
//!
//! The router drops a datagram that has no session, and sends its source a *challenge*: [`CHALLENGE`], and eight bytes that
//! only the router can work out. The client returns those behind [`ANSWER`]. The two differ so that an echo is no answer.

/// The length of a challenge, and of an answer.
pub const LEN: usize = 16;

/// The start of a challenge.
pub const CHALLENGE: [u8; 8] = *b"NET64CK?";

/// The start of an answer.
pub const ANSWER: [u8; 8] = *b"NET64CK!";

/// Returns the answer to a datagram, if that is a challenge.
pub fn answer(datagram: &[u8]) -> Option<[u8; LEN]> {
    let cookie = datagram.strip_prefix(&CHALLENGE)?.try_into().ok()?;
    Some(bytemuck::cast([ANSWER, cookie]))
}
