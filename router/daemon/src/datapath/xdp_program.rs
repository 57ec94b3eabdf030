//! The XDP program: where it is attached, in which mode, and what its maps hold.

use std::num::NonZeroU16;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use net64_abi::guard::{Refusal, Rule};
use net64_abi::packet::MAX_WIRE_BYTES;
use net64_abi::xdp::EVERY_PORT;
use net64_userspace::words::SharedWords;
use net64_userspace::xdp::program::{AttachMode, Attachment, Program, ProgramError};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::addresses::ServedAddresses;
use super::wire::WireDevice;
use crate::config::{Cidr, Config, Listing};
use crate::sys::retry_while_taken;

/// The size of the program's map of sockets. It is fixed, because the number of queues can change.
const MAX_QUEUES: u32 = 1024;

/// How a running router's program is attached. This is part of a takeover's messages, so its fields keep their names.
#[derive(Serialize, Deserialize)]
pub(crate) struct LinkOffer {
    ifindex: u32,
    /// Why the program is in generic mode, if it is.
    not_native: Option<String>,
    uses_frags: bool,
}

/// The link by which a running router's program is attached, in the hands of the router that takes over.
pub(crate) struct SharedLink {
    pub(crate) offer: LinkOffer,
    pub(crate) descriptor: OwnedFd,
}

/// How the rule for a range and a port changes. `None` stands for every port, and for no rule.
pub(crate) struct RuleChange {
    pub(crate) range: Cidr,
    pub(crate) port: Option<NonZeroU16>,
    pub(crate) old: Option<Listing>,
    pub(crate) new: Option<Listing>,
}

/// The XDP program. Until it is given sockets and ports, it passes everything.
pub(crate) struct XdpProgram {
    program: Program,
    /// The index of the device that the program is attached to.
    attached: Option<u32>,
    /// Why the program runs in generic mode, if it does.
    not_native: Option<String>,
}

/// A program that has just been attached, and what was then found on the wire.
pub(crate) struct AttachedProgram {
    pub(crate) program: XdpProgram,
    pub(crate) queues: u32,
    /// Whether the queues are those of a NIC, and not of a software device.
    pub(crate) is_on_nic: bool,
}

impl XdpProgram {
    /// Loads the program and attaches it. That comes before all else because it can change the number of queues, and
    /// because some drivers bind no socket without it. If a running router has a `link` on the device, its program stays
    /// there until [`replace_program`](Self::replace_program).
    pub(crate) fn start(
        addresses: &ServedAddresses,
        config: &Config,
        link: Option<&SharedLink>,
    ) -> Result<AttachedProgram> {
        let wire = WireDevice::of(addresses).context("XDP needs an interface: name one with --iface")?;
        let mac = wire.ethernet_address()?;

        let mut program = Self {
            program: Program::load(MAX_QUEUES, MAX_WIRE_BYTES, net64_engine::guard_lines(config.max_sessions))?,
            attached: None,
            not_native: None,
        };
        if let Some(link) = link
            && link.offer.ifindex == wire.index()
        {
            program.adopt_link(link, mac)?;
        }
        retry_while_taken(|| program.attach(wire), |error| error.downcast_ref().is_some_and(is_device_taken))?;
        Ok(AttachedProgram { program, queues: wire.rx_queues(), is_on_nic: wire.is_hardware() })
    }

    /// Attaches the program, natively if the device allows. It does nothing if the program is on this device already,
    /// because attaching can take the link down for seconds.
    pub(super) fn attach(&mut self, wire: WireDevice<'_>) -> Result<()> {
        if self.attached == Some(wire.index()) && !self.program.has_lost_device() {
            return Ok(());
        }
        wire.ethernet_address()?;

        self.attached = None;
        self.not_native = self.try_native(wire)?;
        if self.not_native.is_some() {
            self.program.attach(wire.index(), AttachMode::Generic)?;
        }
        self.attached = Some(wire.index());
        Ok(())
    }

    /// Attaches the program natively, or returns why only generic mode is left. An error rules out both modes.
    fn try_native(&mut self, wire: WireDevice<'_>) -> Result<Option<String>> {
        // A bond accepts a native program, but runs it on its members, whose packets its own sockets refuse.
        if wire.is_aggregate() {
            return Ok(Some(format!("{} is a bond or a team, and AF_XDP cannot use those natively", wire.name())));
        }

        let Err(error) = self.program.attach(wire.index(), AttachMode::Native) else { return Ok(None) };
        if is_device_taken(&error) { Err(error.into()) } else { Ok(Some(error.to_string())) }
    }

