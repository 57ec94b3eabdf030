//! Findings about one interface.

use net64_abi::packet::MAX_WIRE_BYTES;
use net64_userspace::query::traffic_control::TrafficControl;

use super::backend::{self, Backend};
use super::drivers::{FRAME_MTU, Obstacle};
use super::facts::{Cpus, Device, Host, NumaNode, Placement};
use super::placement::format_cpus;
use super::report::{Finding, Level, Topic, shell_word};

pub fn findings(host: &Host, device: &Device) -> Vec<Finding> {
    let mut findings = vec![driver(device), link(device)];
    if device.ethernet {
        findings.extend([mode(device), program(device), mtu(device), memory(host, device)]);
        findings.extend(memlock(host, device));
        findings.extend(traffic_control(device));
    }
    for wire in device.wires() {
        let of_wire = of_wire(host, wire).into_iter();
        let prefix = if device.beneath.is_empty() { String::new() } else { format!("{}: ", wire.name) };
        findings.extend(of_wire.map(|finding| Finding { text: format!("{prefix}{}", finding.text), ..finding }));
    }
    findings
}

/// Returns the findings on a device whose queues carry the frames.
fn of_wire(host: &Host, device: &Device) -> Vec<Finding> {
    let mut findings = Vec::new();
    if device.ethernet {
        findings.push(queues(host, device));
        findings.extend(flow_hash(device));
        findings.extend(offloads(device));
    }
    match &device.placement {
        Ok(Some(placement)) => findings.extend([irqs(host, placement), numa(host, device, placement)]),
        Ok(None) => {}
        Err(why) => {
            let text = format!("cannot see its interrupts or its NUMA node: {why}");
            findings.push(Topic("irqs").finding(Level::Unknown, text, "cat /proc/interrupts"));
        }
    }
    findings
}

fn driver(device: &Device) -> Finding {
    let (level, text) = match &device.driver {
        Ok(driver) => (Level::Ok, driver.clone()),
        Err(why) => (Level::Unknown, format!("it does not say: {why}")),
    };
    Topic("driver").finding(level, text, &format!("ethtool -i {}", device.shell_name()))
}

fn link(device: &Device) -> Finding {
    let name = device.shell_name();
    let topic = Topic("link");
    if let Some(controller) = &device.controller {
        let text = format!("it is a port of {controller}, which is the interface to name");
        topic.finding(Level::Warning, text, &format!("net64 doctor --iface {}", shell_word(controller)))
    } else if !device.up {
        topic.finding(Level::Warning, "it is down", &format!("sudo ip link set {name} up"))
    } else if !device.has_address {
        let command = format!("sudo ip address add ADDR/LEN dev {name}");
        topic.finding(Level::Warning, "it has no address to serve yet", &command)
    } else if !device.carrier {
        topic.finding(Level::Warning, "no carrier: check the cable and the far end", &format!("ethtool {name}"))
    } else {
        topic.finding(Level::Ok, "up", &format!("ip address show {name}"))
    }
}

fn mode(device: &Device) -> Finding {
    let (mode, obstacle) = backend::xdp_mode(device);
    let source = if device.advertised.is_some() { "" } else { " (judged by the driver's name)" };
    let show = format!("ip -details link show {}", device.shell_name());
    let topic = Topic("xdp mode");

    let Some(Obstacle { reason, fix }) = obstacle else {
        return topic.finding(Level::Ok, format!("{mode} at best{source}"), &show);
    };
    let text = format!("{mode} at best: {reason}{source}");
    match fix {
        Some(fix) => topic.finding(Level::Warning, text, &fix),
        None => topic.finding(Level::Note, text, &show),
    }
}

fn program(device: &Device) -> Finding {
    let topic = Topic("xdp program");
    match device.other_program().map(|(name, id)| (shell_word(name), id)) {
        None if device.has_router => topic.finding(Level::Ok, "the running router's is attached", "net64 status"),
        None => topic.finding(Level::Ok, "none is attached", &format!("ip link show {}", device.shell_name())),
        Some((name, id)) => topic.finding(
            Level::Warning,
            format!(
                "program {id} is attached, and there is room for one. Unless it is a running router's, stop its \
                 owner, or detach it with `sudo ip link set {name} xdp off` (or `xdpgeneric off`, or \
                 `bpftool link detach` if `bpftool link` lists it). The router can run a filter itself, with \
                 --xdp-filter"
            ),
            &format!("sudo bpftool prog show id {id}"),
        ),
    }
}

