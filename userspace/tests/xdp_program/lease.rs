//! Gives a frame's flow a lease without an engine, in a guard that lets everything pass and has one bucket.

use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::guard::{ACCEPTED, BUCKETS, ESTABLISHED, Flow, Guard, LEASED, Line, LineTable, SETTINGS};
use net64_abi::packet::Ip;

use crate::frame::{IP, UDP_V4, UDP_V6};

/// How many lines the guard needs.
pub const GUARD_LINES: u32 = BUCKETS + 1;

/// The guard's settings: a key for the hash, and no limits.
const KEY_ONLY: [u64; 8] = [
    0x243f_6a88_85a3_08d3,
    0x1319_8a2e_0370_7344,
    0xa409_3822_299f_31d0,
    0x082e_fa98_ec4e_6c89,
    0x4528_21e6_38d0_1377,
    0,
    0,
    0,
];

/// The lines to write, by number, so that the flow of this frame and no other has a lease. The frame is read as if it
/// were an ordinary datagram, whatever is wrong with it.
pub fn lines_to_lease(frame: &[u8]) -> [(u32, [u64; 8]); 2] {
    let mut bucket = [0; 8];
    if let Some(flow) = flow_of(frame) {
        bucket[0] = (Guard::new(KeyOnly).unwrap().place(&flow).tag | ACCEPTED | LEASED | ESTABLISHED).into();
    }
    [(SETTINGS, KEY_ONLY), (BUCKETS, bucket)]
}

/// Makes the flow of this frame the one that has a lease, in a guard's mapped memory.
pub fn lease(guard: &impl AsRef<[AtomicU64]>, frame: &[u8]) {
    for (number, line) in lines_to_lease(frame) {
        for (word, value) in guard.as_ref()[8 * number as usize..].iter().zip(line) {
            word.store(value, Ordering::Relaxed);
        }
    }
}

fn flow_of(frame: &[u8]) -> Option<Flow> {
    let ([source, destination], udp): ([Ip; 2], _) = if frame[12] == 0x08 {
        let addresses: [[u8; 4]; 2] = bytemuck::pod_read_unaligned(frame.get(IP + 12..UDP_V4)?);
        (addresses.map(Ip::v4), UDP_V4)
    } else {
        (bytemuck::pod_read_unaligned(frame.get(IP + 8..UDP_V6)?), UDP_V6)
    };
    let ports = u32::from_be_bytes(*frame[udp..].first_chunk()?);
    Some(Flow {
        source: bytemuck::cast(source),
        destination: bytemuck::cast(destination),
        ports,
        is_ipv4: udp == UDP_V4,
    })
}

/// As much of a guard's memory as it takes to find a flow's place.
#[derive(Clone, Copy)]
struct KeyOnly;

impl LineTable for KeyOnly {
    type Line = Self;

    fn line(self, _: u32) -> Option<Self> {
        Some(self)
    }
}

impl Line for KeyOnly {
    fn get(self, word: usize) -> u64 {
        KEY_ONLY[word]
    }

    fn set(self, _: usize, _: u64) {
        unreachable!("finding a flow's place writes nothing");
    }

    fn add(self, _: usize, _: u64) {
        unreachable!("finding a flow's place writes nothing");
    }
}
