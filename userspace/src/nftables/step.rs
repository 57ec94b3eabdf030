//! The steps that a rule is made of.

use std::ops::RangeInclusive;

use super::Field;

/// One test or statement of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Goes on only if a field has one of some values.
    Compare(Comparison),
    /// Goes on only if some fields are in a set.
    Lookup(Lookup),
    /// Goes on only if a field passes a test that is not decoded.
    Test(Field),
    /// Adds the packet's key to a set, refreshes it or deletes it. The steps of the set's element follow this one.
    Update {
        /// The set's name.
        set: String,
    },
    /// Copies a field to the packet's mark or other metadata, where a later rule can test it.
    Copy(Field),
    /// Does something with the packet.
    Act(Action),
    /// Ends the rule, and says where the packet goes next.
    Verdict(Verdict),
}

/// A test of a field against constants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Comparison {
    /// What is compared.
    pub operand: Operand,
    /// The values that pass. They are as long as the operand, and are compared byte by byte.
    pub ranges: Vec<RangeInclusive<Vec<u8>>>,
    /// Whether it is all other values that pass.
    pub inverted: bool,
}

/// A look-up in a set or a map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The set's name.
    pub set: String,
    /// What is looked up.
    pub key: Key,
    /// Whether the rule goes on only if the key is absent.
    pub inverted: bool,
    /// Whether the element that is found gives the rule's verdict.
    pub gives_verdict: bool,
}

/// The known parts of a key, each with its offset in bytes.
pub type Key = Vec<(usize, Operand)>;

/// A value that a rule has computed from a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Where the value comes from.
    pub field: Field,
    /// How many bytes it has, from the start of the field.
    pub len: usize,
    /// What has been done to those bytes.
    pub transform: Transform,
}

impl Operand {
    /// Returns the first `len` bytes of a field, unchanged.
    pub(super) fn new(field: Field, len: usize) -> Self {
        Self { field, len, transform: Transform::None }
    }
}

/// What a rule does to a field before it uses it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Transform {
    /// The field is used as it is.
    None,
    /// Only the bits of this mask are kept.
    Mask(Vec<u8>),
    /// The field is shifted, hashed or changed in some other way.
    Other,
}

/// Something that a rule does with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Counts the packet in the rule itself, as each rule of iptables-nft does.
    Count,
    /// Counts the packet in a counter that has a name.
    CountByName,
    /// Logs the packet.
    Log,
    /// Sends a copy of the packet elsewhere.
    Duplicate,
    /// Hands the packet to a program, which decides its fate.
    Queue,
    /// Goes on or not, by the rate of packets or bytes.
    Limit,
    /// Goes on or not, by the total of bytes.
    Quota,
    /// Goes on or not, by a list of ipset, whose changes the kernel does not announce.
    LookUpIpset,
    /// Exempts the packet from connection tracking.
    Untrack,
    /// Changes a field of the packet, and goes on.
    Modify(Field),
    /// Does something that is not decoded, and may or may not go on.
    Other,
}

/// Where a packet goes after a rule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// The packet has passed this base chain.
    Accept,
    /// The packet is dropped or rejected.
    Drop,
    /// The packet goes to the next rule.
    Continue,
    /// The packet goes back to the chain that jumped here.
    Return,
    /// The packet goes to the chain of this name, and may come back.
    Jump(String),
    /// The packet goes to the chain of this name, and does not come back.
    Goto(String),
}