fn mtu(device: &Device) -> Finding {
    let mtu = device.mtu;
    let (level, text) = match mtu {
        ..=FRAME_MTU => (Level::Ok, mtu.to_string()),
        _ => (Level::Note, format!("{mtu}; frames over {MAX_WIRE_BYTES} bytes take the kernel's path")),
    };
    Topic("mtu").finding(level, text, &format!("ip link show {}", device.shell_name()))
}

fn queues(host: &Host, device: &Device) -> Finding {
    let topic = Topic("queues");
    let name = device.shell_name();
    let queues = device.queues();
    let channels = device.channels.unwrap_or_default();
    // Each loop needs a queue to send on.
    let both_ways = queues.min(channels.tx_queues());
    let text =
        format!("{queues} for receiving; of {} cores, receive loops will take {}", host.cores, host.loops(both_ways));

    // ENA and gve keep half of their queues for XDP's own sending.
    let share = if matches!(device.driver(), "ena" | "gve") { 2 } else { 1 };
    let useful = host.loops(channels.max_combined.max(channels.max_rx) / share);
    if useful > both_ways {
        let setting =
            if channels.combined > 0 { format!("combined {useful}") } else { format!("rx {useful} tx {useful}") };
        let command = format!("sudo ethtool -L {name} {setting}");
        topic.finding(Level::Note, format!("{text}, and more queues would allow {useful}"), &command)
    } else {
        topic.finding(Level::Ok, text, &format!("ethtool -l {name}"))
    }
}

fn flow_hash(device: &Device) -> Option<Finding> {
    let text = "the NIC picks a queue by addresses alone, so all players behind one address share a receive loop";
    let name = device.shell_name();
    let command = format!("for ip in udp4 udp6; do sudo ethtool -N {name} rx-flow-hash $ip sdfn; done");
    (device.hashes_udp_ports == Some(false) && device.queues() > 1)
        .then(|| Topic("flow hash").finding(Level::Note, text, &command))
}

fn memory(host: &Host, device: &Device) -> Finding {
    let (level, text) = match host.footprint(device) {
        Ok(footprint) => {
            let (all, frames) = (footprint.total_bytes >> 20, footprint.frame_bytes >> 20);
            (Level::Ok, format!("{all} MiB in all with XDP and {} nodes, of which {frames} are frames", host.max_nodes))
        }
        Err(reason) => (Level::Warning, format!("with XDP, {reason}")),
    };
    Topic("memory").finding(level, text, "free -m")
}

fn memlock(host: &Host, device: &Device) -> Option<Finding> {
    let topic = Topic("memlock");
    let frames = format!("XDP counts as locking {} MiB", host.footprint(device).ok()?.locked_bytes.div_ceil(1 << 20));
    Some(match host.memlock_bytes {
        Some(limit) if !backend::may_lock_frames(host, device) => topic.finding(
            Level::Warning,
            format!("{frames}, over the limit of {} KiB: raise it, or grant CAP_IPC_LOCK", limit >> 10),
            "sudo prlimit --pid $$ --memlock=unlimited",
        ),
        _ if host.may_lock => {
            topic.finding(Level::Ok, format!("{frames}, and CAP_IPC_LOCK lifts the limit"), "ulimit -l")
        }
        _ => topic.finding(Level::Ok, format!("{frames}, within the limit"), "ulimit -l"),
    })
}

fn offloads(device: &Device) -> Vec<Finding> {
    let topic = Topic("offloads");
    let name = device.shell_name();
    let show = format!("ethtool -k {name}");
    if let Err(why) = &device.offloads {
        return vec![topic.finding(Level::Unknown, format!("cannot see them: {why}"), &show)];
    }

    let mut findings = Vec::new();
    let mut report_if_on = |offload: &str, flag: &str, level: Level, effect: &str| {
        if device.has_offload(offload) {
            let command = format!("sudo ethtool -K {name} {flag} off");
            findings.push(topic.finding(level, format!("{flag} is on, and {effect}"), &command));
        }
    };

    let (mode, _) = backend::xdp_mode(device);
    if mode == Backend::XdpGeneric && device.has_offload("rx-gro") {
        for offload in ["rx-gro-list", "rx-udp-gro-forwarding"] {
            report_if_on(offload, offload, Level::Warning, "merges UDP datagrams before generic XDP sees them");
        }
    }
    report_if_on("rx-lro", "lro", Level::Note, "does not go with XDP, which switches it off or is refused");
    // A virtual device only passes on what its hardware did.
    if device.kind.is_none() {
        let effect = "can hide tags from XDP; the router switches it off if it serves a VLAN";
        report_if_on("rx-vlan-hw-parse", "rxvlan", Level::Note, effect);
    }

    if findings.is_empty() {
        findings.push(topic.finding(Level::Ok, "none is in the way", &show));
    }
    findings
}

