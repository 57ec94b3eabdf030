//! Between C and Rust: pointers, addresses, errors and panics.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use net64_node::{Error, SendError};
use socket2::{SockAddr, SockAddrStorage};

use crate::system::{errno_in, set_errno, sockaddr, socklen_t};

/// A pointer is null, or a setting or an address cannot be used.
pub const NET64_E_INVALID: c_int = -1;
/// There is no room at the moment, or the node that was to take a session has stalled. Flush, and try again later.
pub const NET64_E_FULL: c_int = -2;
/// The session is pending, so it can be sent only three times as much as it has sent.
pub const NET64_E_NOT_ACCEPTED: c_int = -3;
/// The session is not one of this node's open sessions.
pub const NET64_E_CLOSED: c_int = -4;
/// The payload is longer than net64_max_payload().
pub const NET64_E_TOO_LARGE: c_int = -5;
/// There is no router at the moment. The node attaches to the next one by itself.
pub const NET64_E_DETACHED: c_int = -6;
/// The session is being handed off, or its hand-off is not at the step that the call is for.
pub const NET64_E_HAND_OFF: c_int = -7;
/// The node has left or never existed, or is not one that a session can be handed to.
pub const NET64_E_NO_SUCH_NODE: c_int = -8;
/// No router answered in time.
pub const NET64_E_NO_ROUTER: c_int = -9;
/// The router will not serve this node or this user, or is older than this library.
pub const NET64_E_REFUSED: c_int = -10;
/// A system call failed, or the router broke the protocol.
pub const NET64_E_SYSTEM: c_int = -11;
/// This library has a bug. Free the handle.
pub const NET64_E_PANIC: c_int = -12;
/// The call is about a key, and the node is unlisted.
pub const NET64_E_NO_CLUSTER: c_int = -13;

/// Why a call failed.
pub(crate) enum Failure {
    Invalid(&'static str),
    Node(Error),
    Io(io::Error),
    Panic,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Node(error)
    }
}

impl From<SendError> for Failure {
    fn from(error: SendError) -> Self {
        Self::Node(error.into())
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error.downcast().map_or_else(Self::Io, Self::Node)
    }
}

/// A failure as each of the two layers reports it.
struct ErrorNumbers {
    /// One of the `NET64_E_` codes.
    code: c_int,
    errno: c_int,
}

impl Failure {
    fn numbers(&self) -> ErrorNumbers {
        let (code, errno) = match self {
            Self::Invalid(_) | Self::Node(Error::Setting(_) | Error::Send(SendError::BadAddress)) => {
                (NET64_E_INVALID, libc::EINVAL)
            }
            Self::Node(Error::Send(error)) => match error {
                SendError::Full | SendError::Stalled => (NET64_E_FULL, libc::EAGAIN),
                SendError::NoRoute => (NET64_E_SYSTEM, libc::ENETUNREACH),
                SendError::NotAccepted => (NET64_E_NOT_ACCEPTED, libc::EACCES),
                SendError::TooLarge { .. } => (NET64_E_TOO_LARGE, libc::EMSGSIZE),
                SendError::Detached => (NET64_E_DETACHED, libc::ENETDOWN),
                SendError::InHandOff | SendError::NotFenced => (NET64_E_HAND_OFF, libc::EBUSY),
                SendError::NoSuchNode => (NET64_E_NO_SUCH_NODE, libc::ENOENT),
                SendError::NoCluster => (NET64_E_NO_CLUSTER, libc::ENOTSUP),
                _ => (NET64_E_CLOSED, libc::ENOTCONN),
            },
            Self::Node(Error::NoRouter { .. } | Error::RouterGone) => (NET64_E_NO_ROUTER, libc::ENETDOWN),
            Self::Node(Error::NotAllowed { .. }) => (NET64_E_REFUSED, libc::EACCES),
            Self::Node(Error::Refused(_)) => (NET64_E_REFUSED, libc::ECONNREFUSED),
            Self::Node(Error::RouterTooOld { .. }) => (NET64_E_REFUSED, libc::EPROTONOSUPPORT),
            Self::Io(error) if error.kind() == ErrorKind::WouldBlock => (NET64_E_FULL, libc::EAGAIN),
            Self::Node(Error::System { cause, .. }) | Self::Io(cause) => (NET64_E_SYSTEM, errno_of(cause)),
            Self::Node(_) => (NET64_E_SYSTEM, libc::EPROTO),
            Self::Panic => (NET64_E_PANIC, libc::EIO),
        };
        ErrorNumbers { code, errno }
    }

