//! What drivers do about XDP beyond what they advertise. This comes from knowledge of them, not from a trial.

use net64_abi::packet::MAX_WIRE_BYTES;
use net64_userspace::query::device::XdpFeatures;

use super::facts::Device;

/// The largest MTU whose packets all fit a frame, with their Ethernet header.
pub const FRAME_MTU: u32 = MAX_WIRE_BYTES - 14;

// As of Linux 6.1. From 6.3, the kernel says.
const ZERO_COPY: &str = "i40e ice igc ixgbe mlx5_core nfp st_gmac";
const COPY_ONLY: &str = "atlantic bnxt_en ena fsl_dpaa2_eth fsl_enetc hv_netvsc igb mana mlx4_en mvneta mvpp2 qede sfc \
                         tun veth vif virtio_net";
const MULTI_BUFFER: &str = "atlantic bnxt_en mvneta veth";

/// Why a better mode cannot be had.
pub struct Obstacle {
    pub reason: String,
    /// What removes it, if a command can.
    pub cure: Option<String>,
}

fn obstacle(reason: String, cure: impl Into<Option<String>>) -> Option<Obstacle> {
    Some(Obstacle { reason, cure: cure.into() })
}

/// What the driver advertises, or else is known to have.
pub fn features(device: &Device) -> XdpFeatures {
    let among = |drivers: &str| drivers.split(' ').any(|driver| driver == device.driver());
    device.advertised.unwrap_or_else(|| XdpFeatures {
        native: among(ZERO_COPY) || among(COPY_ONLY),
        zero_copy: among(ZERO_COPY),
        multi_buffer: among(MULTI_BUFFER),
    })
}

/// What keeps the driver from running the program itself. Some stop advertising XDP while a setting forbids it, so
/// settings are looked at first.
pub fn against_native(device: &Device) -> Option<Obstacle> {
    let (Device { name, mtu, .. }, driver, features) = (device, device.driver(), features(device));
    if let Some(kind @ ("bond" | "team" | "vlan" | "bridge")) = device.kind.as_deref() {
        return obstacle(format!("{name} is a {kind} device, whose packets come through other interfaces"), None);
    }
    let max_mtu = match driver {
        "i40e" | "ice" | "igb" | "ixgbe" => 3046,
        "gve" => 2030,
        _ => 3498,
    };
    let too_large = (*mtu > max_mtu && !features.multi_buffer).then(|| Obstacle {
        reason: format!("{driver} runs XDP only at an MTU of at most {max_mtu}, and it is {mtu}"),
        cure: Some(format!("sudo ip link set {name} mtu 1500")),
    });
    let settings = [too_large, too_many_queues(device), merging(device)];
    let (reasons, cures): (Vec<_>, Vec<_>) = settings.into_iter().flatten().map(|it| (it.reason, it.cure)).unzip();
    if !reasons.is_empty() && (features.native || driver == "ena") {
        return obstacle(reasons.join("; "), Option::<Vec<_>>::from_iter(cures).map(|cures| cures.join(" && ")));
    }
    match device.advertised {
        _ if features.native => None,
        Some(_) => obstacle(format!("{driver} does not advertise XDP"), None),
        None => obstacle(format!("{driver} is not known to run XDP, and this kernel cannot be asked"), None),
    }
}

/// ENA and gve send XDP's packets on queues of their own, taken from the same stock.
fn too_many_queues(device: &Device) -> Option<Obstacle> {
    let (name, driver, channels) = (&device.name, device.driver(), device.channels?);
    let (half, setting) = match driver {
        "ena" if channels.combined * 2 > channels.max_combined => {
            let half = channels.max_combined / 2;
            (half, format!("combined {half}"))
        }
        "gve" if channels.rx != channels.tx || channels.tx * 2 > channels.max_tx => {
            let half = (channels.max_tx / 2).min(channels.max_rx);
            (half, format!("rx {half} tx {half}"))
        }
        _ => return None,
    };
    let reason = format!("{driver} runs XDP only with at most half of its queues in use, which is {half} each way");
    obstacle(reason, (half > 0).then(|| format!("sudo ethtool -L {name} {setting}")))
}

/// Offloads that merge packets before XDP would see them, where the driver will not switch them off itself.
fn merging(device: &Device) -> Option<Obstacle> {
    /// Receiving with checksum, TSO, ECN, UFO or USO offload.
    const GUEST_OFFLOADS: u64 = 1 << 1 | 0b1111 << 7 | 0b11 << 54;
    const CTRL_GUEST_OFFLOADS: u64 = 1 << 2;
    let (name, driver) = (&device.name, device.driver());
    let refuses = |what, flag| {
        obstacle(format!("{driver} refuses XDP while {what} is on"), format!("sudo ethtool -K {name} {flag} off"))
    };
    match (driver, device.virtio_features) {
        ("mlx5_core" | "ixgbe" | "hv_netvsc" | "gve" | "atlantic", _) if device.has_offload("rx-lro") => {
            refuses("LRO", "lro")
        }
        ("mlx5_core", _) if device.has_offload("rx-gro-hw") => refuses("hardware GRO", "rx-gro-hw"),
        ("virtio_net", Some(bits)) if bits & GUEST_OFFLOADS != 0 && bits & CTRL_GUEST_OFFLOADS == 0 => {
            obstacle("the hypervisor does not let virtio_net switch off its receive offloads".to_owned(), None)
        }
        _ => None,
    }
}

/// What keeps a driver that runs the program from zero-copy.
pub fn against_zero_copy(device: &Device) -> Option<Obstacle> {
    const ACCESS_PLATFORM: u64 = 1 << 33;
    let (Device { name, mtu, .. }, driver) = (device, device.driver());
    if !features(device).zero_copy {
        obstacle(format!("{driver} runs XDP but has no zero-copy in this kernel"), None)
    } else if device.virtio_features.is_some_and(|bits| bits & ACCESS_PLATFORM == 0) {
        obstacle("virtio_net has zero-copy only if the hypervisor sets iommu_platform=on".to_owned(), None)
    } else if *mtu > FRAME_MTU {
        let reason = format!("zero-copy needs an MTU of at most {FRAME_MTU}, and it is {mtu}");
        obstacle(reason, format!("sudo ip link set {name} mtu 1500"))
    } else {
        None
    }
}
