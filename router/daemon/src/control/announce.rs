//! What a router logs when it starts to serve.

use std::net::SocketAddr;
use std::path::Path;

use tracing::{info, warn};

use crate::config::{BackendChoice, PortRange};
use crate::datapath::BackendInUse;
use crate::protocol::status::Backend;
use crate::router::Router;

/// Logs how the router runs, and anything that an operator would not expect. The last line says that it serves.
pub(super) fn log_start(router: &Router<'_>, control: &Path, metrics: Option<SocketAddr>) {
    let config = router.config().initial();
    let datapath = router.datapath();

    let BackendInUse { backend, reason } = datapath.backend();
    let fell_back = config.iface.is_some() && config.backend == BackendChoice::Auto && backend > Backend::XdpGeneric;
    if fell_back {
        warn!(event = "backend", %backend, "backend {backend}: {reason}");
    } else {
        info!(event = "backend", %backend, "backend {backend}: {reason}");
    }
    if let Some(name) = &config.iface
        && datapath.addresses().is_empty()
    {
        warn!("{name} has no address yet; if it is a member of a bond or a bridge, name that instead");
    }

    // A port that was named alone is tried at once, and let go again. One that is taken within a range does no harm.
    for port in config.ports.iter().filter_map(|range| range.single_port()) {
        if let Err(error) = datapath.ports().get_or_bind(port) {
            warn!("no node can attach yet: {error}");
        }
    }

    if let Some(address) = metrics {
        info!(event = "metrics", %address, "metrics are at http://{address}/metrics");
    }
    let ports = PortRange::describe(&config.ports);
    let control = control.display();
    let ips = datapath.addresses().ips();
    info!(event = "serving", ports, %control, "serving port {ports} of {ips:?}; nodes attach at {control}");
}
