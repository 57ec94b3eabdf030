//! Challenges the sources of new flows, and checks the [cookies](net64_abi::cookie) that they return.
//!
//! A cookie is a keyed hash of its flow and of the time, so nothing is kept for a source that never answers. Every loop has
//! the same key, and so has a router that goes on from this one.

use std::hash::Hasher;

use net64_abi::cookie::{ANSWER, CHALLENGE, LEN};
use net64_abi::packet::{Datagram, Flow, Span};
use siphasher::sip::SipHasher24;

use super::frame_pool::BufferSize;
use super::kernel::{Kernel, send_counted};
use super::tables::Tables;
use crate::counters::DropReason;
use crate::layout::NodeSlot;
use crate::policy::Policy;
use crate::time::{Nanos, SECOND};
use crate::wire::Packet;

/// A cookie is good for the rest of the period in which it was made, and for the next.
const PERIOD: Nanos = 10 * SECOND;

/// The most challenges that wait for the next turn. A source whose challenge finds no room gets one for its next packet.
const MAX_WAITING: usize = 1024;

pub(super) struct Cookies {
    /// This has been given the secret, and nothing else.
    hasher: SipHasher24,
    /// It never grows.
    waiting: Vec<Challenge>,
}

struct Challenge {
    flow: Flow,
    scope: u32,
    node: NodeSlot,
}

impl Cookies {
    pub(super) fn new(policy: &Policy) -> Self {
        let [first, second, rest @ ..] = policy.hash_key;
        let mut hasher = SipHasher24::new_with_keys(first, second);
        hasher.write(bytemuck::bytes_of(&rest));
        Self { hasher, waiting: Vec::with_capacity(MAX_WAITING) }
    }

    fn cookie(&self, flow: &Flow, time: Nanos) -> [u8; 8] {
        let mut hasher = self.hasher;
        hasher.write(bytemuck::bytes_of(flow));
        hasher.write_u64(time / PERIOD);
        hasher.finish().to_le_bytes()
    }

    /// Fails unless a packet returns its flow's cookie. Any other packet earns its source a challenge from `node`'s port,
    /// unless it is a part of the handshake itself: two servers could otherwise be made to challenge each other for ever.
    pub(super) fn check(
        &mut self,
        tables: &Tables<'_>,
        packet: &Packet,
        node: NodeSlot,
        now: Nanos,
    ) -> Result<(), DropReason> {
        let flow = packet.key.flow();
        let Span { offset, len } = packet.payload;
        let is_valid =
            |cookie| [now, now.saturating_sub(PERIOD)].iter().any(|&time| self.cookie(&flow, time) == cookie);
        match tables.frame_pool.memory().read::<[[u8; 8]; 2]>(offset).filter(|_| len as usize == LEN) {
            Some([ANSWER, cookie]) if is_valid(cookie) => return Ok(()),
            Some([ANSWER | CHALLENGE, _]) => {}
            _ if self.waiting.len() == MAX_WAITING => {}
            _ => self.waiting.push(Challenge { flow, scope: packet.origin.scope(), node }),
        }
        Err(DropReason::NoCookie)
    }

    #[inline]
    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Sends the challenges that wait.
    #[inline(never)]
    pub(super) fn send_waiting(&mut self, tables: &mut Tables<'_>, kernel: &mut dyn Kernel, now: Nanos) {
        if let Some(buffer) = tables.frame_pool.take(BufferSize::Frame) {
            let payload = Span { offset: buffer.payload(), len: LEN as u32 };
            for &Challenge { flow, scope, node } in &self.waiting {
                tables.frame_pool.write(payload.offset, [CHALLENGE, self.cookie(&flow, now)]);
                send_counted(kernel, node, Datagram { scope, ..Datagram::new(flow, payload) }, tables);
            }
            tables.frame_pool.put(buffer);
        }
        self.waiting.clear();
    }
}
