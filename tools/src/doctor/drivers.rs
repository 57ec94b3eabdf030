//! What drivers do about XDP beyond what they advertise. This comes from knowledge of them, not from a trial.

use net64_abi::packet::MAX_WIRE_BYTES;
use net64_userspace::query::device::XdpFeatures;

use super::facts::Device;

/// The largest MTU whose packets all fit a frame, with their Ethernet header.
pub const FRAME_MTU: u32 = MAX_WIRE_BYTES - 14;

// These lists of drivers are as of Linux 6.1. From 6.3, the kernel says what each can do.
const ZERO_COPY: &str = "i40e ice igc ixgbe mlx5_core nfp st_gmac";
const COPY_ONLY: &str = "atlantic bnxt_en ena fsl_dpaa2_eth fsl_enetc hv_netvsc igb mana mlx4_en mvneta mvpp2 qede sfc \
                         tun veth vif virtio_net";
const MULTI_BUFFER: &str = "atlantic bnxt_en mvneta veth";

/// Why a better mode is not available.
pub struct Obstacle {
    pub reason: String,
    /// The command that removes the obstacle, if one can.
    pub fix: Option<String>,
}

fn obstacle(reason: String, fix: impl Into<Option<String>>) -> Option<Obstacle> {
    Some(Obstacle { reason, fix: fix.into() })
}

/// Returns what the driver advertises, or else is known to have.
pub fn features(device: &Device) -> XdpFeatures {
    let among = |drivers: &str| drivers.split(' ').any(|driver| driver == device.driver());
    device.advertised.unwrap_or_else(|| XdpFeatures {
        native: among(ZERO_COPY) || among(COPY_ONLY),
        zero_copy: among(ZERO_COPY),
        multi_buffer: among(MULTI_BUFFER),
    })
}

/// Returns what keeps the driver from running the program itself. Some drivers stop advertising XDP while a setting
/// forbids it, so settings are looked at first.
pub fn against_native(device: &Device) -> Option<Obstacle> {
    let driver = device.driver();
    let features = features(device);

    let settings = [mtu_too_large(device, features), too_many_queues(device), merging(device)];
    let settings: Vec<_> = settings.into_iter().flatten().collect();
    if !settings.is_empty() && (features.native || driver == "ena") {
        let reasons: Vec<_> = settings.iter().map(|setting| setting.reason.as_str()).collect();
        // There is a fix only if each of the obstacles has one.
        let fixes: Option<Vec<_>> = settings.iter().map(|setting| setting.fix.as_deref()).collect();
        return obstacle(reasons.join("; "), fixes.map(|fixes| fixes.join(" && ")));
    }

    if features.native {
        None
    } else if device.advertised.is_some() {
        obstacle(format!("{driver} does not advertise XDP"), None)
    } else {
        obstacle(format!("{driver} is not known to run XDP, and this kernel cannot be asked"), None)
    }
}

/// Returns the largest MTU whose packets the driver receives into one buffer of a page.
fn one_buffer_mtu(device: &Device) -> u32 {
    match device.driver() {
        "i40e" | "ice" | "igb" | "ixgbe" => 3046,
        "gve" => 2030,
        _ => 3498,
    }
}

/// Checks the MTU, whose packets must fit one buffer unless the driver runs programs on several.
fn mtu_too_large(device: &Device, features: XdpFeatures) -> Option<Obstacle> {
    let name = device.shell_name();
    let mtu = device.mtu;
    let driver = device.driver();
    let max_mtu = one_buffer_mtu(device);
    // mlx5 takes a program for several buffers, and leaves the first one empty.
    if mtu <= max_mtu || (features.multi_buffer && driver != "mlx5_core") {
        return None;
    }

    let reason = format!("{driver} runs XDP only at an MTU of at most {max_mtu}, and it is {mtu}");
    obstacle(reason, format!("sudo ip link set {name} mtu 1500"))
}

/// Checks the number of queues. ENA and gve send XDP's packets on extra queues, which count against the same maximum.
fn too_many_queues(device: &Device) -> Option<Obstacle> {
    let name = device.shell_name();
    let driver = device.driver();
    let channels = device.channels?;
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

/// Checks for offloads that merge packets before XDP would see them, where the driver will not switch them off itself.
fn merging(device: &Device) -> Option<Obstacle> {
    /// The virtio feature bits for receiving with checksum, TSO, ECN, UFO or USO offload.
    const GUEST_OFFLOADS: u64 = 1 << 1 | 0b1111 << 7 | 0b11 << 54;
    const CTRL_GUEST_OFFLOADS: u64 = 1 << 2;
    let name = device.shell_name();
    let driver = device.driver();
    let refuses = |what, flag| {
        obstacle(format!("{driver} refuses XDP while {what} is on"), format!("sudo ethtool -K {name} {flag} off"))
    };
    match (driver, device.virtio_features) {
        ("mlx5_core" | "ixgbe" | "gve" | "atlantic", _) if device.has_offload("rx-lro") => refuses("LRO", "lro"),
        ("mlx5_core", _) if device.has_offload("rx-gro-hw") => refuses("hardware GRO", "rx-gro-hw"),
        ("virtio_net", Some(bits)) if bits & GUEST_OFFLOADS != 0 && bits & CTRL_GUEST_OFFLOADS == 0 => {
            obstacle("the hypervisor does not let virtio_net switch off its receive offloads".to_owned(), None)
        }
        _ => None,
    }
}

/// Returns what keeps a driver that runs the program from zero-copy.
pub fn against_zero_copy(device: &Device) -> Option<Obstacle> {
    const ACCESS_PLATFORM: u64 = 1 << 33;
    let name = device.shell_name();
    let mtu = device.mtu;
    let driver = device.driver();
    if !features(device).zero_copy {
        obstacle(format!("{driver} runs XDP but has no zero-copy in this kernel"), None)
    } else if device.virtio_features.is_some_and(|bits| bits & ACCESS_PLATFORM == 0) {
        obstacle("virtio_net has zero-copy only if the hypervisor sets iommu_platform=on".to_owned(), None)
    } else if mtu > one_buffer_mtu(device) {
        let reason = format!("zero-copy needs an MTU of at most {}, and it is {mtu}", one_buffer_mtu(device));
        obstacle(reason, format!("sudo ip link set {name} mtu 1500"))
    } else {
        None
    }
}
