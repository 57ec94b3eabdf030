//! The guard: which packets are dropped before anything is spent on them.
//!
//! The XDP program and the router compile this same code. The program's memory is one array of cache lines, which the
//! router maps. So the program knows of a session as soon as it is opened, accepted or leased, with no system call, and no
//! flood can make anything grow.
//!
//! | lines | hold |
//! |---|---|
//! | [`SETTINGS`], [`RATES`] | What the router has set. All zeros lets everything pass |
//! | [`OPENINGS`], [`HANDSHAKES`] | The budgets of all flows without a session, and of all that are pending |
//! | from [`QUEUES`] | How much room each receive queue has left |
//! | from [`SOURCES`] | The budgets of single sources, by hash |
//! | from [`DESTINATIONS`] | The addresses and ports whose datagrams the kernel has lately given to the router |
//! | from [`BUCKETS`] | The sessions: eight 32-bit tags, and then eight 32-bit meters |
//!
//! A budget is one word, the `next_allowed_ns` of the generic cell rate algorithm (GCRA), which each packet moves on by
//! `interval_ns`. A charge is an atomic addition, so CPUs that race all pay. A budget that is used up is only read, so a
//! flood on many queues does not fight over its line.
//!
//! Like `xdp.rs`, this file uses only `core`.

/// One cache line of the guard's memory. Words are numbered from 0 to 7.
pub trait Line: Copy {
    /// Loads a word.
    fn get(self, word: usize) -> u64;
    /// Stores a word.
    fn set(self, word: usize, value: u64);
    /// Adds to a word, atomically.
    fn add(self, word: usize, amount: u64);
}

/// The guard's memory.
pub trait LineTable: Copy {
    /// A view of one line.
    type Line: Line;
    /// The line with this number, or `None` past the end.
    fn line(self, number: u32) -> Option<Self::Line>;
}

/// The line that every packet reads. Its first [`KEY_WORDS`] are the secret key of the hash.
pub const SETTINGS: u32 = 0;
/// How many words a flow has, and so its key.
pub const KEY_WORDS: usize = 5;
/// In [`SETTINGS`]: the `interval_ns` of an accepted session's rate limit.
pub const SESSION_INTERVAL: usize = KEY_WORDS;
/// In [`SETTINGS`]: the shortest payload in the low half, and in the high half how far the longest is below 2^32 - 1.
pub const LENGTHS: usize = 6;
/// In [`SETTINGS`]: the number of buckets less one in the low half, [`HAS_RULES`], [`HARD_SESSION_RATE`], and zeros above that.
pub const SHAPE: usize = 7;
/// The bit of [`SHAPE`] which says that some source is denied or allowed.
pub const HAS_RULES: u64 = 1 << 32;
/// The bit of [`SHAPE`] which says that a session over its rate may not use spare room.
pub const HARD_SESSION_RATE: u64 = 1 << 33;

/// The line with the budgets' rates. Each is two words: `interval_ns`, and how far a burst may run ahead of the clock.
pub const RATES: u32 = 1;
/// In [`RATES`]: the rate of each source's budget.
pub const SOURCE_RATE: usize = 0;
/// In [`RATES`]: the rate of [`OPENINGS`], and of [`HANDSHAKES`].
pub const TOTAL_RATE: usize = 2;
/// In [`RATES`]: the rate at which a total budget is charged for a source that is over its own. With no burst, it lends nothing.
pub const LENDING_RATE: usize = 4;

