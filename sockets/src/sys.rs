//! The options of sockets that rustix lacks.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;
use rustix::net::sockopt;

/// Sets an option whose value is an `int`.
pub fn set_option(socket: impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let len = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the pointer and the length describe `value`, which the kernel only reads.
    let status = unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), len) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Gives a socket's `SO_REUSEPORT` group a classic BPF program, whose result is the number of the socket that gets a packet.
pub fn select_reuseport_by(socket: impl AsFd, program: &[libc::sock_filter]) -> io::Result<()> {
    attach_program(socket, libc::SO_ATTACH_REUSEPORT_CBPF, program)
}

/// Has the kernel run a classic BPF program on each packet for this socket, and keep as many bytes as that returns.
pub fn attach_filter(socket: impl AsFd, program: &[libc::sock_filter]) -> io::Result<()> {
    attach_program(socket, libc::SO_ATTACH_FILTER, program)
}

/// Sets the socket option `name`, whose value is a classic BPF program.
fn attach_program(socket: impl AsFd, name: c_int, program: &[libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let len = size_of_val(&program) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the pointer and the length describe `program`, which describes a live slice. The kernel only reads both.
    let status = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, name, (&raw const program).cast(), len) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Returns how many datagrams the kernel has dropped instead of queueing them on this socket.
pub fn socket_drops(socket: impl AsFd) -> io::Result<u32> {
    let [.., drops] = get_option::<{ libc::SK_MEMINFO_DROPS as usize + 1 }>(socket, libc::SO_MEMINFO)?;
    Ok(drops)
}

/// Returns whether a socket's send buffer has room left.
pub fn has_send_room(socket: impl AsFd) -> io::Result<bool> {
    let [.., used, size] = get_option::<{ libc::SK_MEMINFO_SNDBUF as usize + 1 }>(socket, libc::SO_MEMINFO)?;
    Ok(used < size)
}

/// Returns the index of the interface to which a socket is bound, or zero.
pub fn bound_interface(socket: impl AsFd) -> io::Result<u32> {
    let [index] = get_option(socket, libc::SO_BINDTOIFINDEX)?;
    Ok(index)
}

/// Reads the first words of an option at the socket's own level.
fn get_option<const N: usize>(socket: impl AsFd, name: c_int) -> io::Result<[u32; N]> {
    let mut words = [0_u32; N];
    let mut len = size_of_val(&words) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `words`.
    let status = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, words.as_mut_ptr().cast(), &raw mut len) };
    if status == 0 { Ok(words) } else { Err(io::Error::last_os_error()) }
}

/// Gives a socket room for bursts. With CAP_NET_ADMIN it gets all that it asks for; without, the kernel caps the sizes
/// at `net.core.rmem_max` and `wmem_max`.
pub fn enlarge_buffers(socket: impl AsFd, bytes: usize) -> io::Result<()> {
    enlarge_receive_buffer(&socket, bytes)?;
    enlarge_send_buffer(socket, bytes)
}

/// Does for a socket's receive buffer alone what [`enlarge_buffers`] does.
pub fn enlarge_receive_buffer(socket: impl AsFd, bytes: usize) -> io::Result<()> {
    if sockopt::set_socket_recv_buffer_size_force(&socket, bytes).is_err() {
        sockopt::set_socket_recv_buffer_size(&socket, bytes)?;
    }
    Ok(())
}

/// Does for a socket's send buffer alone what [`enlarge_buffers`] does.
pub fn enlarge_send_buffer(socket: impl AsFd, bytes: usize) -> io::Result<()> {
    if sockopt::set_socket_send_buffer_size_force(&socket, bytes).is_err() {
        sockopt::set_socket_send_buffer_size(&socket, bytes)?;
    }
    Ok(())
}
