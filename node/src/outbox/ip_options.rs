//! The outbox's calls that choose the IP header of what it sends.

use std::ops::{Deref, DerefMut};

use net64_abi::record::IpOptions;

use super::Outbox;

impl Outbox {
    /// Sets the TOS, or for IPv6 the traffic class, of every datagram that is queued from now on. The upper six bits
    /// are the DSCP, and the lower two the ECN. It starts as zero, and stays as it is when the router is replaced.
    ///
    /// This is a socket's `IP_TOS` and `IPV6_TCLASS` in one, but makes no system call.
    #[inline]
    pub fn set_tos(&mut self, tos: u8) {
        self.lanes.set_options(IpOptions { tos, ..self.lanes.options() });
    }

    /// The TOS that a datagram gets if it is queued now.
    #[inline]
    pub fn tos(&self) -> u8 {
        self.lanes.options().tos
    }

    /// Lends this outbox out with another [TOS](Self::set_tos), for one send or a few. The TOS goes back to what it was
    /// when the result is dropped.
    ///
    /// ```no_run
    /// # let (_, mut out) = net64_node::Node::builder().attach()?;
    /// # let (session, voice) = (net64_node::Session::from_bits(0), [0; 80]);
    /// const EXPEDITED: u8 = 46 << 2;
    /// out.with_tos(EXPEDITED).send(session, &voice)?;
    /// # Ok::<(), net64_node::Error>(())
    /// ```
    #[inline]
    pub fn with_tos(&mut self, tos: u8) -> WithTos<'_> {
        let usual_tos = self.tos();
        self.set_tos(tos);
        WithTos { out: self, usual_tos }
    }

    /// Forbids or allows fragmenting the datagrams that are queued from now on. By default it is allowed.
    ///
    /// While it is forbidden, a datagram that is too long for its path is dropped, and the call that queues it still
    /// succeeds. A protocol that probes for the path's MTU needs this.
    #[inline]
    pub fn set_dont_fragment(&mut self, dont_fragment: bool) {
        self.lanes.set_options(IpOptions { dont_fragment, ..self.lanes.options() });
    }

    /// Whether fragmenting is [forbidden](Self::set_dont_fragment).
    #[inline]
    pub fn dont_fragment(&self) -> bool {
        self.lanes.options().dont_fragment
    }
}

/// An [`Outbox`] that has another TOS until this is dropped. [`Outbox::with_tos`] returns it.
#[derive(Debug)]
#[must_use = "the TOS applies only to what is sent through this value; `set_tos` changes it for good"]
pub struct WithTos<'a> {
    out: &'a mut Outbox,
    usual_tos: u8,
}

impl Deref for WithTos<'_> {
    type Target = Outbox;

    #[inline]
    fn deref(&self) -> &Outbox {
        self.out
    }
}

impl DerefMut for WithTos<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Outbox {
        self.out
    }
}

impl Drop for WithTos<'_> {
    #[inline]
    fn drop(&mut self) {
        self.out.set_tos(self.usual_tos);
    }
}