/// The budget of packets that would open a session.
pub const OPENINGS: u32 = 2;
/// The budget of the later packets of pending sessions. It is apart, so that a flood of new flows leaves a client that
/// got its first packet through able to finish its handshake.
pub const HANDSHAKES: u32 = 3;
/// The first of the receive queues' lines.
pub const QUEUES: u32 = 4;
/// The most receive queues, over all wires.
pub const MAX_QUEUES: u32 = 2048;
/// In a queue's line: a period of time in the high half, and in the low half how many packets have used
/// [spare room](Guard::take_spare_room) in that period and may still be waiting.
const SPARE_USED: usize = 0;
/// In a queue's line: how many packets may be using spare room. The rest of the queue is kept for established sessions.
/// Zero stands for [`DEFAULT_SPARE_ROOM`].
pub const SPARE_ROOM: usize = 1;
/// In a queue's line: how many packets the program has steered to it.
pub const STEERED: usize = 2;
/// In a queue's line: the count of [`STEERED`] at which it is full, or zero for none.
pub const FULL_AT: usize = 3;
/// The spare room of a queue that has no socket.
pub const DEFAULT_SPARE_ROOM: u32 = 2048;
/// Spare room is also given back every 2^26 ns, because a queue may have no loop to do that.
const SPARE_PERIOD_BITS: u32 = 26;
/// The first line of budgets for sources.
pub const SOURCES: u32 = QUEUES + MAX_QUEUES;
const SOURCE_LINES: u32 = 4096;
/// The first line of destinations. Each word has a destination's tag in its high half, and its expiry in its low half.
///
/// Only the kernel knows whether a packet for a served port is the router's: the host may forward it, or translate it for
/// a container. So the guard leaves a destination alone until a datagram for it has reached the router.
pub const DESTINATIONS: u32 = SOURCES + SOURCE_LINES;
const DESTINATION_LINES: u32 = 2048;
/// A destination's expiry counts in units of 2^30 ns, which is about a second.
pub const DESTINATION_UNIT_BITS: u32 = 30;
/// The first bucket.
pub const BUCKETS: u32 = DESTINATIONS + DESTINATION_LINES;

/// How many sessions a bucket holds.
pub const WAYS: usize = 8;
/// The bit of a tag which says that its session is accepted.
pub const ACCEPTED: u32 = 1;
/// The bit of an accepted session's tag which says that its packets are steered, and do not go to the kernel.
pub const LEASED: u32 = 2;
/// The bit of an accepted session's tag which says that it is established, and so needs no spare room within its rate.
pub const ESTABLISHED: u32 = 4;
/// The bits of a tag that say how its session stands, and not which flow it is.
pub const STATE_BITS: u32 = ACCEPTED | LEASED | ESTABLISHED;

/// The bit of a meter which says that the program has left a packet of its session to the kernel. While it is set, all
/// later ones follow. The router clears it as it gives a lease, and gives none unless it is set: the packet that the kernel
/// delivered may have looked different on the wire, or come by another way.
pub const PASSED: u32 = 1;
/// The bit of a meter which says that such a packet was one that cannot be steered, such as a fragment. The router clears
/// this bit in place of giving a lease, so a session with many of them stays with the kernel and in order.
pub const UNUSUAL: u32 = 2;

/// What an operator has said of a range of sources. The longest prefix decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Rule {
    /// Let the range's packets in within the budgets, as with no rule.
    Metered,
    /// Drop all of the range's packets.
    Deny,
    /// Let the range's packets in, and charge them to no budget.
    Exempt,
}

/// Why the guard drops a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs, reason = "each is the router's drop reason of the same name")]
pub enum Refusal {
    Denied,
    Length,
    SessionRate,
    SourceBudget,
    TotalBudget,
    QueueFull,
}

impl Refusal {
    /// Every refusal, in the order of the program's counters.
    pub const ALL: [Self; 6] =
        [Self::Denied, Self::Length, Self::SessionRate, Self::SourceBudget, Self::TotalBudget, Self::QueueFull];
}

/// A flow. Each address is the 16 bytes of its IPv6 form.
#[derive(Clone, Copy)]
pub struct Flow {
    /// The client's address.
    pub source: [u64; 2],
    /// The served address.
    pub destination: [u64; 2],
    /// The client's port in the high half, and the served port in the low half.
    pub ports: u32,
    /// Whether the addresses are IPv4's. The program knows that without looking, which spares the verifier many paths.
    pub is_ipv4: bool,
}

/// Where a flow's session is, if it has one.
#[derive(Clone, Copy)]
pub struct Place {
    /// The flow's tag, with its [`STATE_BITS`] clear. It is never zero, which marks an empty way.
    pub tag: u32,
    /// The lines of the flow's two buckets. The second is used only when the first is crowded.
    pub buckets: [u32; 2],
}

/// The guard, with its settings at hand.
#[derive(Clone, Copy)]
pub struct Guard<M: LineTable> {
    memory: M,
    /// The [`SETTINGS`] line.
    pub settings: M::Line,
}

impl<M: LineTable> Guard<M> {
    /// The guard that `memory` holds, or `None` if the memory is empty.
    #[inline(always)]
    pub fn new(memory: M) -> Option<Self> {
        Some(Self { memory, settings: memory.line(SETTINGS)? })
    }

