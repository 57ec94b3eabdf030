//! Which modes of XDP are ruled out, because the fast path has failed in them.

use tracing::{info, warn};

use super::self_check::{Fault, Reading, SelfCheck};
use crate::config::BackendChoice;
use crate::protocol::status::Backend;

pub(super) struct Fallback {
    /// The slowest backend that the operator allows.
    slowest: Backend,
    /// The fastest backend that may be tried, and why no faster one may.
    limit: Option<(Backend, String)>,
    /// The check of the present binding. It starts with the first reading.
    check: Option<SelfCheck>,
    /// What the last reading found wrong that no other mode can mend.
    lasting: Option<Fault>,
}

impl Fallback {
    /// `native_fault` is what a router that this one takes over from has found wrong with native mode.
    pub(super) fn new(choice: BackendChoice, native_fault: Option<&str>) -> Self {
        let slowest = if choice == BackendChoice::Auto { Backend::Socket } else { Backend::XdpGeneric };
        let limit = native_fault.map(|fault| (Backend::XdpGeneric, fault.to_owned()));
        Self { slowest, limit, check: None, lasting: None }
    }

    /// Returns why `backend` may not be used, if that is so.
    pub(super) fn against(&self, backend: Backend) -> Option<&str> {
        self.limit.as_ref().filter(|(fastest, _)| backend < *fastest).map(|(_, reason)| reason.as_str())
    }

    /// Returns what is wrong with the fast path, or what has had the router fall back.
    pub(super) fn fault(&self) -> Option<&str> {
        self.lasting.map(Fault::description).or(self.limit.as_ref().map(|(_, reason)| reason.as_str()))
    }

    /// Forgets the readings so far, because the queues have changed.
    pub(super) fn restart_check(&mut self) {
        self.check = None;
        self.lasting = None;
    }

    /// Allows every mode again, because the device has changed.
    pub(super) fn lift(&mut self) {
        self.limit = None;
    }

    /// Judges a reading that was taken with this backend, and returns whether the backend is now ruled out.
    pub(super) fn review(&mut self, backend: Backend, reading: Reading) -> bool {
        let fault = self.check.get_or_insert_with(|| SelfCheck::new(reading.clone())).judge(reading);
        let next = match backend {
            Backend::XdpZerocopy if !matches!(fault, Some(Fault::Unreadable | Fault::Untagged)) => Backend::XdpCopy,
            Backend::XdpZerocopy | Backend::XdpCopy => Backend::XdpGeneric,
            _ => Backend::Socket,
        };

        if let Some(fault) = fault.filter(|fault| fault.is_the_modes() && next <= self.slowest) {
            let reason = format!("with {backend}, {}", fault.description());
            warn!(event = "fast_path_fault", %backend, "falling back to {next}: {reason}");
            self.limit = Some((next, reason));
            return true;
        }
        match (std::mem::replace(&mut self.lasting, fault), fault) {
            (None, Some(fault)) => warn!(event = "fast_path_fault", %backend, "{}", fault.description()),
            (Some(before), None) => info!("it is no longer so that {}", before.description()),
            _ => {}
        }
        false
    }
}
