//! Following the interface that `--iface` names, whatever becomes of it.
//!
//! A change only says that it is time to look. Each look reads how things are and makes the router match, so it does
//! not matter which changes were heard of, or in what order.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_userspace::interface::{Interface, InterfaceError};
use net64_userspace::watcher::{Changed, Watcher};
use rustix::event::{PollFd, PollFlags};
use tracing::{info, warn};

use super::Control;
use crate::site::Site;

/// Some changes are not announced: the number of queues, a learned path MTU. We look for those this often.
const ROUTINE_LOOK: Duration = Duration::from_secs(2);

/// The pause after a look, in multiples of the time that reading took: before one that a change asks for, and before a
/// routine one. On a host with many routes and much churn, these bound the share of a core that looking takes.
const PAUSE_WHEN_ASKED: u32 = 4;
const PAUSE_WHEN_ROUTINE: u32 = 500;

pub(super) struct Follower {
    name: String,
    watcher: Watcher,
    changed: Option<Changed>,
    earliest: Instant,
    next_routine: Instant,
}

impl Follower {
    /// The first look is due at once, for whatever changed during start-up.
    pub(super) fn new(name: String) -> Result<Self> {
        let watcher = Watcher::open().context("cannot watch for changes of the interface")?;
        Ok(Self { name, watcher, changed: None, earliest: Instant::now(), next_routine: Instant::now() })
    }

    pub(super) fn watch(&self) -> PollFd<'_> {
        PollFd::new(&self.watcher, PollFlags::IN)
    }

    pub(super) fn look_soon(&mut self) {
        self.changed = Some(Changed::Anything);
    }

    pub(super) fn due(&self) -> Instant {
        if self.changed.is_some() { self.earliest } else { self.next_routine }
    }
}

impl Control<'_> {
    /// Hears of changes, and takes a look if one is due.
    pub(super) fn follow_interface(&mut self) {
        let Some(mut follower) = self.follower.take() else { return };
        let ifindex = self.site.interface.as_ref().map(|interface| interface.index);
        follower.changed = follower.changed.max(follower.watcher.drain(ifindex));
        let now = Instant::now();
        if now >= follower.due() {
            let everything = follower.changed.take() == Some(Changed::Anything) || now >= follower.next_routine;
            let mut reading = Duration::ZERO;
            if everything {
                self.follow_addresses(&follower.name);
                reading = now.elapsed();
                self.follow_queues(&follower.name);
            }
            let start = Instant::now();
            self.follow_next_hops(everything);
            reading += start.elapsed();
            follower.earliest = Instant::now() + (PAUSE_WHEN_ASKED * reading).min(ROUTINE_LOOK);
            if everything {
                follower.next_routine = now + (PAUSE_WHEN_ROUTINE * reading).clamp(ROUTINE_LOOK, 5 * ROUTINE_LOOK);
            }
        }
        self.follower = Some(follower);
    }

    /// Tells the loops which source addresses can only be forged.
    pub(super) fn refuse_own_addresses(&self) {
        for index in 0..self.resources.engine.layout().loops as usize {
            let ips = self.site.ips().into_iter().map(Into::into);
            self.threads.on_loop(index, |receive, _| receive.ingress.set_own_addresses(ips));
        }
    }

    fn follow_addresses(&mut self, name: &str) {
        let interface = match Interface::by_name(name) {
            Ok(interface) => Some(interface),
            Err(InterfaceError::NotFound { .. }) => None,
            Err(error) => return warn!("{:#}", anyhow::Error::from(error)),
        };
        let before = std::mem::replace(&mut self.site, Site::on(interface, self.resources.config));
        let mac_of = |site: &Site| site.interface.as_ref()?.mac;
        if let Some((xdp, mac)) =
            self.xdp.as_mut().zip(mac_of(&self.site)).filter(|&(_, mac)| mac_of(&before) != Some(mac))
        {
            _ = xdp.program.set_mac(mac).inspect_err(|error| warn!("{error}"));
        }
        if before.addresses != self.site.addresses {
            self.refuse_own_addresses();
            self.move_ports(|error| warn!("{error}"));
            info!("the addresses are now {:?}", self.site.ips());
        } else if self.bound_addresses() != self.site.ips() {
            self.move_ports(|_| {});
        }
        let bound = self.bound_addresses();
        _ = self.xdp.as_mut().map(|xdp| xdp.steer(bound).inspect_err(|error| warn!("{error}")));
    }
}
