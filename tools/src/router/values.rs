//! Reading the values of flags.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use net64_abi::packet::MAX_PAYLOAD;
use net64_router::WaitStrategy;

pub fn wait_parser() -> impl TypedValueParser<Value = WaitStrategy> {
    PossibleValuesParser::new(["adaptive", "spin", "sleep"]).try_map(|name| name.parse::<WaitStrategy>())
}

pub fn parse_address(text: &str) -> Result<IpAddr, &'static str> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    bare.parse().map_err(|_| "give an IP address such as 192.0.2.1 or ::, and its ports with --port")
}

pub fn parse_coalesce(text: &str) -> Result<Timeout, &'static str> {
    let time = text.parse::<Timeout>().ok().filter(|time| time.0 <= Some(Duration::from_millis(10)));
    time.ok_or("give a time of at most 10ms with its unit, such as 200us, or \"off\"")
}

pub fn parse_lengths(text: &str) -> Result<RangeInclusive<u16>, String> {
    let range = text.split_once('-').and_then(|(least, most)| Some(least.parse().ok()?..=most.parse().ok()?));
    let range = range.filter(|range| !range.is_empty() && *range.end() <= MAX_PAYLOAD);
    range.ok_or_else(|| format!("give the least and the most bytes, within 0-{MAX_PAYLOAD}"))
}

/// A time with its unit, or none.
#[derive(Clone, Copy)]
pub struct Timeout(pub Option<Duration>);

impl std::str::FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match humantime::parse_duration(text) {
            _ if text == "off" => Ok(Self(None)),
            Ok(time) if !time.is_zero() => Ok(Self(Some(time))),
            _ => Err("give a time with its unit, such as 500ms, 30s or 5m, or \"off\""),
        }
    }
}

impl std::fmt::Display for Timeout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Some(time) => humantime::format_duration(time).fmt(f),
            None => f.write_str("off"),
        }
    }
}
