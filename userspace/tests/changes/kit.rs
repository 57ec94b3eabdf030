//! A watched namespace, and the changes that tests expect of it.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use net64_abi::packet::Ip;
use net64_testbed::{Namespace, wait_until};
use net64_userspace::changes::{Changes, Watcher};
use rustix::event::{PollFd, PollFlags, Timespec};

/// Runs a shell script in a namespace, and expects every command of it to succeed.
pub fn sh(namespace: &Namespace, script: &str) {
    let output = namespace.command("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

pub struct Watched<'a> {
    namespace: &'a Namespace,
    watcher: Watcher,
}

impl<'a> Watched<'a> {
    /// Runs the script `setup`, and then starts to watch everything.
    pub fn new(namespace: &'a Namespace, setup: &str) -> Self {
        sh(namespace, setup);
        Self::with(namespace, namespace.run(Watcher::of_everything).unwrap())
    }

    pub fn with(namespace: &'a Namespace, watcher: Watcher) -> Self {
        Self { namespace, watcher }
    }

    pub fn is_readable(&self) -> bool {
        let mut descriptors = [PollFd::new(&self.watcher, PollFlags::IN)];
        rustix::event::poll(&mut descriptors, Some(&Timespec::default())).unwrap() > 0
    }

    pub fn drain_once(&mut self) -> Changes {
        self.namespace.run(|| self.watcher.drain())
    }

    /// Drains the watcher for as long as it is readable, and returns the sum of the changes.
    pub fn drain(&mut self) -> Changes {
        let mut sum = Changes::default();
        while self.is_readable() {
            let changes = self.drain_once();
            sum.interfaces |= changes.interfaces;
            sum.firewall |= changes.firewall;
            sum.addresses.extend(changes.addresses);
            sum.clients.extend(changes.clients);
            sum.next_hops.extend(changes.next_hops);
        }
        sum.addresses.dedup();
        sum
    }

    /// Waits for the next changes, for notifications that the kernel sends in its own time.
    pub fn next_changes(&mut self) -> Changes {
        wait_until("a change", || Some(self.drain()).filter(|changes| *changes != nothing())).unwrap()
    }

    /// Runs a script, and returns what it changed. The kernel announces a change before it acknowledges it.
    pub fn after(&mut self, script: &str) -> Changes {
        sh(self.namespace, script);
        self.drain()
    }

    #[track_caller]
    pub fn expect(&mut self, script: &str, expected: Changes) {
        assert_eq!(self.after(script), expected, "{script}");
    }
}

pub fn nothing() -> Changes {
    Changes::default()
}

pub fn firewall() -> Changes {
    Changes { firewall: true, ..nothing() }
}

pub fn every_flow() -> Changes {
    Changes { addresses: vec![Changes::ALL_ADDRESSES], ..nothing() }
}

/// Returns changes that concern only these addresses: a list of single ones and of `first-last`, with spaces between.
pub fn addresses(list: &str) -> Changes {
    Changes { addresses: list.split(' ').map(range).collect(), ..nothing() }
}

pub fn client(address: &str) -> Changes {
    Changes { clients: vec![*range(address).start()], ..nothing() }
}

fn range(text: &str) -> RangeInclusive<u128> {
    let number = |address: &str| Ip::from(address.parse::<IpAddr>().unwrap()).to_bits();
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    number(first)..=number(last)
}
