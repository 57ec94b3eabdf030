//! Tests of the findings and predictions, on made-up hosts.

use net64_userspace::ethtool::Channels;
use net64_userspace::query::device::XdpFeatures;
use net64_userspace::query::traffic_control::TrafficControl;
use rustix::thread::CapabilitySet;

use super::backend::Backend::{self, *};
use super::facts::{Irq, NumaNode, Placement, Probe, SocketBufferLimits, missing_capabilities};
use super::report::{Finding, Level};
use super::*;

const COPY: XdpFeatures = XdpFeatures { native: true, zero_copy: false, multi_buffer: false };
const ALL: XdpFeatures = XdpFeatures { native: true, zero_copy: true, multi_buffer: true };

fn root() -> Host {
    Host {
        kernel: "6.12.9-amd64".to_owned(),
        missing_capabilities: Vec::new(),
        may_lock: true,
        may_force_buffers: true,
        xdp: Probe::Works,
        io_uring: Probe::Works,
        io_uring_disabled: 0,
        memlock_bytes: Some(8 << 20),
        open_files: Some(524_288),
        socket_buffer_bytes: Ok(SocketBufferLimits { read: 212_992, write: 212_992 }),
        cpus: (0..8).collect(),
        cores: 8,
        available_bytes: Some(16 << 30),
        max_nodes: 8,
        shows_sent_frames: true,
        ipsec_policies: Ok(0),
    }
}

fn user() -> Host {
    Host {
        missing_capabilities: vec!["CAP_BPF"],
        may_lock: false,
        may_force_buffers: false,
        xdp: Probe::Denied,
        ipsec_policies: Err("that takes root".to_owned()),
        ..root()
    }
}

fn nic(driver: &str, advertised: impl Into<Option<XdpFeatures>>) -> Device {
    Device {
        name: "eth0".to_owned(),
        index: 2,
        driver: Ok(driver.to_owned()),
        kind: None,
        controller: None,
        ethernet: true,
        up: true,
        carrier: true,
        has_address: true,
        mtu: 1500,
        xdp_program: None,
        has_router: false,
        advertised: advertised.into(),
        channels: Some(Channels { combined: 4, max_combined: 8, ..Channels::default() }),
        rx_ring: Some(1024),
        hashes_udp_ports: Some(true),
        beneath: Vec::new(),
        why_not_native: None,
        offloads: Ok(["rx-gro".to_owned()].into()),
        traffic_control: Ok(TrafficControl::default()),
        virtio_features: None,
        placement: Ok(None),
    }
}

fn no_firewall() -> Firewall {
    Firewall { ports: vec![PortRange::only(7777)], nftables: Ok(Vec::new()), legacy_tables: Ok(Vec::new()) }
}

fn with_offload(mut device: Device, name: &str) -> Device {
    device.offloads.as_mut().unwrap().insert(name.to_owned());
    device
}

fn picked(host: &Host, device: &Device) -> Backend {
    backend::predict(host, Some(device)).backend
}

fn findings(host: &Host, device: &Device) -> Vec<Finding> {
    host::findings(host).into_iter().chain(device::findings(host, device)).collect()
}

/// Returns the commands of all warnings.
fn fixes(host: &Host, device: &Device) -> Vec<String> {
    findings(host, device)
        .into_iter()
        .filter(|finding| finding.level == Level::Warning)
        .map(|finding| finding.command)
        .collect()
}

#[test]
fn a_sound_host_gets_zero_copy_and_no_advice() {
    assert_eq!(picked(&root(), &nic("ice", ALL)), XdpZerocopy);
    assert!(findings(&root(), &nic("ice", ALL)).iter().all(|finding| finding.level == Level::Ok));
}

#[test]
fn the_kernels_word_beats_the_drivers_name() {
    let by_name = ["mlx5_core", "igb", "bnxt_en", "r8169"].map(|driver| picked(&root(), &nic(driver, None)));
    assert_eq!(by_name, [XdpZerocopy, XdpCopy, XdpCopy, XdpGeneric]);
    assert_eq!(picked(&root(), &nic("igb", ALL)), XdpZerocopy);
    assert_eq!(picked(&root(), &nic("ice", XdpFeatures::default())), XdpGeneric);
}

#[test]
fn ena_as_it_boots_is_told_both_of_its_limits() {
    let channels = Some(Channels { combined: 8, max_combined: 8, ..Channels::default() });
    for advertised in [None, Some(XdpFeatures::default())] {
        let ena = Device { mtu: 9001, channels, ..nic("ena", advertised) };
        assert_eq!(picked(&root(), &ena), XdpGeneric);
        assert_eq!(fixes(&root(), &ena), ["sudo ip link set eth0 mtu 1500 && sudo ethtool -L eth0 combined 4"]);
    }
    assert_eq!([3498, 3499].map(|mtu| picked(&root(), &Device { mtu, ..nic("ena", COPY) })), [XdpCopy, XdpGeneric]);
}

