//! io_uring over the [kernel sockets](crate::udp): multishot receives into the frames, and batched sends from them.
//!
//! A [`Receiver`] takes the place of a [`Reader`](crate::udp::Reader), and
//! [`Writer::with_uring`](crate::udp::Writer::with_uring) that of `sendmmsg`. Both need Linux 6.1.

mod multishot;
mod receiver;
mod sender;
mod strips;

use std::io;

pub use receiver::Receiver;
pub(crate) use sender::Sender;
pub use strips::KERNEL_FRAMES;

/// Why io_uring is not available.
#[derive(Debug, thiserror::Error)]
#[error("{}", explain(.0))]
pub struct Unavailable(io::Error);

impl From<io::Error> for Unavailable {
    fn from(error: io::Error) -> Self {
        Self(error)
    }
}

fn explain(error: &io::Error) -> String {
    let cause = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "io_uring is forbidden by `sysctl kernel.io_uring_disabled`, or by a seccomp filter or security module, \
             as it is in most containers"
        }
        Some(libc::ENOSYS) => "the kernel has no io_uring, or a seccomp filter hides it",
        Some(libc::EINVAL) => "io_uring needs Linux 6.1 or later",
        Some(libc::ENOMEM) => "there is no memory for io_uring's rings, which `ulimit -l` may limit",
        _ => "cannot set up io_uring",
    };
    format!("{cause}: {error}")
}

/// Tries each system call and kind of request that receiving needs, on a socket that has no address.
pub fn probe() -> Result<(), Unavailable> {
    // Some time after a ring is closed, the kernel interrupts each thread that used it.
    let thread = std::thread::Builder::new().spawn(multishot::probe)?;
    Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}
