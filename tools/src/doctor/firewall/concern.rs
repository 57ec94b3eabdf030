//! The ways in which a rule can need more than a lease gives it, and what to do about each.

use std::fmt;

use net64_userspace::nftables::{Action, Field};

use super::packet::Direction;
use crate::doctor::report::Level;

/// What a rule does that the fast path cannot fully honour. The gravest come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    Queue,
    Rate,
    Quota,
    Length,
    Content,
    Ttl,
    Tos,
    MacAddress,
    Vlan,
    Random,
    ConnectionCounters,
    RewriteContent,
    RewriteTos,
    Owner,
    Time,
    UnannouncedSet,
    Duplicate,
    Log,
    Counter,
}

impl Concern {
    /// Returns the concern with a test of this field. There is none if the field is the same throughout a flow.
    pub fn of_field(field: Field, direction: Direction) -> Option<Self> {
        let is_inbound = direction == Direction::In;
        match field {
            Field::Length => Some(Self::Length),
            Field::Content => Some(Self::Content),
            Field::Tos => Some(Self::Tos),
            Field::Random => Some(Self::Random),
            Field::Time => Some(Self::Time),
            Field::ConnectionCounters => Some(Self::ConnectionCounters),
            Field::Owner => Some(Self::Owner),
            Field::Ttl if is_inbound => Some(Self::Ttl),
            Field::MacAddress if is_inbound => Some(Self::MacAddress),
            Field::Vlan if is_inbound => Some(Self::Vlan),
            _ => None,
        }
    }

    pub fn of_action(action: Action, direction: Direction) -> Option<Self> {
        match action {
            Action::Queue => Some(Self::Queue),
            Action::Limit => Some(Self::Rate),
            Action::Quota => Some(Self::Quota),
            Action::LookUpIpset => Some(Self::UnannouncedSet),
            Action::Duplicate => Some(Self::Duplicate),
            Action::Log => Some(Self::Log),
            Action::Count | Action::CountByName => Some(Self::Counter),
            Action::Modify(Field::Content) => Some(Self::RewriteContent),
            Action::Modify(Field::Tos) if direction == Direction::In => Some(Self::RewriteTos),
            Action::Untrack | Action::Modify(_) | Action::Other => None,
        }
    }

    /// Whether the rule only watches packets, and does not decide what becomes of them.
    pub fn only_observes(self) -> bool {
        matches!(self, Self::Duplicate | Self::Log | Self::Counter)
    }

    fn is_only_late(self) -> bool {
        matches!(self, Self::Time | Self::UnannouncedSet)
    }

    pub fn level(self) -> Level {
        if self.only_observes() || self.is_only_late() || self == Self::Owner { Level::Note } else { Level::Warning }
    }

    /// Completes the words "the rule".
    fn description(self) -> &'static str {
        match self {
            Self::Queue => "queues packets to a program",
            Self::Rate => "limits a rate",
            Self::Quota => "applies a quota",
            Self::Length => "matches the length",
            Self::Content => "matches the payload",
            Self::Ttl => "matches the TTL",
            Self::Tos => "matches the TOS",
            Self::MacAddress => "matches a MAC address",
            Self::Vlan => "matches a VLAN",
            Self::Random => "picks packets at random or in turn",
            Self::ConnectionCounters => "matches a connection's count of packets or bytes",
            Self::RewriteContent => "rewrites the payload",
            Self::RewriteTos => "rewrites the TOS of a received packet",
            Self::Owner => "matches a socket's user or cgroup",
            Self::Time => "matches the time",
            Self::UnannouncedSet => "uses a set that changes without notice",
            Self::Duplicate => "copies packets",
            Self::Log => "logs packets",
            Self::Counter => "counts packets",
        }
    }

    /// Returns what Net64 offers in the rule's place.
    fn replacement(self) -> Option<&'static str> {
        match self {
            Self::Rate => Some("--session-rate and --source-budget"),
            Self::Length => Some("--length"),
            Self::UnannouncedSet => Some("`net64 deny`"),
            Self::Duplicate | Self::Log => Some("`net64 capture`"),
            Self::Counter => Some("--metrics"),
            _ => None,
        }
    }
}

impl fmt::Display for Concern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::Owner {
            return write!(f, "the rule {}, but the sockets are the router's, and not a node's", self.description());
        }
        let effect = if self.is_only_late() {
            "can take a lease to act on a flow"
        } else {
            "sees only one of a flow's packets in each lease"
        };
        write!(f, "the rule {}, but with XDP it {effect}. Use ", self.description())?;
        if let Some(replacement) = self.replacement() {
            write!(f, "{replacement}, or ")?;
        }
        write!(f, "--backend socket")
    }
}
