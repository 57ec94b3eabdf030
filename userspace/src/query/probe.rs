//! Whether this process may use a kernel facility, found by trying. What a probe makes is tied to no interface, and is
//! closed at once.

use std::io;

use aya::programs::ProgramType;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// Opens an AF_XDP socket, and does not bind it.
pub fn xdp_socket() -> io::Result<()> {
    rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    Ok(())
}

/// Loads an empty XDP program, and does not attach it.
pub fn xdp_program() -> io::Result<()> {
    match aya::sys::is_program_supported(ProgramType::Xdp) {
        Ok(true) => Ok(()),
        Ok(false) => Err(io::ErrorKind::Unsupported.into()),
        Err(aya::programs::ProgramError::SyscallError(error)) => Err(error.io_error),
        Err(error) => Err(io::Error::other(error)),
    }
}

/// Makes an io_uring of one entry.
pub fn io_uring() -> io::Result<()> {
    io_uring::IoUring::new(1)?;
    Ok(())
}
