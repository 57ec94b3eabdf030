//! The UDP datagrams in a capture file.
//!
//! `file` finds the packets, `packet` decodes each, and `fragments` joins those that IP split. No length in a
//! file is believed before its bytes are there, so time and memory are bounded by the file's size. Addresses only tell
//! flows apart, and do not leave this module.

mod file;
mod fragments;
mod packet;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use serde::Serialize;

use file::End;
pub use file::read;
use packet::{Decoder, Skip};

/// One UDP datagram, whole.
pub struct Datagram<'a> {
    /// When the datagram was captured, by the capturing host's clock.
    pub time: Duration,
    /// The number of the datagram's flow. A flow is both directions between two addresses and ports, and flows are
    /// numbered from 0 as they appear.
    pub flow: u32,
    pub payload: Cow<'a, [u8]>,
}

/// What a file holds that cannot be played, in packets unless said otherwise.
#[derive(Debug, Default, Serialize)]
pub struct Skipped {
    not_udp: u64,
    /// Packets of which only the start was captured.
    snapped: u64,
    malformed: u64,
    /// Datagrams of which a fragment is missing.
    incomplete: u64,
    unknown_link: u64,
    /// Datagrams that IPv4 cannot carry.
    too_large: u64,
    /// Datagrams of the flows for which there is no client.
    extra_flows: u64,
}

/// All that was found in a file.
pub struct Capture<'a> {
    pub datagrams: Vec<Datagram<'a>>,
    pub flows: u32,
    /// How many packets of any kind the file has.
    pub packets: u64,
    pub skipped: Skipped,
    unknown_links: BTreeSet<u16>,
    end: End,
}

impl<'a> Capture<'a> {
    /// Takes the datagrams of the first `max_flows` flows from what [`read`] returned.
    pub fn parse(bytes: &'a [u8], max_flows: u32) -> Self {
        let mut datagrams = Vec::new();
        let mut packets = 0;
        let mut skipped = Skipped::default();
        let mut flows = HashMap::new();
        let mut unknown_links = BTreeSet::new();
        let mut decoder = Decoder::default();

        let end = file::for_each_packet(bytes, |packet| {
            packets += 1;
            match decoder.udp(&packet) {
                Ok(udp) => {
                    let next = flows.len() as u32;
                    let flow = flows.get(&udp.endpoints).copied().unwrap_or(next);
                    if flow >= max_flows {
                        skipped.extra_flows += 1;
                        return;
                    }
                    flows.insert(udp.endpoints, flow);
                    datagrams.push(Datagram { time: packet.time, flow, payload: udp.payload });
                }
                Err(Skip::Fragment) => {}
                Err(Skip::NotUdp) => skipped.not_udp += 1,
                Err(Skip::Short) if packet.snapped => skipped.snapped += 1,
                Err(Skip::Short | Skip::Malformed) => skipped.malformed += 1,
                Err(Skip::TooLarge) => skipped.too_large += 1,
                Err(Skip::UnknownLink) => {
                    skipped.unknown_link += 1;
                    unknown_links.insert(packet.link);
                }
            }
        });

        skipped.incomplete = decoder.incomplete();
        Self { datagrams, flows: flows.len() as u32, packets, skipped, unknown_links, end }
    }

    /// Returns a sentence for each way in which the file gave less than it might have.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.end.warning());
        let Skipped { snapped, malformed, incomplete, unknown_link, too_large, extra_flows, .. } = self.skipped;
        let links = Vec::from_iter(self.unknown_links.iter().take(8).map(u16::to_string)).join(", ");
        let link = format!("packets of link type {links}; capture on an Ethernet interface, or with `tcpdump -i any`");
        let flows = format!("datagrams of flows after the first {}; raise --clients", self.flows);
        let kinds = [
            (snapped, "packets cut by the snap length; capture whole packets with `tcpdump -s 0`"),
            (malformed, "packets with malformed headers"),
            (incomplete, "datagrams with a fragment missing; a capture filter on ports keeps only first fragments"),
            (unknown_link, &link),
            (too_large, "datagrams of more than 65507 bytes"),
            (extra_flows, &flows),
        ];
        for (count, what) in kinds {
            if count > 0 {
                warnings.push(format!("skipped {count} {what}"));
            }
        }
        warnings
    }
}

#[cfg(test)]
#[path = "../../../tests/replay/build.rs"]
mod build;
#[cfg(test)]
mod tests;
