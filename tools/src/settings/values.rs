//! Reading the values of flags.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgAction};
use net64_abi::packet::MAX_PAYLOAD;
use net64_router::WaitStrategy;

use crate::hosts;

pub trait Switch {
    /// Makes a flag that also takes `=no`, with which it can overrule the environment and the file.
    fn switch(self) -> Self;
}

impl Switch for Arg {
    fn switch(self) -> Self {
        self.action(ArgAction::Set)
            .value_parser(BoolishValueParser::new())
            .value_name("yes|no")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("yes")
            .default_value("no")
            .hide_default_value(true)
            .hide_possible_values(true)
    }
}

pub fn at_least_one(text: &str) -> Result<u32, String> {
    match text.parse() {
        Ok(number @ 1..) => Ok(number),
        _ => Err(format!("give a whole number from 1 to {}", u32::MAX)),
    }
}

pub fn parse_node_count(text: &str) -> Result<u16, &'static str> {
    text.parse().map_err(|_| "give a whole number from 1 to 256")
}

/// Parses a size such as `1200`, `64kB` or `1.5 MiB`.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    text.trim()
        .parse()
        .map(|ByteSize(bytes)| bytes)
        .map_err(|_| "give bytes, with a unit if you like, such as 64kB or 2MiB")
}

pub fn parse_byte_rate(text: &str) -> Result<u32, &'static str> {
    parse_size(text.strip_suffix("/s").unwrap_or(text))?.try_into().map_err(|_| "give less than 4GiB")
}

pub fn parse_endpoint(text: &str) -> Result<SocketAddr, String> {
    hosts::parse_endpoint(text, "127.0.0.1:9464 or [::]:9464")
}

pub fn wait_parser() -> impl TypedValueParser<Value = WaitStrategy> {
    PossibleValuesParser::new(["adaptive", "spin", "sleep"]).try_map(|name| name.parse::<WaitStrategy>())
}

/// An address, or all of a host's.
#[derive(Clone)]
pub struct Addresses(pub Vec<IpAddr>);

pub fn parse_addresses(text: &str) -> Result<Addresses, String> {
    const ADVICE: &str = "give an IP address such as 192.0.2.1 or ::, or a host name, and its ports with --port";
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    match bare.parse() {
        Ok(address) => Ok(Addresses(vec![address])),
        Err(_) if hosts::is_name(text) => {
            hosts::look_up(text).map(Addresses).map_err(|error| format!("{error}; {ADVICE}"))
        }
        Err(_) => Err(ADVICE.to_owned()),
    }
}

pub fn parse_coalesce(text: &str) -> Result<Timeout, &'static str> {
    let time = text.parse::<Timeout>().ok().filter(|time| time.0 <= Some(Duration::from_millis(10)));
    time.ok_or("give a time of at most 10ms with its unit, such as 200us, or \"off\"")
}

pub fn parse_lengths(text: &str) -> Result<RangeInclusive<u16>, String> {
    let bytes = |text| parse_size(text).ok()?.try_into().ok();
    let range = text.split_once('-').and_then(|(least, most)| Some(bytes(least)?..=bytes(most)?));
    let range = range.filter(|range| !range.is_empty() && *range.end() <= MAX_PAYLOAD);
    range.ok_or_else(|| format!("give the least and the most bytes, within 0-{MAX_PAYLOAD}"))
}

/// A time that is written with its unit, or as "off" for none.
#[derive(Clone, Copy)]
pub struct Timeout(pub Option<Duration>);

impl std::str::FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "off" {
            return Ok(Self(None));
        }
        match humantime::parse_duration(text) {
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