    /// Whether a payload of this length may pass.
    #[inline(always)]
    pub fn allows_length(self, len: u32) -> bool {
        let lengths = self.settings.get(LENGTHS);
        len >= lengths as u32 && len <= !((lengths >> 32) as u32)
    }

    /// Where to look for a flow.
    #[inline(always)]
    pub fn place(self, &Flow { source, destination, ports, is_ipv4 }: &Flow) -> Place {
        let hash = if is_ipv4 {
            let [source, destination] = [source, destination].map(|[_, low]| u64::from_le(low) >> 32);
            self.hash([ports.into(), destination << 32 | source])
        } else {
            self.hash([ports.into(), source[0], source[1], destination[0], destination[1]])
        };
        let mask = self.settings.get(SHAPE) as u32;
        let buckets = [BUCKETS + (hash as u32 & mask), BUCKETS + ((hash.wrapping_mul(ODD) >> 32) as u32 & mask)];
        Place { tag: (hash >> 32) as u32 & !STATE_BITS | (STATE_BITS + 1), buckets }
    }

    /// The line in which to look for a destination, and its tag.
    #[inline(always)]
    pub fn destination(self, [high, low]: [u64; 2], port: u32) -> Option<(M::Line, u64)> {
        let hash = self.hash([high, low, u64::from(port)]);
        Some((self.memory.line(DESTINATIONS + hash as u32 % DESTINATION_LINES)?, hash >> 32))
    }

    /// Whether the router has lately had a datagram for a flow's destination.
    #[inline(always)]
    pub fn knows_destination(self, flow: &Flow, now: u64) -> bool {
        let Some((line, tag)) = self.destination(flow.destination, flow.ports & 0xffff) else { return false };
        // An entry that has this tag and has yet to expire is a little more than this, and no other entry is.
        let expired = tag << 32 | now >> DESTINATION_UNIT_BITS;
        (0..8).any(|word| line.get(word).wrapping_sub(expired).wrapping_sub(1) < 1 << 16)
    }

    /// Charges a packet that is not an accepted session's to its source and to `total`, which is [`OPENINGS`] or
    /// [`HANDSHAKES`]. One that is refused costs neither, so a single source cannot use up everybody's budget.
    /// A source that is over its own budget may use the total at the [`LENDING_RATE`].
    #[inline(always)]
    pub fn charge(self, source: [u64; 2], total: u32, now: u64) -> Result<(), Refusal> {
        let (Some(rates), Some(total), Some((line, word))) =
            (self.memory.line(RATES), self.memory.line(total), self.budget_of(source))
        else {
            return Ok(());
        };
        let allows = |next_allowed_ns: u64, rate: usize| {
            next_allowed_ns.max(now).wrapping_add(rates.get(rate)).wrapping_sub(now) <= rates.get(rate + 1)
        };
        let pay = |line: M::Line, word: usize, rate: usize| {
            if line.get(word) < now {
                line.set(word, now);
            }
            line.add(word, rates.get(rate));
        };
        if !allows(line.get(word), SOURCE_RATE) {
            if !allows(total.get(0), LENDING_RATE) {
                return Err(Refusal::SourceBudget);
            }
            pay(total, 0, LENDING_RATE);
            return Ok(());
        }
        if !allows(total.get(0), TOTAL_RATE) {
            return Err(Refusal::TotalBudget);
        }
        pay(total, 0, TOTAL_RATE);
        pay(line, word, SOURCE_RATE);
        Ok(())
    }

    /// Takes room in a receive queue for a packet that has no claim to any, and returns whether there was some. A packet
    /// that `is_over_rate` may use only the first half, which leaves some for newcomers.
    ///
    /// The router gives the room back as it reads the queue. Such packets thus pass for as long as the router keeps up, and
    /// cannot fill its ring when it does not.
    #[inline(always)]
    pub fn take_spare_room(self, queue: u32, is_over_rate: bool, now: u64) -> bool {
        let Some(line) = self.queue_line(queue) else { return true };
        let room = match line.get(SPARE_ROOM) as u32 {
            0 => DEFAULT_SPARE_ROOM,
            room => room,
        };
        let word = line.get(SPARE_USED).max(now >> SPARE_PERIOD_BITS << 32);
        let has_room = (word as u32) < room >> u32::from(is_over_rate);
        if has_room {
            line.set(SPARE_USED, word + 1);
        }
        has_room
    }

