//! The XDP program: where it is attached, in which mode, and what its maps hold.

use std::num::NonZeroU16;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use net64_abi::guard::{MAX_QUEUES, Refusal, Rule};
use net64_abi::packet::MAX_WIRE_BYTES;
use net64_abi::xdp::{EVERY_PORT, Wiring};
use net64_userspace::ethtool;
use net64_userspace::interface::{Interface, Stack};
use net64_userspace::words::SharedWords;
use net64_userspace::xdp::program::{AttachMode, Attachment, Program, ProgramError};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::addresses::ServedAddresses;
use crate::config::{BackendChoice, Cidr, Config, Listing, Queues};
use crate::sys::retry_while_taken;

/// How a running router's program is attached to one device. This is part of a takeover's messages, so its fields keep their names.
#[derive(Serialize, Deserialize)]
pub(crate) struct LinkOffer {
    ifindex: u32,
    /// Why the program is in generic mode, if it is.
    not_native: Option<String>,
    /// Whether that is because native mode has failed the router's check of itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_fallen_back: bool,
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
    /// Why the program runs in generic mode, if it does.
    not_native: Option<String>,
    /// Whether that is because native mode has failed the router's check of itself.
    has_fallen_back: bool,
}

/// A program that has just been started, and the queues that it will serve.
pub(crate) struct StartedProgram {
    pub(crate) program: XdpProgram,
    pub(crate) queues: Queues,
}

impl XdpProgram {
    /// Loads the program and attaches it. That comes before all else because it can change the number of queues, and
    /// because some drivers bind no socket without it. If a running router has `links` on the devices, its program stays
    /// there until [`replace_program`](Self::replace_program).
    ///
    /// Under `auto`, another program on a device is no error: this one is attached when that has gone. That does not
    /// hold with a filter, which nothing would run meanwhile.
    pub(crate) fn start(addresses: &ServedAddresses, config: &Config, links: &[SharedLink]) -> Result<StartedProgram> {
        let stack = addresses.stack().context("XDP needs an interface: name one with --iface")?;
        let mac = ethernet_address(&stack.top)?;

        let mut program = Program::load(MAX_QUEUES, MAX_WIRE_BYTES, net64_engine::guard_lines(config.max_sessions))?;
        if let Some(path) = &config.xdp_filter {
            program.chain_to(path)?;
        }
        let mut this = Self { program, not_native: None, has_fallen_back: false };
        for link in links.iter().filter(|link| is_in(stack, link.offer.ifindex)) {
            this.adopt_link(link)?;
        }

        if this.is_attached() {
            this.program.set_mac(mac)?;
        } else if let Err(error) = retry_while_taken(|| this.attach(stack, None), is_device_taken)
            && !(config.backend == BackendChoice::Auto && config.xdp_filter.is_none() && is_device_taken(&error))
        {
            return Err(error);
        }
        let queues = Queues::of(this.wires_of(stack));
        Ok(StartedProgram { program: this, queues })
    }

    /// Has the program on the stack's wires natively or, if it must, on its top in generic mode, and nowhere else. It
    /// leaves alone a device that has the program already, because attaching can take the link down for seconds.
    ///
    /// After an error, the program may still be on some of the wires.
    pub(super) fn attach(&mut self, stack: &Stack, why_not_native: Option<&str>) -> Result<()> {
        let mac = ethernet_address(&stack.top)?;
        let wires = self.wires_of(stack);
        self.program.detach_unless(|ifindex| wires.iter().any(|wire| wire.index == ifindex));

        if self.not_native.is_none() || !self.is_attached() {
            self.not_native = why_not_native.or(stack.why_not_native.as_deref()).map(str::to_owned);
            self.has_fallen_back = why_not_native.is_some();
        }
        let mut outcome = Ok(());
        for wire in &stack.wires {
            if self.not_native.is_none() {
                match self.attach_natively(wire, stack.vlan != 0) {
                    Ok(why_not) => self.not_native = why_not,
                    Err(error) => outcome = Err(error),
                }
            }
        }
        if self.not_native.is_some() && !self.program.links().any(|(_, _, how)| how.mode == AttachMode::Generic) {
            outcome = self.program.attach(stack.top.index, AttachMode::Generic).map_err(Into::into);
        }
        self.program.set_mac(mac)?;
        outcome
    }