#[test]
fn gve_needs_half_of_its_queues_free() {
    let gve = |count| Device {
        channels: Some(Channels { rx: count, tx: count, max_rx: 4, max_tx: 4, ..Channels::default() }),
        ..nic("gve", ALL)
    };
    assert_eq!([2, 3].map(|count| picked(&root(), &gve(count))), [XdpZerocopy, XdpGeneric]);
    assert_eq!(fixes(&root(), &gve(4)), ["sudo ethtool -L eth0 rx 2 tx 2"]);
    assert!(findings(&root(), &gve(2)).iter().all(|finding| !finding.command.contains("-L")));
}

#[test]
fn virtio_depends_on_what_the_hypervisor_offers() {
    let virtio = |bits| picked(&root(), &Device { virtio_features: Some(bits), ..nic("virtio_net", ALL) });
    let offloads = 1 << 7;
    let switchable = 1 << 2;
    let iommu = 1 << 33;
    let modes = [offloads | iommu, offloads | switchable, offloads | switchable | iommu].map(virtio);
    assert_eq!(modes, [XdpGeneric, XdpCopy, XdpZerocopy]);
}

#[test]
fn a_jumbo_mtu_gets_copy_mode_only_with_multi_buffer() {
    let jumbo = |features| picked(&root(), &Device { mtu: 9000, ..nic("ixgbe", features) });
    assert_eq!([ALL, XdpFeatures { multi_buffer: false, ..ALL }].map(jumbo), [XdpCopy, XdpGeneric]);
}

#[test]
fn mlx5_has_zero_copy_up_to_a_page_and_only_generic_mode_beyond() {
    let modes = [3498, 9000].map(|mtu| picked(&root(), &Device { mtu, ..nic("mlx5_core", ALL) }));
    assert_eq!(modes, [XdpZerocopy, XdpGeneric]);
}

#[test]
fn a_bond_gets_the_mode_of_its_weakest_member_and_the_memory_of_all() {
    let bond = |beneath| Device { kind: Some("bond".to_owned()), beneath, ..nic("bonding", COPY) };
    let [ice, bnxt] = [nic("ice", ALL), nic("bnxt_en", COPY)];
    let [one, alike, mixed] = [vec![ice.clone()], vec![ice.clone(); 2], vec![ice, bnxt]].map(bond);
    assert_eq!([&alike, &mixed].map(|bond| picked(&root(), bond)), [XdpZerocopy, XdpCopy]);
    assert!(root().footprint(&alike).unwrap().total_bytes > root().footprint(&one).unwrap().total_bytes);
    assert_eq!(picked(&root(), &Device { why_not_native: Some("it is a team".to_owned()), ..alike }), XdpGeneric);
}

#[test]
fn a_nic_that_hashes_no_ports_is_told_to() {
    let ixgbe = Device { hashes_udp_ports: Some(false), ..nic("ixgbe", ALL) };
    assert!(findings(&root(), &ixgbe).iter().any(|finding| finding.command.contains("rx-flow-hash $ip sdfn")));
}

#[test]
fn another_program_leaves_sockets_until_it_has_gone() {
    let prediction = backend::predict(&root(), Some(&Device { xdp_program: Some(7), ..nic("ice", ALL) }));
    assert!(prediction.backend == Socket && prediction.backend_reason.contains("program 7"), "{prediction:?}");
}

#[test]
fn merging_offloads_are_warned_of_only_where_they_matter() {
    for offload in ["rx-gro-list", "rx-udp-gro-forwarding"] {
        let fixes_for = |driver| fixes(&root(), &with_offload(nic(driver, None), offload));
        assert_eq!(fixes_for("r8169"), [format!("sudo ethtool -K eth0 {offload} off")]);
        assert_eq!(fixes_for("ice"), [""; 0]);
    }
    let mlx5 = with_offload(nic("mlx5_core", ALL), "rx-lro");
    assert_eq!(picked(&root(), &mlx5), XdpGeneric);
    assert_eq!(fixes(&root(), &mlx5), ["sudo ethtool -K eth0 lro off"]);
}

#[test]
fn whatever_forbids_xdp_leaves_sockets() {
    let ice = nic("ice", ALL);
    let cases = [
        (user(), ice.clone(), "CAP_BPF", XdpZerocopy),
        (Host { may_lock: false, ..root() }, ice.clone(), "locked memory", XdpZerocopy),
        (Host { xdp: Probe::Denied, ..root() }, ice.clone(), "sandbox", Socket),
        (Host { available_bytes: Some(100 << 20), ..root() }, ice.clone(), "100 MiB are available", Socket),
        (root(), Device { ethernet: false, ..ice.clone() }, "Ethernet", Socket),
    ];
    for (host, device, reason, as_root) in cases {
        let prediction = backend::predict(&host, Some(&device));
        assert_eq!((prediction.backend, prediction.backend_as_root), (Socket, as_root));
        assert!(prediction.backend_reason.contains(reason), "{prediction:?}");
    }
    let on = |kernel: &str| picked(&Host { kernel: kernel.to_owned(), ..root() }, &ice);
    assert_eq!(["5.15.0-91", "6.1-rc1", "10.0"].map(on), [Socket, XdpZerocopy, XdpZerocopy]);
}

