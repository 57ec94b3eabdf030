//! Ranges of ports, as operators write them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// One port or a range of ports, such as `7777` or `27000-27099`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    /// Makes a range of one port.
    pub const fn only(port: u16) -> Self {
        Self { first: port, last: port }
    }

    /// Returns the ports.
    pub fn ports(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }

    /// Returns the range's port, if it has only one.
    pub(crate) fn single_port(self) -> Option<u16> {
        (self.first == self.last).then_some(self.first)
    }

    /// Lists ranges for a message.
    pub(crate) fn describe(ranges: &[Self]) -> String {
        ranges.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")
    }
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let first = parse_port(first)?;
        let last = parse_port(last)?;
        if first > last {
            return Err(format!("the lower port comes first: {last}-{first}"));
        }
        Ok(Self { first, last })
    }
}

fn parse_port(text: &str) -> Result<u16, &'static str> {
    match text.trim().parse() {
        Ok(0) | Err(_) => Err("give a port from 1 to 65535, or a range such as 27000-27099"),
        Ok(port) => Ok(port),
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.single_port() {
            Some(port) => write!(f, "{port}"),
            None => write!(f, "{}-{}", self.first, self.last),
        }
    }
}