fn traffic_control(device: &Device) -> Vec<Finding> {
    /// The qdiscs that hold packets back or drop them on purpose. The others only order a queue that has built up.
    const SHAPERS: [&str; 9] = ["cake", "cbq", "cbs", "etf", "hfsc", "htb", "netem", "taprio", "tbf"];

    let topic = Topic("tc");
    let name = device.shell_name();
    let show_qdiscs = format!("tc qdisc show dev {name}");
    let TrafficControl { qdiscs, filters } = match &device.traffic_control {
        Ok(found) => found,
        Err(why) => return vec![topic.finding(Level::Unknown, format!("cannot see it: {why}"), &show_qdiscs)],
    };

    let mut findings = Vec::new();
    let shapers = Vec::from_iter(SHAPERS.into_iter().filter(|shaper| qdiscs.contains(*shaper)));
    if !shapers.is_empty() {
        let text = format!(
            "it is shaped by {}, which replies on XDP do not pass. To shape them, use --backend socket",
            shapers.join(", ")
        );
        findings.push(topic.finding(Level::Warning, text, &show_qdiscs));
    }
    if !filters.is_empty() {
        let text = format!(
            "it has filters ({}), which with XDP see only one of a flow's packets in each lease. If one polices or \
             mirrors a served port, use --session-rate, `net64 capture` or --backend socket",
            Vec::from_iter(filters.iter().map(String::as_str)).join(", ")
        );
        let show = format!("for side in root ingress egress; do tc filter show dev {name} $side; done");
        findings.push(topic.finding(Level::Note, text, &show));
    }

    if findings.is_empty() {
        findings.push(topic.finding(Level::Ok, "no shaper and no filter", &show_qdiscs));
    }
    findings
}

fn irqs(host: &Host, placement: &Placement) -> Finding {
    let topic = Topic("irqs");
    let irqs = &placement.irqs;
    if irqs.is_empty() {
        let text = "cannot see any interrupt of a receive queue";
        return topic.finding(Level::Unknown, text, "cat /proc/interrupts");
    }

    let used = Cpus::from_iter(irqs.iter().flat_map(|irq| &irq.cpus).copied());
    let near = match &placement.node {
        Some(node) if !node.cpus.is_empty() => &node.cpus,
        _ => &host.cpus,
    };
    let text = format!("{} for receiving, on CPUs {}", irqs.len(), format_cpus(&used));

    let spread = irqs.iter().zip(near.iter().cycle());
    let spread = Vec::from_iter(spread.map(|(irq, cpu)| format!("{}:{cpu}", irq.number))).join(" ");
    let fix = format!("for i in {spread}; do echo ${{i#*:}} | sudo tee /proc/irq/${{i%:*}}/smp_affinity_list; done");

    // With more queues than the node has CPUs, drivers put the rest elsewhere on purpose.
    let is_far =
        placement.node.is_some() && irqs.len() <= near.len() && irqs.iter().any(|irq| irq.cpus.is_disjoint(near));
    if irqs.len() > 1 && used.len() == 1 && near.len() > 1 {
        topic.finding(Level::Warning, format!("{text}: one CPU takes them all; stop irqbalance and spread them"), &fix)
    } else if is_far {
        topic.finding(
            Level::Warning,
            format!("{text}: some are off the NIC's NUMA node; stop irqbalance and move them"),
            &fix,
        )
    } else {
        topic.finding(Level::Ok, text, "cat /proc/interrupts")
    }
}

fn numa(host: &Host, device: &Device, placement: &Placement) -> Finding {
    let topic = Topic("numa");
    let name = device.shell_name();
    match &placement.node {
        None => topic.finding(Level::Ok, "it belongs to no particular node", "lscpu"),
        Some(NumaNode { number: node, cpus: near }) if host.cpus.is_subset(near) => {
            topic.finding(Level::Ok, format!("on node {node}, as is every CPU that the router may use"), "lscpu")
        }
        Some(NumaNode { number: node, cpus: near }) => topic.finding(
            if host.cpus.is_disjoint(near) { Level::Warning } else { Level::Note },
            format!(
                "on node {node}, but the router may run on CPUs {}; keep it near",
                format_cpus(&(&host.cpus - near))
            ),
            &format!("sudo taskset -c {} net64 router --iface {name}", format_cpus(near)),
        ),
    }
}