    /// Has the program on one wire, or returns why only generic mode is left. An error rules out both modes.
    fn attach_natively(&mut self, wire: &Interface, needs_tags: bool) -> Result<Option<String>> {
        let name = &wire.name;
        // Without its tag, a frame of any other VLAN could pass for a player's.
        match needs_tags.then(|| ethtool::stop_stripping_tags(name)) {
            Some(Ok(true)) => info!("switched off `rxvlan` on {name}, so that XDP can see VLAN tags"),
            Some(Err(error)) => return Ok(Some(format!("{name} hides VLAN tags from XDP, and cannot stop: {error}"))),
            Some(Ok(false)) | None => {}
        }

        if self.program.is_on(wire.index) {
            return Ok(None);
        }
        let Err(error) = self.program.attach(wire.index, AttachMode::Native) else { return Ok(None) };
        // A driver also answers EBUSY while it splits headers from data.
        let is_drivers_refusal = error.errno() == Some(Errno::BUSY.raw_os_error()) && wire.xdp_program.is_none();
        let error = error.into();
        if is_device_taken(&error) && !is_drivers_refusal { Err(error) } else { Ok(Some(error.to_string())) }
    }

    /// Returns the devices that should have the program, in its present mode.
    pub(super) fn wires_of<'s>(&self, stack: &'s Stack) -> &'s [Interface] {
        if self.not_native.is_some() { std::slice::from_ref(&stack.top) } else { &stack.wires }
    }

    pub(super) fn is_attached(&self) -> bool {
        self.program.links().next().is_some()
    }

    pub(super) fn is_on(&self, device: &Interface) -> bool {
        self.program.is_on(device.index)
    }

    /// Returns why the program runs in generic mode, if it does.
    pub(super) fn why_not_native(&self) -> Option<&str> {
        self.not_native.as_deref()
    }

    /// Returns the fault for which this router or an earlier one has given up native mode.
    pub(super) fn native_fault(&self) -> Option<&str> {
        self.why_not_native().filter(|_| self.has_fallen_back)
    }

    /// Takes the program off every device. The next attachment tries native mode again.
    pub(super) fn detach(&mut self) {
        self.program.detach_unless(|_| false);
    }
}

fn is_in(stack: &Stack, ifindex: u32) -> bool {
    stack.wires.iter().chain([&stack.top]).any(|device| device.index == ifindex)
}

/// Returns an interface's hardware address, or says why XDP cannot serve it.
fn ethernet_address(interface: &Interface) -> Result<[u8; 6]> {
    interface.mac.with_context(|| format!("XDP needs Ethernet, which {} is not", interface.name))
}

/// Returns whether an attempt to attach failed because another program has the device.
fn is_device_taken(error: &anyhow::Error) -> bool {
    let errno = error.downcast_ref().and_then(ProgramError::errno);
    matches!(errno.map(Errno::from_raw_os_error), Some(Errno::BUSY | Errno::EXIST))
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

    /// Returns how many packets for a served port the program has dropped.
    pub(super) fn drops_at(&self, port: u16) -> u64 {
        self.program.drops_at(port)
    }

    /// Returns how many frames a driver has presented in a way that the program cannot read.
    pub(super) fn unreadable_frames(&self) -> u64 {
        self.program.unreadable_frames()
    }

    pub(super) fn set_wiring(&mut self, wiring: Wiring) -> Result<()> {
        Ok(self.program.set_wiring(wiring)?)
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

/// Passing the links from one router to the next.
impl XdpProgram {
    /// Returns each link and its description, for a router that takes over.
    pub(super) fn offer_links(&self) -> Vec<(LinkOffer, BorrowedFd<'_>)> {
        let offer = |(ifindex, link, Attachment { uses_frags, .. })| {
            (
                LinkOffer {
                    ifindex,
                    not_native: self.not_native.clone(),
                    has_fallen_back: self.has_fallen_back,
                    uses_frags,
                },
                link,
            )
        };
        self.program.links().map(offer).collect()
    }

    /// Takes a share in a running router's link.
    fn adopt_link(&mut self, SharedLink { offer, descriptor }: &SharedLink) -> Result<()> {
        let mode = if offer.not_native.is_some() { AttachMode::Generic } else { AttachMode::Native };
        let how = Attachment { mode, uses_frags: offer.uses_frags };
        self.program.adopt_link(offer.ifindex, descriptor.try_clone()?, how)?;
        self.not_native.clone_from(&offer.not_native);
        self.has_fallen_back = offer.has_fallen_back;
        Ok(())
    }

    /// Makes the links this router's alone, with this program in them.
    pub(super) fn replace_program(&mut self) {
        self.program.share_links(false);
        if let Err(error) = self.program.replace_program() {
            warn!("{error}");
            self.detach();
        }
    }

    /// Keeps the links attached when this program is dropped, provided that another process still has them open.
    pub(super) fn share_links(&mut self) {
        self.program.share_links(true);
    }
}