    pub(super) fn is_attached(&self) -> bool {
        self.attached.is_some()
    }

    /// Returns why the program runs in generic mode, if it does.
    pub(super) fn why_not_native(&self) -> Option<&str> {
        self.not_native.as_deref()
    }

    /// Notes that the kernel has detached the program along with its device.
    pub(super) fn forget_device(&mut self) {
        self.program.detach();
        self.attached = None;
    }
}

/// Returns whether an attempt to attach failed because another program has the device.
fn is_device_taken(error: &ProgramError) -> bool {
    matches!(error.errno().map(Errno::from_raw_os_error), Some(Errno::BUSY | Errno::EXIST))
}

/// The program's maps.
impl XdpProgram {
    /// Maps the memory of the program's guard, which the engine shares.
    pub(crate) fn map_guard(&self) -> Result<SharedWords> {
        Ok(self.program.guard()?)
    }

    /// Returns how many packets the guard has dropped for this reason.
    pub(super) fn drops(&self, reason: Refusal) -> u64 {
        self.program.drops(reason)
    }

    /// Has the program take only the frames that are sent to `mac`.
    pub(super) fn set_mac(&mut self, mac: [u8; 6]) -> Result<()> {
        Ok(self.program.set_mac(mac)?)
    }

    /// Has the program start or stop taking the packets of a port.
    pub(super) fn set_port(&mut self, port: u16, served: bool) -> Result<()> {
        Ok(self.program.set_port(port, served)?)
    }

    /// Has the program redirect a queue's packets to the socket that is bound to that queue.
    pub(super) fn set_socket(&mut self, queue: u32, socket: BorrowedFd<'_>) -> Result<()> {
        Ok(self.program.set_socket(queue, socket)?)
    }

    /// Has the program leave a queue's packets to the kernel.
    pub(super) fn unset_socket(&mut self, queue: u32) {
        self.program.unset_socket(queue);
    }

    /// Changes rules, with a system call for each. After an error, they are as they were.
    pub(super) fn change_rules(&mut self, mut changes: Vec<RuleChange>) -> Result<()> {
        // Removals come first, to make room.
        changes.sort_by_key(|change| change.new.is_some());

        let mut write = |RuleChange { range, port, .. }: &RuleChange, listing: Option<Listing>| {
            let port = port.map_or(EVERY_PORT, u16::from);
            self.program.set_rule(range.prefix(), range.prefix_bits(), port, listing.map(Rule::from))
        };
        for (done, change) in changes.iter().enumerate() {
            if let Err(error) = write(change, change.new) {
                for change in changes[..done].iter().rev() {
                    _ = write(change, change.old);
                }
                return Err(error.into());
            }
        }
        Ok(())
    }
}

/// Passing the link from one router to the next.
impl XdpProgram {
    /// Returns the link and its description for a router that takes over, if the program is attached.
    pub(super) fn offer_link(&self) -> Option<(LinkOffer, BorrowedFd<'_>)> {
        let (link, Attachment { uses_frags, .. }) = self.program.link()?;
        Some((LinkOffer { ifindex: self.attached?, not_native: self.not_native.clone(), uses_frags }, link))
    }

    /// Takes a share in a running router's link.
    fn adopt_link(&mut self, SharedLink { offer, descriptor }: &SharedLink, mac: [u8; 6]) -> Result<()> {
        let mode = if offer.not_native.is_some() { AttachMode::Generic } else { AttachMode::Native };
        self.program.adopt_link(descriptor.try_clone()?, Attachment { mode, uses_frags: offer.uses_frags }, mac)?;
        self.attached = Some(offer.ifindex);
        self.not_native.clone_from(&offer.not_native);
        Ok(())
    }

    /// Makes the link this router's alone, with this program in it.
    pub(super) fn replace_program(&mut self) {
        self.program.share_link(false);
        if let Err(error) = self.program.replace_program() {
            warn!("{error}");
            self.forget_device();
        }
    }

    /// Keeps the link attached when this program is dropped, provided that another process still has it open.
    pub(super) fn share_link(&mut self) {
        self.program.share_link(true);
    }
}
