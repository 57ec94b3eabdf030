//! Bringing AF_XDP up on an interface, in the fastest mode that works.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use net64_abi::packet::MAX_WIRE_BYTES;
use net64_attach::umem::Umem;
use net64_userspace::interface::Interface;
use net64_userspace::query::device;
use net64_userspace::xdp::program::{AttachMode, Attachment, Program};
use net64_userspace::xdp::{BindMode, Socket, SocketError};
use rustix::io::Errno;
use tracing::warn;

use crate::Config;
use crate::site::Site;
use crate::status::Backend;
use crate::takeover::LinkOffer;

/// The size of the program's map of sockets. The number of queues can change, so it is not that.
const MAX_QUEUES: u32 = 1024;

/// The XDP program. Until it is given sockets and ports, it passes everything.
pub(crate) struct Xdp {
    pub(crate) program: Program,
    /// The index of the interface that it is attached to.
    attached: Option<u32>,
    /// Why it runs in generic mode, if it does.
    not_native: Option<String>,
    steered: Vec<IpAddr>,
    busy_poll: bool,
    checksum_offload: bool,
}

impl Xdp {
    /// Loads the program and attaches it. That comes before all else because it can change the number of queues, and
    /// because some drivers bind no socket without it. If a running router has a `link` on the interface, its program
    /// stays there until this one is [enthroned](Self::enthrone).
    pub(crate) fn start(site: &Site, config: &Config, link: Option<&(LinkOffer, OwnedFd)>) -> Result<(Self, u32)> {
        let interface = site.interface.as_ref().context("XDP needs an interface: name one with --iface")?;
        let mac = needs_ethernet(interface)?;
        let mut xdp = Self {
            program: Program::load(MAX_QUEUES, MAX_WIRE_BYTES, net64_engine::guard_lines(config.max_sessions))?,
            attached: None,
            not_native: None,
            steered: Vec::new(),
            busy_poll: config.busy_poll,
            checksum_offload: config.checksum_offload,
        };
        xdp.steer(site.ips())?;
        if let Some((offer, link)) = link.filter(|(offer, _)| offer.ifindex == interface.index) {
            let mode = if offer.not_native.is_some() { AttachMode::Generic } else { AttachMode::Native };
            xdp.program.adopt_link(link.try_clone()?, Attachment { mode, uses_frags: offer.uses_frags }, mac)?;
            (xdp.attached, xdp.not_native) = (Some(offer.ifindex), offer.not_native.clone());
        }
        xdp.attach(interface)?;
        Ok((xdp, interface.rx_queues()))
    }

    /// For a router that takes over.
    pub(crate) fn offer_link(&self) -> Option<(LinkOffer, BorrowedFd<'_>)> {
        let (link, Attachment { uses_frags, .. }) = self.program.link()?;
        Some((LinkOffer { ifindex: self.attached?, not_native: self.not_native.clone(), uses_frags }, link))
    }

    /// Makes the link this router's alone, with this program in it.
    pub(crate) fn enthrone(&mut self) {
        self.program.share_link(false);
        if let Err(error) = self.program.enthrone() {
            warn!("{error}");
            self.forget_device();
        }
    }

    pub(crate) fn is_attached(&self) -> bool {
        self.attached.is_some()
    }

    /// Has the program take the packets of these addresses, and of no other.
    pub(crate) fn steer(&mut self, addresses: Vec<IpAddr>) -> Result<()> {
        if addresses != self.steered {
            self.program.set_addresses(&addresses)?;
            self.steered = addresses;
        }
        Ok(())
    }

    /// Does nothing if the program is on this interface already: attaching can take the link down for seconds.
    pub(crate) fn attach(&mut self, interface: &Interface) -> Result<()> {
        if self.attached == Some(interface.index) && !self.program.has_lost_device() {
            return Ok(());
        }
        needs_ethernet(interface)?;
        self.attached = None;
        // A bond accepts a native program, but runs it on its members, whose packets its own sockets refuse.
        self.not_native = match interface.aggregate {
            true => Some(format!("{} is a bond or a team, and AF_XDP cannot use those natively", interface.name)),
            false => match self.program.attach(interface.index, AttachMode::Native) {
                Err(error)
                    if matches!(error.errno().map(Errno::from_raw_os_error), Some(Errno::BUSY | Errno::EXIST)) =>
                {
                    return Err(error.into());
                }
                outcome => outcome.err().map(|error| error.to_string()),
            },
        };
        if self.not_native.is_some() {
            self.program.attach(interface.index, AttachMode::Generic)?;
        }
        self.attached = Some(interface.index);
        Ok(())
    }

    /// Notes that the kernel has detached the program along with its device.
    pub(crate) fn forget_device(&mut self) {
        self.program.detach();
        self.attached = None;
    }

    /// Binds a socket to each of `queues` queues, after `fill` has given it frames, and returns their mode and its
    /// reason. Every socket that was filled is left in `sockets`, even on an error.
    pub(crate) fn bind(
        &mut self,
        umem: &Umem,
        chunk_bytes: u32,
        queues: u32,
        sockets: &mut Vec<Socket>,
        mut fill: impl FnMut(u32, Socket) -> Socket,
    ) -> Result<(Backend, String)> {
        let ifindex = self.attached.context("the XDP program is not attached")?;
        sockets.push(fill(0, Socket::with_umem(umem, chunk_bytes, self.checksum_offload)?));
        let mode = self.bind_first(&mut sockets[0], ifindex)?;
        // In copy mode the kernel stands in for a NIC that cannot. In zero-copy mode the request would be ignored.
        ensure!(
            !self.checksum_offload || !sockets[0].is_zero_copy() || device::finishes_zero_copy_checksums(ifindex),
            "this driver does not finish the checksums of AF_XDP: leave out --checksum-offload"
        );
        for queue in 1..queues {
            sockets.push(fill(queue, Socket::without_umem()?));
            if let [first, .., newest] = &mut sockets[..] {
                newest.bind_beside(first, ifindex, queue)?;
            }
        }
        for (queue, socket) in (0..).zip(sockets) {
            socket.transmitter.offloads_checksums = self.checksum_offload;
            if self.busy_poll {
                socket.poll_busily()?;
            }
            self.program.set_socket(queue, socket.as_fd())?;
        }
        Ok(mode)
    }

    fn bind_first(&self, socket: &mut Socket, ifindex: u32) -> Result<(Backend, String)> {
        let (backend, reason) = match &self.not_native {
            Some(why) => (Backend::XdpGeneric, why.clone()),
            None => match socket.bind(ifindex, 0, BindMode::ZeroCopy) {
                Ok(()) if socket.is_zero_copy() => {
                    return Ok((Backend::XdpZerocopy, "the driver supports zero-copy".to_owned()));
                }
                Ok(()) => return Ok((Backend::XdpCopy, "the kernel reports copy mode".to_owned())),
                Err(SocketError::Failed(_, cause)) => {
                    (Backend::XdpCopy, format!("the driver runs XDP but refused zero-copy: {cause}"))
                }
                Err(error) => return Err(error.into()),
            },
        };
        socket.bind(ifindex, 0, BindMode::Copy)?;
        Ok((backend, reason))
    }
}

fn needs_ethernet(interface: &Interface) -> Result<[u8; 6]> {
    interface.mac.with_context(|| format!("XDP needs Ethernet, which {} is not", interface.name))
}
