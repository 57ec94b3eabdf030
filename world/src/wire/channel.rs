//! A reliable channel, whose messages arrive once each and in order.
//!
//! The messages are few and small, so every packet repeats all that are unacknowledged. There is no timer, and a loss
//! costs no round trip.

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

/// The most messages that can be unacknowledged.
const WINDOW: usize = 12;

/// A channel's part of a packet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment<T> {
    /// The number of the next message that the segment's sender expects. It acknowledges all before that.
    expected: u16,
    /// The number of the first of `messages`.
    first: u16,
    messages: ArrayVec<T, WINDOW>,
}

/// One end of a channel, which sends messages of type `T`. Its whole state is the segment that it would send.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Channel<T>(Segment<T>);

impl<T> Default for Channel<T> {
    fn default() -> Self {
        Self(Segment { expected: 0, first: 0, messages: ArrayVec::new() })
    }
}

impl<T: Copy> Channel<T> {
    pub fn has_room(&self) -> bool {
        !self.0.messages.is_full()
    }

    /// Queues a message. Returns false if there is no room.
    pub fn send(&mut self, message: T) -> bool {
        self.0.messages.try_push(message).is_ok()
    }

    /// Returns what to put in the next packet.
    pub fn segment(&self) -> Segment<T> {
        self.0.clone()
    }

    /// Applies the acknowledgement in a segment from the other end, and returns the next message in it that is new.
    /// The same message is returned until [`advance`](Self::advance) is called.
    pub fn peek<U: Copy>(&mut self, segment: &Segment<U>) -> Option<U> {
        let acknowledged = usize::from(segment.expected.wrapping_sub(self.0.first));
        if acknowledged <= self.0.messages.len() {
            self.0.messages.drain(..acknowledged);
            self.0.first = segment.expected;
        }
        segment.messages.get(usize::from(self.0.expected.wrapping_sub(segment.first))).copied()
    }

    /// Acknowledges the message that [`peek`](Self::peek) returned.
    pub fn advance(&mut self) {
        self.0.expected = self.0.expected.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct End {
        channel: Channel<u32>,
        sent: u32,
        received: u32,
        /// The last few segments that were sent to this end. Any of them may arrive next.
        in_flight: Vec<Segment<u32>>,
    }

    #[test]
    fn messages_come_once_and_in_order_through_loss_repeats_and_reordering() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut ends = [End::default(), End::default()];
        // This is enough for the messages' numbers to wrap.
        while ends.iter().any(|end| end.received < 70_000) {
            random.shuffle(&mut ends);
            let [from, to] = &mut ends;
            for _ in 0..random.u32(..5) {
                from.sent += u32::from(from.channel.send(from.sent));
            }

            to.in_flight.push(from.channel.segment());
            to.in_flight.drain(..to.in_flight.len().saturating_sub(4));
            let segment = random.choice(&to.in_flight).unwrap();
            // Now and then the receiver leaves a message for later.
            while let Some(message) = to.channel.peek(segment)
                && random.u32(..10) > 0
            {
                assert_eq!(message, to.received);
                to.channel.advance();
                to.received += 1;
            }
        }
    }
}