#[test]
fn low_limits_come_with_their_commands_and_the_unseen_is_not_called_fine() {
    let host = Host { open_files: Some(1024), ..user() };
    let ice = nic("ice", ALL);
    let fixes = fixes(&host, &ice).join("\n");
    for words in ["setcap", "rmem_max=4194304", "--nofile", "--memlock"] {
        assert!(fixes.contains(words), "{fixes}");
    }
    let unseen = Firewall { nftables: Err("that takes root".to_owned()), ..no_firewall() };
    let firewall = firewall::findings(&unseen, &[ice]);
    assert!(matches!(firewall[..], [Finding { level: Level::Unknown, .. }]), "{firewall:?}");
}

#[test]
fn hidden_sent_frames_matter_only_without_the_capability() {
    let level = |host: Host| host::findings(&host).iter().find(|finding| finding.topic == "replies").map(|it| it.level);
    assert_eq!(level(user()), None);
    assert_eq!(level(Host { shows_sent_frames: false, ..root() }), Some(Level::Ok));
    assert_eq!(level(Host { shows_sent_frames: false, ..user() }), Some(Level::Note));
}

#[test]
fn an_interfaces_name_stays_text_in_commands_and_on_the_terminal() {
    let device = Device { name: "a';b\x1b".to_owned(), mtu: 9001, up: false, ..nic("ena", None) };
    let report = judge(&root(), &no_firewall(), &[device], true);
    for finding in &report.interfaces[0].findings {
        assert!(!finding.command.replace("'a'\\'';b\x1b'", "").contains(";b"), "{finding:?}");
    }
    assert!(!report.to_string().contains('\x1b'), "{report}");
}

#[test]
fn interrupts_on_one_cpu_or_the_wrong_node_are_spread_over_the_right_one() {
    let placed = |cpus: [u32; 2]| {
        let irqs = vec![Irq { number: 40, cpus: [cpus[0]].into() }, Irq { number: 41, cpus: [cpus[1]].into() }];
        let node = Some(NumaNode { number: 1, cpus: (4..8).collect() });
        Device { placement: Ok(Some(Placement { node, irqs })), ..nic("ice", ALL) }
    };
    assert!(fixes(&root(), &placed([5, 7])).is_empty());
    for cpus in [[4, 4], [0, 5]] {
        assert!(fixes(&root(), &placed(cpus))[0].starts_with("for i in 40:4 41:5;"));
    }
    let far = Host { cpus: [0, 1].into(), ..root() };
    assert_eq!(fixes(&far, &placed([5, 7])), ["sudo taskset -c 4-7 net64 router --iface eth0"]);
}

#[test]
fn on_any_host_root_does_no_worse_and_a_lesser_mode_is_explained() {
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let host = Host { cores: rng.u32(1..300), ..if rng.bool() { root() } else { user() } };
        let features = XdpFeatures { native: rng.bool(), zero_copy: rng.bool(), multi_buffer: rng.bool() };
        let mut count = || rng.u32(..128);
        let channels = Channels {
            rx: count(),
            tx: count(),
            combined: count(),
            max_rx: count(),
            max_tx: count(),
            max_combined: count(),
        };
        let device = Device {
            mtu: rng.u32(68..10_000),
            channels: rng.bool().then_some(channels),
            ..nic(rng.choice(["ena", "gve", "ice", "veth", "e1000"]).unwrap(), rng.bool().then_some(features))
        };

        let report = judge(&host, &no_firewall(), &[device], true);
        let prediction = &report.prediction;
        let findings = &report.interfaces[0].findings;
        assert!(prediction.backend_as_root <= prediction.backend, "seed {seed}");
        let mode = findings.iter().find(|finding| finding.topic == "xdp mode").unwrap();
        assert_eq!(mode.level == Level::Ok, prediction.backend_as_root == XdpZerocopy, "seed {seed}");
        assert!(findings.iter().all(|finding| report.to_string().contains(&finding.command)), "seed {seed}");
    }
}

#[test]
fn only_an_old_kernel_is_said_to_need_cap_perfmon() {
    let held = CapabilitySet::BPF | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    for old in ["6.1.0-50-amd64", "6.12.4-arch1-1"] {
        assert_eq!(missing_capabilities(old, held), ["CAP_PERFMON"], "{old}");
        assert_eq!(missing_capabilities(old, held | CapabilitySet::SYS_ADMIN), [""; 0], "{old}");
    }
    for new in ["6.12.5", "6.12.117+deb13-amd64", "7.0-amd64"] {
        assert_eq!(missing_capabilities(new, held), [""; 0], "{new}");
    }
}
