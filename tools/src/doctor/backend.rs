//! Which backend `auto` will take.

pub use net64_router::status::Backend;
use serde::Serialize;

use super::drivers::{self, Obstacle};
use super::facts::{Device, Host, Probe};

#[derive(Debug, Serialize)]
pub struct Prediction {
    /// The backend of a router that is started with the doctor's privileges.
    pub backend: Backend,
    pub backend_reason: String,
    /// The backend of a router that has every capability.
    pub backend_as_root: Backend,
}

/// Predicts the backend of a router with default settings, given `device` or no interface.
pub fn predict(host: &Host, device: Option<&Device>) -> Prediction {
    let mut root = Host { missing_capabilities: Vec::new(), may_lock: true, ..host.clone() };
    if root.xdp == Probe::Denied && !host.missing_capabilities.is_empty() {
        root.xdp = Probe::Works;
    }

    let (backend, backend_reason) = choose(host, device);
    let (backend_as_root, _) = choose(&root, device);
    Prediction { backend, backend_reason, backend_as_root }
}

/// Returns the best XDP mode that the interface allows, and what keeps it from the next better one.
pub fn xdp_mode(device: &Device) -> (Backend, Option<Obstacle>) {
    let of_stack = device.why_not_native.clone().map(|reason| Obstacle { reason, fix: None });
    let of_any_wire = |against: fn(&Device) -> _| device.wires().iter().find_map(against);
    match (of_stack.or_else(|| of_any_wire(drivers::against_native)), of_any_wire(drivers::against_zero_copy)) {
        (Some(obstacle), _) => (Backend::XdpGeneric, Some(obstacle)),
        (None, Some(obstacle)) => (Backend::XdpCopy, Some(obstacle)),
        (None, None) => (Backend::XdpZerocopy, None),
    }
}

/// Whether this process could lock the frames for `device`.
pub fn may_lock_frames(host: &Host, device: &Device) -> bool {
    let needed = host.footprint(device).map_or(0, |footprint| footprint.locked_bytes);
    host.may_lock || host.memlock_bytes.is_none_or(|limit| limit >= needed)
}

/// Returns the backend that `auto` takes, and the reason.
fn choose(host: &Host, device: Option<&Device>) -> (Backend, String) {
    let why_not_xdp = match device {
        None => "XDP needs --iface".to_owned(),
        Some(device) => match against_xdp(host, device) {
            Some(reason) => reason,
            None if let Some((name, id)) = device.other_program() => {
                return (
                    Backend::Socket,
                    format!("{name} already has XDP program {id}, and XDP begins when that has gone"),
                );
            }
            None => {
                let (mode, obstacle) = xdp_mode(device);
                let reason = obstacle.map_or_else(
                    || format!("{} has zero-copy", device.wires()[0].driver()),
                    |obstacle| obstacle.reason,
                );
                return (mode, reason);
            }
        },
    };
    (Backend::Socket, why_not_xdp)
}

/// Returns what rules out every XDP mode, if anything does.
fn against_xdp(host: &Host, device: &Device) -> Option<String> {
    let name = &device.name;
    if !device.ethernet {
        Some(format!("XDP needs Ethernet, which {name} is not"))
    } else if !host.is_supported() {
        Some("XDP needs Linux 6.1".to_owned())
    } else if matches!(host.xdp, Probe::Missing(_)) {
        Some("this kernel has no AF_XDP".to_owned())
    } else if !host.missing_capabilities.is_empty() {
        Some(format!("XDP needs {}", host.missing_capabilities.join(", ")))
    } else if host.xdp == Probe::Denied {
        Some("a sandbox forbids XDP".to_owned())
    } else if let Err(reason) = host.footprint(device) {
        Some(format!("with XDP, {reason}"))
    } else if !may_lock_frames(host, device) {
        Some("XDP's frames are over the limit on locked memory".to_owned())
    } else {
        None
    }
}
