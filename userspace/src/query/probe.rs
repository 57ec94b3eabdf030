//! Whether this process may use a kernel facility, found by trying. What a probe makes is tied to no interface, and is
//! closed at once.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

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
    let mut parameters = [0_u64; 15];
    // SAFETY: the kernel reads and writes a `struct io_uring_params`, which has the 120 bytes of `parameters`.
    let descriptor = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1_u32, parameters.as_mut_ptr()) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has just opened this descriptor, and nothing else knows of it.
    drop(unsafe { OwnedFd::from_raw_fd(descriptor as i32) });
    Ok(())
}

/// The name of an interface's driver, which netlink does not give.
pub fn driver(interface: &str) -> io::Result<String> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    // A `struct ethtool_drvinfo`: the command, 32 bytes of name, and 160 of other things.
    let mut info = [0_u32; 49];
    info[0] = ETHTOOL_GDRVINFO;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: info.as_mut_ptr().cast() },
    };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: SIOCETHTOOL takes an `ifreq` whose data is the structure that its command names. `info` has that
    // structure's size, and both outlive the call.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(super::wire::up_to_nul(bytemuck::cast_slice(&info[1..9])))
}
