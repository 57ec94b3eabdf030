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
    pub const INTERFACE: &str = "INTERFACE";
    /// A `u32` constant, set at load: longer frames are left to the kernel.
    pub const MAX_FRAME_LEN: &str = "MAX_FRAME_LEN";
    /// The AF_XDP socket of each receive queue. The loader sets its size.
    pub const SOCKETS: &str = "SOCKETS";
    /// The served ports: an array of `u64`, with the bits laid out by [`port_bit`](super::port_bit).
    pub const PORTS: &str = "PORTS";
    /// The guard's memory: an array of cache lines, which the router maps. The loader sets its size.
    pub const GUARD: &str = "GUARD";
    /// A longest-prefix map from [`AddressKey`](super::AddressKey) to the guard's `Rule`.
    pub const RULES: &str = "RULES";
    /// For each CPU, a `u64` for each of the guard's refusals.
    pub const DROPS: &str = "DROPS";
}

/// The 16 bytes of an IPv6 address, in network order. An IPv4 address takes its IPv4-mapped form.
///
/// They are typed as words because the compiler copies and compares a BPF program's byte arrays a byte at a time.
pub type AddressKey = [u64; 2];

/// The most ranges that can be denied or allowed.
pub const MAX_RULES: usize = 65_536;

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
