//! A status in Prometheus's text format.
//!
//! A node's series go by its slot, so a host that runs thousands of matches a day has no more than `--max-nodes` of each.

use std::fmt::{Display, Write};

use crate::protocol::status::{ByWay, Node, NodeState, Port, Queue, Status};

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Labels<'a> = &'a [(&'a str, &'a dyn Display)];

#[derive(Default)]
struct Page {
    text: String,
    /// The family that samples go to.
    name: String,
}

impl Page {
    /// Starts a family of samples. It is a counter if its name ends in `_total`, and otherwise a gauge.
    fn family(&mut self, name: &str, help: &str) -> &mut Self {
        self.family_of_kind(if name.ends_with("_total") { "counter" } else { "gauge" }, name, help)
    }

    fn family_of_kind(&mut self, kind: &str, name: &str, help: &str) -> &mut Self {
        _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        name.clone_into(&mut self.name);
        self
    }

    fn sample(&mut self, labels: Labels<'_>, value: impl Display) -> &mut Self {
        self.part("", labels, value)
    }

    /// Adds a sample under the family's name with a suffix, as a histogram has them.
    fn part(&mut self, suffix: &str, labels: Labels<'_>, value: impl Display) -> &mut Self {
        let labels: Vec<_> = labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escape(text))).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        _ = writeln!(self.text, "{}{suffix}{labels} {value}", self.name);
        self
    }

    /// Adds a family that has one sample.
    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help).sample(&[], value);
    }

    fn by_way(&mut self, name: &str, help: &str, counts: &ByWay) {
        self.family(name, help).sample(&[("way", &"xdp")], counts.xdp).sample(&[("way", &"socket")], counts.socket);
    }

    /// Adds a family that has a sample for each node.
    fn per_node(&mut self, name: &str, help: &str, nodes: &[Node], value: impl Fn(&Node) -> u64) {
        self.family(name, help);
        for node in nodes {
            self.sample(&[("slot", &node.slot)], value(node));
        }
    }

    /// Adds a family that has a sample for each port.
    fn per_port(&mut self, name: &str, help: &str, ports: &[Port], value: impl Fn(&Port) -> u64) {
        self.family(name, help);
        for port in ports {
            self.sample(&[("port", &port.port)], value(port));
        }
    }

    /// Adds a family that has a sample for each queue.
    fn per_queue(&mut self, name: &str, help: &str, queues: &[Queue], value: impl Fn(&Queue) -> u64) {
        self.family(name, help);
        for queue in queues {
            self.sample(&[("queue", &queue.queue)], value(queue));
        }
    }
}

