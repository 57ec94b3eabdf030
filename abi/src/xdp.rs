//! What the XDP program and its loader agree on.
//!
//! The program compiles this file as a module of its own instead of depending on the crate, so that nothing else in
//! the crate can change the built object. The file therefore uses only `core`.

/// The symbols by which a loader finds the parts of the object.
pub mod name {
    /// The XDP program.
    pub const PROGRAM: &str = "net64";
    /// The XDP program in a form that is declared able to take frames that span several buffers.
    pub const FRAGS_PROGRAM: &str = "net64_frags";
    /// An array of one `u64`: the [`interface_word`](super::interface_word).
    pub const INTERFACE: &str = ".data.interface";
    /// An array of one [`Wiring`](super::Wiring).
    pub const WIRING: &str = ".data.wiring";
    /// An array of one program, which [`PROGRAM`] runs on each frame that it leaves to the kernel.
    pub const FILTER: &str = "FILTER";
    /// An array of one program, which [`FRAGS_PROGRAM`] runs on each frame that it leaves to the kernel.
    pub const FRAGS_FILTER: &str = "FRAGS_FILTER";
    /// A `u32` constant, set at load: longer frames are left to the kernel.
    pub const MAX_FRAME_LEN: &str = "MAX_FRAME_LEN";
    /// A `u32` constant, set at load: the length of the kernel's timer tick.
    pub const TICK_NS: &str = "TICK_NS";
    /// The AF_XDP socket of each receive queue. The loader sets its size.
    pub const SOCKETS: &str = "SOCKETS";
    /// The served ports: an array of `u64`, with the bits laid out by [`port_bit`](super::port_bit).
    pub const PORTS: &str = "PORTS";
    /// The guard's memory: an array of cache lines, which the router maps. The loader sets its size.
    pub const GUARD: &str = "GUARD";
    /// A longest-prefix map from [`RuleKey`](super::RuleKey) to [`RuleValue`](super::RuleValue).
    pub const RULES: &str = "RULES";
    /// For each CPU, a `u64` for each of the guard's refusals.
    pub const DROPS: &str = "DROPS";
    /// For each served port and each CPU, a `u64` that counts the guard's refusals. The loader adds the ports.
    pub const PORT_DROPS: &str = "PORT_DROPS";
    /// For each CPU, a `u64` that counts the frames whose Ethernet header was not in their first buffer.
    pub const UNREADABLE: &str = "UNREADABLE";
}

/// The most devices, such as the members of a bond, that can carry one interface's frames.
pub const MAX_WIRES: usize = 8;

/// Which devices carry the interface's frames, and how. All zeros stands for one device and no VLAN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Wiring {
    /// The VLAN's id, or zero.
    pub vlan: u32,
    /// Queue `q` of wire `w` has the number `w * queues_per_wire + q`. If this is zero, every device is wire 0.
    pub queues_per_wire: u32,
    /// The index of each wire's device. Frames that come by any other are left to the kernel.
    pub devices: [u32; MAX_WIRES],
}

/// The EtherType of an 802.1Q tag.
pub const ETHER_TYPE_VLAN: [u8; 2] = [0x81, 0x00];

/// The 16 bytes of an IPv6 address, in network order. An IPv4 address takes its IPv4-mapped form.
///
/// They are typed as words because the compiler copies and compares a BPF program's byte arrays a byte at a time.
pub type AddressKey = [u64; 2];

/// The most ranges that can be denied or allowed.
pub const MAX_RULES: usize = 1 << 19;

/// The port of a rule that is for every port.
pub const EVERY_PORT: u16 = 0;

/// What a rule is found by: its [`rule_scope`], and then the 16 bytes of an [`AddressKey`].
pub type RuleKey = [u32; 5];

/// How many bits a [`RuleKey`] has.
pub const RULE_KEY_BITS: u32 = 8 * size_of::<RuleKey>() as u32;

/// A rule as the program's map has it: the guard's `Rule`, and the length of its prefix, which a lookup does not tell.
pub type RuleValue = [u8; 2];

/// The set of rules that an address is looked up in. Each port has one for IPv4 and one for IPv6, so that no wide IPv6
/// range covers the IPv4-mapped addresses.
#[inline(always)]
pub const fn rule_scope([high, low]: AddressKey, port: u16) -> u32 {
    let is_ipv4 = high == 0 && u64::from_be(low) >> 32 == 0xffff;
    (is_ipv4 as u32) << 16 | port as u32
}

/// The key of an address among the rules for `port`.
#[inline(always)]
pub const fn rule_key(address: AddressKey, port: u16) -> RuleKey {
    let [first, second] = halves(address[0]);
    let [third, fourth] = halves(address[1]);
    [rule_scope(address, port), first, second, third, fourth]
}

/// The two halves of a word, in the order that they have in memory.
#[inline(always)]
const fn halves(word: u64) -> [u32; 2] {
    let (high, low) = ((word >> 32) as u32, word as u32);
    if cfg!(target_endian = "big") { [high, low] } else { [low, high] }
}

/// The most ports whose drops the program counts apart.
pub const MAX_COUNTED_PORTS: usize = 8192;

/// The length of the port bitmap, in `u64` words.
pub const PORT_WORDS: usize = (u16::MAX as usize + 1) / 64;

/// The bit of an [`interface_word`] which says that the program runs in generic mode.
pub const GENERIC: u64 = 1 << 48;

/// What the program knows of its interface. It is one word, so that the program reads it with one load.
pub const fn interface_word([a, b, c, d, e, f]: [u8; 6], generic: bool) -> u64 {
    u64::from_le_bytes([a, b, c, d, e, f, generic as u8, 0])
}

/// The key of the IPv6 address with these [bits](core::net::Ipv6Addr::to_bits).
pub const fn address_key(bits: u128) -> AddressKey {
    [((bits >> 64) as u64).to_be(), (bits as u64).to_be()]
}

/// The index of the bitmap word that holds `port`, and the mask of its bit.
pub const fn port_bit(port: u16) -> (u32, u64) {
    (port as u32 / 64, 1 << (port % 64))
}
