//! Which packets a compiled copy of the parser or of the framer must handle.

/// A promise about a packet, by which the compiler leaves out code that it cannot need.
///
/// The code for IPv6 and for long payloads crowds the registers of a loop even where it never runs. So the parser and the
/// framer are each written once and compiled twice. A shape never changes what becomes of a packet, which the test
/// `shortcuts` checks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    /// IPv4, with a payload shorter than [`LONG_PAYLOAD`].
    ShortIpv4,
    Any,
}

/// From this length on, summing a payload with vectors repays the call that it takes.
pub(crate) const LONG_PAYLOAD: u32 = 128;