/// Makes a value fit to stand between the quotes of a label.
fn escape(value: &dyn Display) -> String {
    value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

pub(super) fn render(status: &Status) -> String {
    let mut page = Page::default();
    router(&mut page, status);
    traffic(&mut page, status);
    nodes(&mut page, status);
    ports(&mut page, &status.by_port);
    waits(&mut page, &status.nodes);
    queues(&mut page, &status.queues);
    page.text
}

fn router(page: &mut Page, status: &Status) {
    let iface = status.iface.as_deref().unwrap_or_default();
    page.family("net64_info", "Always 1. The labels say how the router runs.")
        .sample(&[("version", &status.version), ("backend", &status.backend), ("iface", &iface)], 1);
    page.single("net64_ready", "Whether the router has an address on a link that is up.", u8::from(status.ready));
    page.single(
        "net64_config_reload_ok",
        "Whether the last reload, if any, succeeded.",
        u8::from(status.config_reload_ok),
    );
    let help = "Whether the router's check of its fast path has found nothing wrong.";
    page.single("net64_fast_path_ok", help, u8::from(status.fast_path_fault.is_none()));
    let help = "The memory that the router has taken from the host, with the kernel's part, before any session.";
    page.single("net64_memory_bytes", help, status.memory_bytes);
    page.single("process_start_time_seconds", "When the router started, since 1970.", status.started);
    page.single("process_cpu_seconds_total", "The CPU time of all of the router's threads.", status.cpu_seconds);
    page.family("net64_frames", "The frames of the receive area, by who has them.")
        .sample(&[("holder", &"free")], status.frames.free)
        .sample(&[("holder", &"kernel")], status.frames.with_kernel)
        .sample(&[("holder", &"nodes")], status.frames.with_nodes);
}

fn traffic(page: &mut Page, Status { packets, sessions, drops, .. }: &Status) {
    page.by_way("net64_packets_received_total", "Packets received, whatever became of them.", &packets.received_by);
    page.by_way("net64_packets_sent_total", "Packets sent.", &packets.sent_by);
    page.single("net64_packets_forwarded_total", "Packets passed from one loop to another.", packets.forwarded);
    page.family("net64_packets_dropped_total", "Packets dropped, in either direction.");
    for (reason, count) in drops {
        page.sample(&[("reason", reason)], count);
    }

    page.family("net64_sessions", "Open sessions.")
        .sample(&[("state", &"accepted")], sessions.accepted)
        .sample(&[("state", &"pending")], sessions.pending);
    page.single("net64_sessions_opened_total", "Sessions opened.", sessions.opened);
    page.single("net64_max_sessions", "How many sessions there can be.", sessions.max);
    page.single("net64_max_pending_sessions", "How many of them can be pending.", sessions.max_pending);
}

fn nodes(page: &mut Page, status: &Status) {
    let nodes = &status.nodes;
    page.family("net64_nodes", "Attached nodes.");
    for state in NodeState::ALL {
        page.sample(&[("state", &state)], nodes.iter().filter(|node| node.state == state).count());
    }
    page.single("net64_max_nodes", "How many nodes can be attached.", status.max_nodes);
    page.single("net64_nodes_left_total", "Nodes that have ended or been detached.", status.nodes_left);
    page.family("net64_node_info", "Always 1. The labels say which node has a slot.");
    for Node { slot, address, name, pid, port, state, .. } in nodes {
        let labels: Labels<'_> =
            &[("slot", slot), ("node", address), ("name", name), ("pid", pid), ("port", port), ("state", state)];
        page.sample(labels, 1);
    }

    page.per_node("net64_node_sessions", "A node's open sessions.", nodes, |node| node.sessions.into());
    page.per_node("net64_node_packets_received_total", "Packets lent to a node.", nodes, |node| node.packets_received);
    page.per_node("net64_node_inbox_frames", "The frames that a node has yet to give back.", nodes, |node| {
        node.inbox_frames.into()
    });
    page.per_node("net64_node_inbox_capacity_frames", "How many it may hold.", nodes, |_| status.node_frames.into());
    page.per_node("net64_node_outbox_entries", "What a node has flushed, and is not yet sent.", nodes, |node| {
        node.outbox_entries.into()
    });
}

fn ports(page: &mut Page, ports: &[Port]) {
    let mut add = |name, help, value: fn(&Port) -> u64| page.per_port(name, help, ports, value);
    add("net64_port_ready", "Whether a newcomer to a port is served.", |port| port.state.is_ready().into());
    add("net64_port_packets_received_total", "Packets given to a port's nodes.", |port| port.packets_received);
    add("net64_port_bytes_received_total", "The bytes of those packets' payloads.", |port| port.bytes_received);
    add("net64_port_packets_sent_total", "Packets sent from a port.", |port| port.packets_sent);
    add("net64_port_bytes_sent_total", "The bytes of those packets' payloads.", |port| port.bytes_sent);
    add("net64_port_packets_dropped_total", "A port's dropped packets, in either direction.", |port| {
        port.packets_dropped
    });
}

fn waits(page: &mut Page, nodes: &[Node]) {
    let help = "The time from a packet's arrival until its node takes it, for a sample of packets.";
    page.family_of_kind("histogram", "net64_node_wait_seconds", help);
    for Node { slot, waits, .. } in nodes {
        let mut total = 0;
        for (bound, count) in waits.cumulative() {
            let bound: &dyn Display = if bound.is_finite() { &bound } else { &"+Inf" };
            page.part("_bucket", &[("slot", slot), ("le", bound)], count);
            total = count;
        }
        page.part("_sum", &[("slot", slot)], waits.seconds).part("_count", &[("slot", slot)], total);
    }
}

fn queues(page: &mut Page, queues: &[Queue]) {
    let Some(first) = queues.first() else { return };

    page.per_queue("net64_queue_packets_received_total", "Packets read from a queue of the NIC.", queues, |queue| {
        queue.received
    });
    page.per_queue("net64_queue_rx_ring_entries", "Packets that wait for the router.", queues, |queue| {
        queue.rx_ring_entries.into()
    });
    page.per_queue("net64_queue_fill_ring_entries", "Empty frames that wait for packets.", queues, |queue| {
        queue.fill_ring_entries.into()
    });
    for name in first.xsk.keys() {
        let help = format!("The kernel's count of {name} for a queue's AF_XDP socket.");
        page.per_queue(&format!("net64_xsk_{name}_total"), &help, queues, |queue| {
            queue.xsk.get(name).copied().unwrap_or(0)
        });
    }
}
