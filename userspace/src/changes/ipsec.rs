//! Changes of IPsec's policies and states, any of which may concern any flow.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::netlink::XFRM;

use super::{Changes, Source};
use crate::netlink::subscription::Subscription;

const XFRMNLGRP_SA: u32 = 3;
const XFRMNLGRP_POLICY: u32 = 4;

pub struct Ipsec(Subscription);

impl Ipsec {
    pub fn open() -> io::Result<Self> {
        Subscription::open(Some(XFRM), &[XFRMNLGRP_SA, XFRMNLGRP_POLICY]).map(Self)
    }
}

impl Source for Ipsec {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn drain(&mut self, changes: &mut Changes) {
        let outcome = self.0.read(|_, _| changes.firewall = true);
        changes.firewall |= outcome.is_err();
    }
}
