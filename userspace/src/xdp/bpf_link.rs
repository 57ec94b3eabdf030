//! Attaching the XDP program, by `bpf_link` alone. aya answers EINVAL by trying netlink, and that attachment would
//! outlive a crash. aya also takes a pinned program only from a process that may open every program by its id.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const BPF_XDP: u32 = 37;
const XDP_FLAGS_SKB_MODE: u32 = 1 << 1;
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;

/// Where in the kernel the program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachMode {
    /// The program runs in the driver, before the kernel spends anything on the packet. Zero-copy needs this.
    Native,
    /// The program runs in the network stack. That is slower, but every interface has it.
    Generic,
}

/// Commands of `bpf` that only read their attributes, and whatever those point to.
enum Command {
    UpdateElement = 2,
    OpenPinned = 7,
    Create = 28,
    Update = 29,
    Detach = 34,
}

/// A `bpf_link`, which keeps a program attached for as long as it lives.
#[derive(Debug)]
pub(super) struct BpfLink {
    fd: OwnedFd,
    /// Whether another router has the link too, and must not lose it when this one ends.
    is_shared: bool,
}

impl BpfLink {
    pub(super) fn create(program: BorrowedFd<'_>, ifindex: u32, mode: AttachMode) -> io::Result<Self> {
        let flags = match mode {
            AttachMode::Native => XDP_FLAGS_DRV_MODE,
            AttachMode::Generic => XDP_FLAGS_SKB_MODE,
        };
        let fd = bpf(Command::Create, &[program.as_raw_fd() as u32, ifindex, BPF_XDP, flags])?;
        // SAFETY: the call returned a new descriptor, which nothing else owns.
        Ok(Self { fd: unsafe { OwnedFd::from_raw_fd(fd) }, is_shared: false })
    }

    /// Wraps a link that another router made and still has.
    pub(super) fn shared(fd: OwnedFd) -> Self {
        Self { fd, is_shared: true }
    }

    pub(super) fn set_shared(&mut self, is_shared: bool) {
        self.is_shared = is_shared;
    }

    pub(super) fn replace_program(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        bpf(Command::Update, &[self.fd.as_raw_fd() as u32, program.as_raw_fd() as u32])?;
        Ok(())
    }

    pub(super) fn has_lost_device(&self) -> bool {
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.fd.as_raw_fd()));
        info.is_ok_and(|info| info.lines().any(|line| line.split_whitespace().eq(["ifindex:", "0"])))
    }
}

impl AsFd for BpfLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for BpfLink {
    /// Closing alone would leave the program attached while a child, between fork and exec, holds a copy of the
    /// descriptor. Should this call fail, closing still detaches.
    fn drop(&mut self) {
        if !self.is_shared {
            _ = bpf(Command::Detach, &[self.fd.as_raw_fd() as u32]);
        }
    }
}

/// Opens the program that is pinned at `path`.
pub(super) fn open_pinned(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let fd = bpf(Command::OpenPinned, bytemuck::cast_slice(&[path.as_ptr().expose_provenance() as u64]))?;
    // SAFETY: the call returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Makes a program the first of an array of programs.
pub(super) fn set_program(array: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let (key, value) = (0_u32, program.as_raw_fd());
    let array = bytemuck::cast([array.as_raw_fd(), 0]);
    let pointers = [(&raw const key).expose_provenance(), (&raw const value).expose_provenance()];
    bpf(Command::UpdateElement, bytemuck::cast_slice(&[array, pointers[0] as u64, pointers[1] as u64])).map(drop)
}

/// Calls `bpf`. `attributes` are the leading fields of `bpf_attr`, and the kernel takes the rest as zero.
fn bpf(command: Command, attributes: &[u32]) -> io::Result<RawFd> {
    let size = size_of_val(attributes);
    // SAFETY: the kernel only reads the attributes, within the size given, and checks any pointer that it reads through.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_int, attributes.as_ptr(), size) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as RawFd) }
}
