//! The frames that the host's kernel makes of datagrams.

use std::net::SocketAddr;

use net64_abi::packet::{Datagram, SENT_FRAME_BYTES, SentFrame};

use crate::packets::{CLIENT_MAC, Headers, INTERFACE, ROUTER_MAC};

/// What the host's routes and rules do to a reply on its way out.
#[derive(Clone, Debug)]
pub struct Route {
    pub next_hop: [u8; 6],
    pub source_mac: [u8; 6],
    pub ttl: u8,
    pub dont_fragment: bool,
    pub flow_label: u32,
    /// A longer IP packet is sent in fragments.
    pub mtu: u32,
    /// The DSCP that a rule sets, in place of the sender's.
    pub dscp: Option<u8>,
    /// The ECN that a rule sets, in place of the sender's.
    pub ecn: Option<u8>,
    /// The source port that NAT sets.
    pub translated_port: Option<u16>,
    /// The indices of the devices that a frame passes, from the top down.
    pub devices: Vec<u32>,
    /// Whether a frame gets past the last device's egress rules to a driver that shows it.
    pub is_shown_by_driver: bool,
}

/// A frame on a socket's error queue.
pub struct ShownFrame {
    start: Vec<u8>,
    interface: u32,
    was_with_driver: bool,
}

impl ShownFrame {
    pub fn as_sent_frame(&self) -> SentFrame<'_> {
        SentFrame { start: &self.start, interface: self.interface, was_with_driver: self.was_with_driver }
    }
}

/// A route to the clients' own link, with no rules.
impl Default for Route {
    fn default() -> Self {
        Self {
            next_hop: CLIENT_MAC,
            source_mac: ROUTER_MAC,
            ttl: 64,
            dont_fragment: true,
            flow_label: 0,
            mtu: 1500,
            dscp: None,
            ecn: None,
            translated_port: None,
            devices: vec![INTERFACE],
            is_shown_by_driver: false,
        }
    }
}

impl Route {
    /// The headers that the kernel gives a datagram, or its first fragment.
    pub fn headers(&self, datagram: &Datagram) -> Headers {
        let Datagram { flow, options, payload, .. } = *datagram;
        let ip_header_len = if flow.peer_ip.as_v4().is_some() { 20 } else { 40 };
        let is_fragment = ip_header_len + 8 + payload.len > self.mtu;
        Headers {
            source_mac: self.source_mac,
            destination_mac: self.next_hop,
            source: SocketAddr::new(flow.local_ip.into(), self.translated_port.unwrap_or(flow.local_port)),
            destination: SocketAddr::new(flow.peer_ip.into(), flow.peer_port),
            tos: self.dscp.unwrap_or(options.tos >> 2) << 2 | self.ecn.unwrap_or(options.tos & 3),
            ttl: self.ttl,
            dont_fragment: self.dont_fragment && !is_fragment,
            flow_label: self.flow_label,
            id: 0,
            is_fragment,
        }
    }

    /// What the kernel puts on the error queue for a datagram, which is nothing unless the datagram asks for its frame.
    pub fn show(&self, datagram: &Datagram, payload: &[u8]) -> Vec<ShownFrame> {
        if !datagram.wants_frame {
            return Vec::new();
        }
        let mut start = self.headers(datagram).frame(payload);
        start.truncate(SENT_FRAME_BYTES);

        let shown = |interface, was_with_driver| ShownFrame { start: start.clone(), interface, was_with_driver };
        let mut frames: Vec<_> = self.devices.iter().map(|&device| shown(device, false)).collect();
        if self.is_shown_by_driver {
            frames.extend(self.devices.last().map(|&device| shown(device, true)));
        }
        frames
    }
}
