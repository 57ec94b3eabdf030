//! A packet of which only some things are known, and how it fares in a rule's tests.

use std::ops::RangeInclusive;

use net64_router::PortRange;
use net64_userspace::nftables::{Comparison, Field, Hook, HookPoint, IpVersion, Key, Operand, Transform};

use crate::doctor::facts::Device;

/// The ports that clients are taken to use. A rule about a lower one is meant for some other service.
const CLIENT_PORTS: RangeInclusive<u16> = 1024..=u16::MAX;

const UDP: u8 = 17;
const PACKET_TYPE_HOST: u8 = 0;
const INTERFACE_NAME_BYTES: usize = 16;

/// Whether a packet passes a test. The least of several answers is that of all the tests together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    No,
    Maybe,
    Yes,
}

impl Answer {
    pub fn inverted_if(self, inverted: bool) -> Self {
        match self {
            Self::No if inverted => Self::Yes,
            Self::Yes if inverted => Self::No,
            _ => self,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

/// What conntrack makes of a packet.
#[derive(Clone, Copy)]
pub enum State {
    New,
    Established,
    Untracked,
}

impl State {
    /// Returns the value of `ct state`.
    fn bit(self) -> u32 {
        match self {
            Self::Established => 1 << 1,
            Self::New => 1 << 3,
            Self::Untracked => 1 << 6,
        }
    }

    /// Returns the value of `ct status` for a connection that is not translated.
    fn status(self) -> u32 {
        const SEEN_REPLY_ASSURED_AND_CONFIRMED: u32 = 0b1110;
        match self {
            Self::Established => SEEN_REPLY_ASSURED_AND_CONFIRMED,
            Self::New | Self::Untracked => 0,
        }
    }
}

/// A unicast UDP packet between any client and one of the router's ports.
pub struct Packet<'a> {
    pub direction: Direction,
    pub version: IpVersion,
    pub ports: PortRange,
    /// The interface that the packet crosses, if that is known.
    pub interface: Option<&'a Device>,
    pub state: State,
}

/// The least and the greatest value that something can have.
type Values = RangeInclusive<Vec<u8>>;

impl Packet<'_> {
    /// Whether the packet enters a base chain that is attached in this way.
    pub fn passes_hook(&self, hook: &Hook) -> bool {
        let on_our_interface = self.interface.is_none_or(|device| hook.interfaces.contains(&device.name));
        match hook.point {
            HookPoint::Ingress => self.direction == Direction::In && on_our_interface,
            HookPoint::Prerouting | HookPoint::Input => self.direction == Direction::In,
            HookPoint::Forward => false,
            HookPoint::Output | HookPoint::Postrouting => self.direction == Direction::Out,
            HookPoint::Egress => self.direction == Direction::Out && on_our_interface,
        }
    }

    pub fn passes(&self, comparison: &Comparison) -> Answer {
        let answers =
            comparison.ranges.iter().map(|range| self.is_within(&comparison.operand, range.start(), range.end()));
        answers.max().unwrap_or(Answer::No).inverted_if(comparison.inverted)
    }

    /// Whether the packet's `key` is among `keys`.
    pub fn has_key_in(&self, key: &Key, keys: &Values) -> Answer {
        let mut answer = Answer::Yes;
        let mut bytes_compared = 0;
        for (offset, operand) in key {
            let part = *offset..offset + operand.len;
            if let (Some(first), Some(last)) = (keys.start().get(part.clone()), keys.end().get(part)) {
                answer = answer.min(self.is_within(operand, first, last));
                bytes_compared += operand.len.next_multiple_of(4);
            }
        }
        if bytes_compared < keys.start().len() { answer.min(Answer::Maybe) } else { answer }
    }

    fn is_within(&self, operand: &Operand, first: &[u8], last: &[u8]) -> Answer {
        let Some(values) = self.values_of(operand) else { return Answer::Maybe };
        let (least, greatest) = (values.start().as_slice(), values.end().as_slice());
        if greatest < first || last < least {
            Answer::No
        } else if first <= least && greatest <= last {
            Answer::Yes
        } else {
            Answer::Maybe
        }
    }

    fn values_of(&self, operand: &Operand) -> Option<Values> {
        let (mut least, mut greatest) = self.values_of_field(operand.field)?.into_inner();
        least.truncate(operand.len);
        greatest.truncate(operand.len);
        match &operand.transform {
            Transform::None => Some(least..=greatest),
            Transform::Mask(mask) if least == greatest => {
                Some(exactly(&Vec::from_iter(least.iter().zip(mask).map(|(byte, mask)| byte & mask))))
            }
            Transform::Mask(_) | Transform::Other => None,
        }
    }

    fn values_of_field(&self, field: Field) -> Option<Values> {
        let values = match (field, self.direction) {
            (Field::Family, _) => exactly(&self.version.family()),
            (Field::EtherType, _) => exactly(&self.version.ether_type()),
            (Field::Protocol, _) => exactly(&[UDP]),
            (Field::ConnectionState, _) => exactly(&self.state.bit().to_ne_bytes()),
            (Field::ConnectionStatus, _) => exactly(&self.state.status().to_ne_bytes()),
            (Field::PacketType, _) => exactly(&[PACKET_TYPE_HOST]),
            (Field::DestinationPort, Direction::In) | (Field::SourcePort, Direction::Out) => ports(self.ports.ports()),
            (Field::DestinationPort | Field::SourcePort, _) => ports(CLIENT_PORTS),
            (Field::InputIndex, Direction::In) | (Field::OutputIndex, Direction::Out) => {
                exactly(&self.interface?.index.to_ne_bytes())
            }
            (Field::InputIndex | Field::OutputIndex, _) => exactly(&0_u32.to_ne_bytes()),
            (Field::InputName, Direction::In) | (Field::OutputName, Direction::Out) => {
                interface_name(&self.interface?.name)
            }
            (Field::InputName | Field::OutputName, _) => interface_name(""),
            _ => return None,
        };
        Some(values)
    }
}

fn exactly(value: &[u8]) -> Values {
    value.to_vec()..=value.to_vec()
}

fn ports(ports: RangeInclusive<u16>) -> Values {
    ports.start().to_be_bytes().to_vec()..=ports.end().to_be_bytes().to_vec()
}

fn interface_name(name: &str) -> Values {
    let mut bytes = name.as_bytes().to_vec();
    bytes.resize(INTERFACE_NAME_BYTES, 0);
    exactly(&bytes)
}
