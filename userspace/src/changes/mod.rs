//! Watches the host for changes, and says which flows they concern.
//!
//! The fast path remembers what the kernel decided about a flow for the length of a lease. When something changes that
//! the decision rested on, the lease should end early. Naming too many flows costs only speed, so whatever is not
//! understood concerns all of them.
//!
//! Some changes are not seen here, and take effect when the lease ends: legacy iptables, ipset, most sysctls, set
//! elements that a packet adds or a time-out removes, and deleted conntrack entries. The kernel would announce the
//! last, but then it builds a message for every entry that expires, which in a flood is one for each packet.

mod icmp;
mod interfaces;
mod ipsec;
mod neighbours;
mod nftables;
mod ranges;
mod routing;

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll;

/// What has changed on the host, in terms of the flows that must be checked again.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Links or addresses have changed, so the interface must be read again.
    pub interfaces: bool,
    /// Something has changed that may concern any flow, and that some hosts change all the time: a rule of the firewall,
    /// or any link.
    pub firewall: bool,
    /// Flows with either end in one of these ranges are concerned. Addresses are numbered by
    /// [`Ip::to_bits`](net64_abi::packet::Ip::to_bits). The ranges are in order, and do not overlap.
    pub addresses: Vec<RangeInclusive<u128>>,
    /// Flows whose clients have one of these addresses are concerned. Anybody can have an address put here, by ICMP.
    pub clients: Vec<u128>,
    /// Flows whose replies go to one of these hardware addresses are concerned.
    pub next_hops: Vec<[u8; 6]>,
}

impl Changes {
    /// The range in [`addresses`](Self::addresses) that concerns every flow.
    pub const ALL_ADDRESSES: RangeInclusive<u128> = 0..=u128::MAX;

    fn concern_every_flow(&mut self) {
        self.addresses.push(Self::ALL_ADDRESSES);
    }
}

/// One kind of notification from the kernel.
trait Source: Send {
    /// Returns a descriptor that is readable when [`drain`](Self::drain) has work to do.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Reads a bounded number of notifications, and adds what they concern to `changes`.
    fn drain(&mut self, changes: &mut Changes);
}

/// Watches the network namespace of the thread that opened it. Its descriptor is readable when there is something to
/// [`drain`](Self::drain).
pub struct Watcher {
    epoll: OwnedFd,
    sources: Vec<Box<dyn Source>>,
}

impl Watcher {
    /// Watches only links and addresses. Needs no privileges.
    pub fn of_interfaces() -> io::Result<Self> {
        let mut watcher = Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, sources: Vec::new() };
        watcher.add(interfaces::Interfaces::open()?)?;
        Ok(watcher)
    }

    /// Watches all that the kernel announces, and leaves out what it was built without. Needs CAP_NET_ADMIN and
    /// CAP_NET_RAW.
    pub fn of_everything() -> io::Result<Self> {
        let mut watcher = Self::of_interfaces()?;
        watcher.add(routing::Routing::open()?)?;
        watcher.add(neighbours::Neighbours::open()?)?;
        watcher.add_if_supported(nftables::Nftables::open())?;
        watcher.add_if_supported(ipsec::Ipsec::open())?;
        watcher.add(icmp::Icmp::open(&icmp::V4)?)?;
        watcher.add_if_supported(icmp::Icmp::open(&icmp::V6))?;
        Ok(watcher)
    }

    /// Returns what has changed since the last call. The work is bounded, and what is left keeps the descriptor
    /// readable.
    ///
    /// This may read some of the kernel's tables, so call it in the namespace that is watched. Without CAP_NET_ADMIN,
    /// a change to the elements of an nftables set gives [`Changes::firewall`] instead of their addresses.
    pub fn drain(&mut self) -> Changes {
        let mut changes = Changes::default();
        for source in &mut self.sources {
            source.drain(&mut changes);
        }
        ranges::merge(&mut changes.addresses);
        changes.next_hops.sort_unstable();
        changes.next_hops.dedup();
        changes
    }

    fn add(&mut self, source: impl Source + 'static) -> io::Result<()> {
        wake_on(&self.epoll, source.descriptor())?;
        self.sources.push(Box::new(source));
        Ok(())
    }

    fn add_if_supported(&mut self, source: io::Result<impl Source + 'static>) -> io::Result<()> {
        match source {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EAFNOSUPPORT)) => Ok(()),
            source => self.add(source?),
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// Makes an epoll set readable whenever `descriptor` is.
fn wake_on(epoll: impl AsFd, descriptor: impl AsFd) -> io::Result<()> {
    Ok(epoll::add(epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}