    fn message(&self) -> String {
        match self {
            Self::Invalid(text) => (*text).to_owned(),
            Self::Node(error) => error.to_string(),
            Self::Io(error) => error.to_string(),
            Self::Panic => "a bug in libnet64, of which standard error has more".to_owned(),
        }
    }
}

/// The `errno` for an error of the system, or for one that a socket has kept for its user.
fn errno_of(error: &io::Error) -> c_int {
    errno_in(error).unwrap_or(match error.kind() {
        ErrorKind::NetworkUnreachable => libc::ENETUNREACH,
        ErrorKind::AddrInUse => libc::EADDRINUSE,
        ErrorKind::OutOfMemory => libc::ENOBUFS,
        _ => libc::EIO,
    })
}

/// A thread's last failure. It is put into words only when somebody asks, because `EAGAIN` is a common one.
#[derive(Default)]
struct LastError {
    /// The failure, until it has been put into words.
    failure: Option<Failure>,
    text: CString,
}

thread_local! {
    static LAST_ERROR: RefCell<LastError> = RefCell::default();
}

/// Runs a call. If it fails or panics, this keeps the failure for [`net64_last_error`] and returns its numbers.
#[inline]
fn catch_failure<T>(call: impl FnOnce() -> Result<T, Failure>) -> Result<T, ErrorNumbers> {
    match catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Failure::Panic)) {
        Ok(value) => Ok(value),
        Err(failure) => {
            let numbers = failure.numbers();
            // A thread that is ending has nowhere to keep the failure.
            _ = LAST_ERROR.try_with(|last| last.borrow_mut().failure = Some(failure));
            Err(numbers)
        }
    }
}

/// Runs a call of the event layer, and returns its result or a negative code.
#[inline]
pub(crate) fn value_or_code(call: impl FnOnce() -> Result<c_int, Failure>) -> c_int {
    catch_failure(call).unwrap_or_else(|numbers| numbers.code)
}

/// Runs a call of the event layer that has no result, and returns zero or a negative code.
#[inline]
pub(crate) fn zero_or_code(call: impl FnOnce() -> Result<(), Failure>) -> c_int {
    value_or_code(|| call().map(|()| 0))
}

/// Runs a call, and returns its result. If it fails, this sets `errno` and returns `on_failure`.
#[inline]
pub(crate) fn value_or_errno<T>(on_failure: T, call: impl FnOnce() -> Result<T, Failure>) -> T {
    catch_failure(call).unwrap_or_else(|numbers| {
        set_errno(numbers.errno);
        on_failure
    })
}

/// Drops a handle, and keeps any panic from the caller.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    _ = catch_failure(|| {
        drop(handle);
        Ok(())
    });
}

/// Returns the version of the library that is loaded, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn net64_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Describes the last failure on this thread. The text is valid until this thread calls net64_last_error() again.
#[unsafe(no_mangle)]
pub extern "C" fn net64_last_error() -> *const c_char {
    let describe = |last: &RefCell<LastError>| {
        let mut last = last.borrow_mut();
        if let Some(failure) = last.failure.take() {
            last.text = CString::new(failure.message().replace('\0', "")).unwrap_or_default();
        }
        last.text.as_ptr()
    };
    LAST_ERROR.try_with(describe).unwrap_or(c"".as_ptr())
}

const NULL_POINTER: Failure = Failure::Invalid("a pointer is null");

/// Fails if a pointer is null. A handle or a pointer to a result is declared as an `Option` of a reference, so that
/// using it needs no `unsafe`.
#[inline]
pub(crate) fn non_null<T>(pointer: Option<T>) -> Result<T, Failure> {
    pointer.ok_or(NULL_POINTER)
}

/// Checks a TOS, which C gives as an `int`, as it does to `setsockopt`.
#[inline]
pub(crate) fn tos_byte(tos: c_int) -> Result<u8, Failure> {
    tos.try_into().map_err(|_| Failure::Invalid("a TOS is from 0 to 255"))
}

