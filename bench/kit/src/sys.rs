//! The system calls of the harness that rustix does not offer.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

const ETHTOOL_SGRO: u32 = 0x2c;

/// The CPU time that all the threads of a process have used, in user space and in the kernel.
pub fn cpu_time(pid: u32) -> io::Result<Duration> {
    let mut clock = 0;
    // SAFETY: the pointer is to a live, writable clock id.
    let errno = unsafe { libc::clock_getcpuclockid(pid as libc::pid_t, &raw mut clock) };
    if errno != 0 {
        return Err(io::Error::from_raw_os_error(errno));
    }
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live, writable `timespec`.
    check(unsafe { libc::clock_gettime(clock, &raw mut time) })?;
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Does `ethtool -K INTERFACE gro on` in the calling thread's network namespace.
pub fn enable_gro(interface: &str) -> io::Result<()> {
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // The kernel's `struct ethtool_value`: a command and its argument.
    let mut value = [ETHTOOL_SGRO, 1];
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut value).cast() },
    };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }
    // SAFETY: SIOCETHTOOL takes an `ifreq`, whose data points to the structure that its command names. Both are
    // writable and outlive the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })
}

/// Puts a thread, or with 0 the calling one, under a scheduling policy.
pub fn schedule(thread: u32, policy: libc::c_int) -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority: (policy == libc::SCHED_FIFO).into() };
    // SAFETY: the pointer is to a live `sched_param`.
    check(unsafe { libc::sched_setscheduler(thread as libc::pid_t, policy, &raw const parameters) })
}

/// Sets a socket option that is an integer.
pub fn set_option(socket: BorrowedFd<'_>, level: libc::c_int, name: libc::c_int, value: libc::c_int) -> io::Result<()> {
    let len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the pointer is to a live integer of the stated size.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), len) })
}

/// Waits in the C library's `select` until a descriptor is readable, and returns whether it is.
pub fn select(fd: BorrowedFd<'_>, timeout: Duration) -> io::Result<bool> {
    let fd = fd.as_raw_fd();
    assert!((fd as usize) < libc::FD_SETSIZE, "`select` cannot wait for descriptor {fd}");
    // SAFETY: a set is an array of integers, and is empty if they are zero.
    let mut set: libc::fd_set = unsafe { std::mem::zeroed() };
    // SAFETY: the set is live, and has room for this descriptor.
    unsafe { libc::FD_SET(fd, &raw mut set) };
    let mut time = libc::timeval { tv_sec: timeout.as_secs() as _, tv_usec: timeout.subsec_micros().into() };
    // SAFETY: each pointer is null, or is to a live, writable value of its type.
    let ready = unsafe { libc::select(fd + 1, &raw mut set, null_mut(), null_mut(), &raw mut time) };
    check(ready).map(|()| ready > 0)
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Opens a file in a fresh mount of a kernel file system. The mount is attached nowhere, and ends with the file.
pub fn open_in_new_mount(file_system: &str, path: &str, access: OFlags) -> io::Result<File> {
    let context = rustix::mount::fsopen(file_system, FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    let mount = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(rustix::fs::openat(&mount, path, access | OFlags::CLOEXEC, Mode::empty())?.into())
}