    /// Gives back a queue's spare room, but for the packets that are still `waiting` in it.
    #[inline(always)]
    pub fn return_spare_room(self, queue: u32, waiting: u32) {
        let Some(line) = self.queue_line(queue) else { return };
        let word = line.get(SPARE_USED);
        if word as u32 > waiting {
            line.set(SPARE_USED, word >> 32 << 32 | u64::from(waiting));
        }
    }

    /// The line of a receive queue.
    #[inline(always)]
    pub fn queue_line(self, queue: u32) -> Option<M::Line> {
        queue_line(self.memory, queue)
    }

    /// Gives back what a session was charged for its first `packets`, now that its client is known to be real. Any number of
    /// players can thus join from one address.
    pub fn refund(self, source: [u64; 2], packets: u64) -> Option<()> {
        let rates = self.memory.line(RATES)?;
        let give_back = |(line, word): (M::Line, usize), packets: u64, rate: usize| {
            line.set(word, line.get(word).saturating_sub(packets.saturating_mul(rates.get(rate))));
        };
        give_back(self.budget_of(source)?, packets, SOURCE_RATE);
        give_back((self.memory.line(OPENINGS)?, 0), packets.min(1), TOTAL_RATE);
        give_back((self.memory.line(HANDSHAKES)?, 0), packets.saturating_sub(1), TOTAL_RATE);
        Some(())
    }

    /// The line and the word of a source's budget.
    ///
    /// A source is an IPv4 address, or an IPv6 /64, which is the least that one subscriber has.
    #[inline(always)]
    fn budget_of(self, [prefix, rest]: [u64; 2]) -> Option<(M::Line, usize)> {
        let hash = self.hash([prefix, if prefix == 0 { rest } else { 0 }]);
        Some((self.memory.line(SOURCES + (hash >> 32) as u32 % SOURCE_LINES)?, hash as usize % 8))
    }

    /// A keyed hash of up to [`KEY_WORDS`] words.
    ///
    /// The sum is UMAC's NH, which needs no wide multiplication. Whoever lacks the key has one chance in 2^32 of picking
    /// two inputs with the same sum.
    #[inline(always)]
    fn hash<const N: usize>(self, words: [u64; N]) -> u64 {
        let mut sum = 0_u64;
        // Hashes of any length end with the same word of the key. The compiler merges their last steps, and without
        // CAP_PERFMON the verifier refuses a load whose offset depends on the path.
        for (number, word) in words.into_iter().enumerate().rev() {
            let key = self.settings.get(number);
            let [low, high] = [0, 32].map(|shift| ((word >> shift) as u32).wrapping_add((key >> shift) as u32));
            sum = sum.wrapping_add(u64::from(low) * u64::from(high));
        }
        let mixed = (sum ^ sum >> 32).wrapping_mul(ODD);
        mixed ^ mixed >> 29
    }
}

#[inline(always)]
fn queue_line<M: LineTable>(memory: M, queue: u32) -> Option<M::Line> {
    memory.line(QUEUES + queue % MAX_QUEUES)
}

/// Counts a packet as steered to a queue, unless that is full. Returns whether it did.
///
/// In zero-copy mode a queue that ran out of frames would drop the host's other packets too, and count none. A driver
/// runs each queue on one CPU at a time, and where generic XDP does not, a lost count only delays the limit.
#[inline(always)]
pub fn take_frame(memory: impl LineTable, queue: u32) -> bool {
    let Some(line) = queue_line(memory, queue) else { return true };
    let steered = line.get(STEERED);
    let has_room = steered <= line.get(FULL_AT).wrapping_sub(1);
    if has_room {
        line.set(STEERED, steered + 1);
    }
    has_room
}

/// 2^64 over the golden ratio.
const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

/// The meter in one way of a bucket. Above [`PASSED`] and [`UNUSUAL`], it has the session's rate limit.
#[inline(always)]
pub fn meter_at(bucket: impl Line, way: usize) -> u32 {
    tag_at(bucket, WAYS + way)
}

/// The tag in one way of a bucket.
#[inline(always)]
pub fn tag_at(bucket: impl Line, way: usize) -> u32 {
    (bucket.get(way / 2) >> (way % 2 * 32)) as u32
}