/// Borrows a C array.
///
/// # Safety
///
/// `start` must be null, or point to `len` values that do not change for `'a`.
#[inline]
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize) -> Result<&'a [T], Failure> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() => Err(NULL_POINTER),
        _ if len > isize::MAX as usize / size_of::<T>() => Err(Failure::Invalid("a length is negative")),
        // SAFETY: `start` is not null, so it points to `len` values. Their size has just been checked.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

/// Borrows a C buffer.
///
/// # Safety
///
/// `start` must be null, or point to `len` bytes that do not change for `'a`.
#[inline]
pub(crate) unsafe fn bytes<'a>(start: *const c_void, len: usize) -> Result<&'a [u8], Failure> {
    // SAFETY: `start` is null, or points to `len` bytes.
    unsafe { slice(start.cast(), len) }
}

/// Borrows a C buffer in order to write to it.
///
/// # Safety
///
/// `start` must be null, or point to `len` writable bytes that nothing else uses for `'a`.
#[inline]
pub(crate) unsafe fn bytes_mut<'a>(start: *mut c_void, len: usize) -> Result<&'a mut [u8], Failure> {
    // SAFETY: `start` is null, or points to `len` bytes.
    if unsafe { bytes(start, len) }?.is_empty() {
        return Ok(&mut []);
    }
    // SAFETY: `bytes` has checked the pointer and the length, and the bytes are writable and not otherwise in use. They
    // are only written, so they need not be initialised.
    Ok(unsafe { std::slice::from_raw_parts_mut(start.cast(), len) })
}

/// Borrows a C string, or returns `None` for a null pointer.
///
/// # Safety
///
/// `start` must be null, or point to a string that ends with a NUL and does not change for `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char) -> Option<&'a CStr> {
    if start.is_null() {
        return None;
    }
    // SAFETY: `start` is not null, so it points to a string that ends with a NUL.
    Some(unsafe { CStr::from_ptr(start) })
}

/// Borrows a C string that must be there, and be UTF-8.
///
/// # Safety
///
/// `start` must be null, or point to a string that ends with a NUL and does not change for `'a`.
pub(crate) unsafe fn utf8<'a>(start: *const c_char) -> Result<&'a str, Failure> {
    // SAFETY: `start` is null or a C string.
    non_null(unsafe { text(start) })?.to_str().map_err(|_| Failure::Invalid("a key, a name or a path is not UTF-8"))
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
///
/// # Safety
///
/// `address` must be null, or point to `len` bytes.
pub(crate) unsafe fn read_address(address: *const sockaddr, len: socklen_t) -> Result<SocketAddr, Failure> {
    let mut storage = SockAddrStorage::zeroed();
    if len > storage.size_of() {
        return Err(Failure::Invalid("an address is longer than a sockaddr_storage"));
    }
    // SAFETY: `address` is null, or points to `len` bytes.
    let source = unsafe { bytes(address.cast(), len as usize) }?;
    // SAFETY: the storage has room for `len` bytes, as just checked, and any bytes are valid in it.
    unsafe { (&raw mut storage).cast::<u8>().copy_from(source.as_ptr(), len as usize) };

    // SAFETY: every byte of the storage is initialised, whatever family it claims. An address that is too short for its
    // family is refused below.
    match unsafe { SockAddr::new(storage, len) }.as_socket() {
        Some(address) if SockAddr::from(address).len() <= len => Ok(address),
        _ => Err(Failure::Invalid("an address is no whole sockaddr_in or sockaddr_in6")),
    }
}

/// Writes as much of `peer` as fits in `room` bytes, and returns its whole length.
///
/// # Safety
///
/// `target` must point to `room` writable bytes.
#[inline]
pub(crate) unsafe fn write_address(peer: SocketAddr, target: *mut sockaddr, room: socklen_t) -> socklen_t {
    let address = SockAddr::from(peer);
    // SAFETY: this copies no more than the address has, and no more than `target` has room for.
    unsafe { target.cast::<u8>().copy_from(address.as_ptr().cast(), address.len().min(room) as usize) };
    address.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_in_both_layers() {
        assert_eq!(zero_or_code(|| panic!("on purpose")), NET64_E_PANIC);
        assert_eq!(value_or_errno(-1, || panic!("on purpose")), -1);
        #[cfg(unix)]
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EIO));
        // SAFETY: `net64_last_error` returns a C string, which lasts until its next call.
        assert!(unsafe { text(net64_last_error()) }.unwrap().to_str().unwrap().contains("a bug"));
    }
}
