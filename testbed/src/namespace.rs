//! Anonymous network namespaces.

#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::{io, panic, thread};

use net64_userspace::netlink::Netlink;
use net64_userspace::netlink::route::RouteNetlinkMessage;
use net64_userspace::netlink::route::link::{LinkFlags, LinkMessage};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

/// The index of the loopback interface, which is the same in every namespace.
const LOOPBACK_INDEX: u32 = 1;

/// A network namespace with no name. The kernel removes it, with its interfaces, once this handle and every socket
/// and process inside it are gone.
#[derive(Debug)]
pub struct Namespace {
    /// The namespace's descriptor, which is shared with the commands that are to start inside.
    descriptor: Arc<OwnedFd>,
}

impl Namespace {
    /// Makes a namespace that holds only a loopback interface, which is up.
    pub fn new() -> io::Result<Self> {
        on_own_thread(|| {
            // SAFETY: only unsharing the descriptor table is hazardous, and this leaves it shared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.map_err(|errno| {
                let message = format!("cannot make a network namespace, which takes root or CAP_SYS_ADMIN: {errno}");
                io::Error::new(errno.kind(), message)
            })?;
            set_link_up(&mut Netlink::open()?, LOOPBACK_INDEX)?;
            Self::current()
        })
    }

    /// Returns the namespace that the calling thread is in.
    pub fn current() -> io::Result<Self> {
        Ok(Self { descriptor: Arc::new(File::open("/proc/thread-self/ns/net")?.into()) })
    }

    /// Runs `work` on a thread inside the namespace, and passes on its result or its panic.
    ///
    /// Sockets, threads and processes that it makes stay inside, wherever they are used afterwards.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            enter(self.as_fd()).expect("whoever made a namespace may enter it");
            work()
        })
    }

    /// Prepares a command whose process starts inside the namespace.
    ///
    /// `CommandExt::uid` takes effect before the child enters, and so forbids that. To start an unprivileged process
    /// inside, spawn a plain command from [`Namespace::run`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let descriptor = Arc::clone(&self.descriptor);
        let mut command = Command::new(program);
        let hook = move || enter(descriptor.as_fd());
        // SAFETY: the hook makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(hook) };
        command
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Brings an interface up.
pub(crate) fn set_link_up(netlink: &mut Netlink, index: u32) -> io::Result<()> {
    let mut link = LinkMessage::default();
    link.header.index = index;
    link.header.flags = LinkFlags::Up;
    link.header.change_mask = LinkFlags::Up;
    netlink.request(RouteNetlinkMessage::SetLink(link), 0)?;
    Ok(())
}

fn enter(namespace: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))?)
}

/// Runs `work` on a short-lived thread. A namespace belongs to a thread, so changing it there leaves the caller where
/// it was.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        // libtest names a thread after its test, and panic messages show that name.
        let name = thread::current().name().unwrap_or("namespace").to_owned();
        let worker = thread::Builder::new().name(name).spawn_scoped(scope, work).expect("cannot start a thread");
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
