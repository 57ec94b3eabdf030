//! The part of tcpdump's filter language that makes sense for a UDP server's own traffic.

use std::iter::Peekable;
use std::net::{IpAddr, SocketAddr};
use std::str::{FromStr, SplitWhitespace};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::head::{Direction, Head};
use crate::config::{Cidr, PortRange};

/// The most words in a filter, which bounds both its depth and what it costs each packet.
const MAX_WORDS: usize = 256;

const TESTS: &str = "host, net, port, portrange, src, dst, inbound, outbound, less, greater, ip, ip6 or udp";

/// Which packets a capture wants. An empty text wants all.
#[derive(Debug)]
pub struct Filter(Test);

#[derive(Debug)]
enum Test {
    Any,
    Net(Side, Cidr),
    Ports(Side, PortRange),
    Direction(Direction),
    AtMost(u32),
    AtLeast(u32),
    Ipv4,
    Not(Box<Test>),
    And(Box<[Test; 2]>),
    Or(Box<[Test; 2]>),
}

/// Which end of a packet a test looks at.
#[derive(Clone, Copy, Debug)]
enum Side {
    Source,
    Destination,
    Either,
}

impl Side {
    fn satisfies(self, packet: &Head, test: impl Fn(SocketAddr) -> bool) -> bool {
        let [source, destination] = packet.ends();
        match self {
            Self::Source => test(source),
            Self::Destination => test(destination),
            Self::Either => test(source) || test(destination),
        }
    }
}

impl Filter {
    /// Returns the text of a filter with spaces around its signs, so that each is a word.
    pub fn with_signs_spaced(text: &str) -> String {
        let mut spaced = text.to_owned();
        for sign in ["(", ")", "!", "&&", "||"] {
            spaced = spaced.replace(sign, &format!(" {sign} "));
        }
        spaced
    }

    pub(crate) fn matches(&self, packet: &Head) -> bool {
        self.0.passes(packet)
    }
}

impl Test {
    fn passes(&self, packet: &Head) -> bool {
        match self {
            Self::Any => true,
            Self::Net(side, range) => side.satisfies(packet, |address| range.contains(address.ip())),
            Self::Ports(side, range) => side.satisfies(packet, |address| range.ports().contains(&address.port())),
            Self::Direction(direction) => packet.direction() == *direction,
            Self::AtMost(len) => packet.wire_len() <= *len,
            Self::AtLeast(len) => packet.wire_len() >= *len,
            Self::Ipv4 => Side::Source.satisfies(packet, |address| address.is_ipv4()),
            Self::Not(test) => !test.passes(packet),
            Self::And(both) => both.iter().all(|test| test.passes(packet)),
            Self::Or(either) => either.iter().any(|test| test.passes(packet)),
        }
    }
}

impl FromStr for Filter {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let spaced = Self::with_signs_spaced(text);
        ensure!(spaced.split_whitespace().count() <= MAX_WORDS, "a filter can have {MAX_WORDS} words");

        let parser = Parser { words: spaced.split_whitespace().peekable(), last_qualifier: None };
        parser.filter().map(Self).context("the filter makes no sense")
    }
}

struct Parser<'a> {
    words: Peekable<SplitWhitespace<'a>>,
    /// The qualifier of the last test of an address or a port. A bare value repeats it, as in `port 7777 or 7778`.
    last_qualifier: Option<Qualifier<'a>>,
}

/// The words that come before an address or a port, such as `src host`.
#[derive(Clone, Copy)]
struct Qualifier<'a> {
    side: Side,
    kind: &'a str,
}

impl<'a> Parser<'a> {
    /// Parses all of the words.
    fn filter(mut self) -> Result<Test> {
        let test = if self.words.peek().is_some() { self.expression()? } else { Test::Any };
        if let Some(word) = self.words.next() {
            bail!("{word:?} is out of place: join tests with `and` or `or`");
        }
        Ok(test)
    }

    /// Parses terms that are joined by `and` and `or`. As in tcpdump, the two bind equally, from the left.
    fn expression(&mut self) -> Result<Test> {
        let mut test = self.term()?;
        while let Some(word) = self.words.next_if(|word| matches!(*word, "and" | "&&" | "or" | "||")) {
            let pair = Box::new([test, self.term()?]);
            test = if matches!(word, "and" | "&&") { Test::And(pair) } else { Test::Or(pair) };
        }
        Ok(test)
    }

    fn term(&mut self) -> Result<Test> {
        if let Some(qualifier) = self.last_qualifier
            && (self.next_is::<PortRange>() || self.next_is::<Cidr>())
        {
            return self.qualified(qualifier);
        }

        Ok(match self.next("a test")? {
            "not" | "!" => Test::Not(self.term()?.into()),
            "(" => {
                let inner = self.expression()?;
                ensure!(self.words.next() == Some(")"), "a `)` is missing");
                inner
            }
            "udp" if matches!(self.words.peek(), Some(&("src" | "dst" | "port" | "portrange"))) => self.term()?,
            "udp" => Test::Any,
            "ip" => Test::Ipv4,
            "ip6" => Test::Not(Test::Ipv4.into()),
            "inbound" => Test::Direction(Direction::Inbound),
            "outbound" => Test::Direction(Direction::Outbound),
            "less" => Test::AtMost(self.value("a number of bytes")?),
            "greater" => Test::AtLeast(self.value("a number of bytes")?),
            "src" => self.one_sided(Side::Source)?,
            "dst" => self.one_sided(Side::Destination)?,
            kind => self.qualified(Qualifier { side: Side::Either, kind })?,
        })
    }

    /// Parses what follows `src` or `dst`, where `host` may be left out.
    fn one_sided(&mut self, side: Side) -> Result<Test> {
        let kind = if self.next_is::<IpAddr>() { "host" } else { self.next("an address, `net` or `port`")? };
        self.qualified(Qualifier { side, kind })
    }

    /// Parses the address or the port that follows a qualifier.
    fn qualified(&mut self, qualifier: Qualifier<'a>) -> Result<Test> {
        self.last_qualifier = Some(qualifier);
        let Qualifier { side, kind } = qualifier;
        Ok(match kind {
            "host" | "net" => Test::Net(side, self.value("an address or a range such as 198.51.100.0/24")?),
            "port" | "portrange" => Test::Ports(side, self.value("a port or a range such as 27000-27099")?),
            _ => bail!("{kind:?} is no test: use {TESTS}"),
        })
    }

    fn next_is<T: FromStr>(&mut self) -> bool {
        self.words.peek().is_some_and(|word| word.parse::<T>().is_ok())
    }

    fn value<T: FromStr>(&mut self, what: &str) -> Result<T> {
        let word = self.next(what)?;
        word.parse().map_err(|_| anyhow!("{word:?} is not {what}"))
    }

    fn next(&mut self, what: &str) -> Result<&'a str> {
        self.words.next().with_context(|| format!("it ends where it needs {what}"))
    }
}

#[cfg(test)]
mod tests {
    use net64_abi::packet::Flow;

    use super::*;

    fn packet(direction: Direction) -> Head {
        let flow = Flow::new("198.51.100.7:4000".parse().unwrap(), "192.0.2.1:7777".parse().unwrap());
        Head::of_payload(0, direction, flow, 58)
    }

    #[test]
    fn filters_mean_what_they_do_in_tcpdump() {
        for (text, inbound, outbound) in [
            ("", true, true),
            ("udp port 7777", true, true),
            ("dst port 1 or 7777", true, false),
            ("src ::1 or 192.0.2.1", false, true),
            ("src host 198.51.100.7", true, false),
            ("dst 198.51.100.7", false, true),
            ("src net 192.0.2.0/24 and dst portrange 3000-4000", false, true),
            ("net 2001:db8::/32 or ip6", false, false),
            ("!outbound&&ip", true, false),
            ("less 100 and greater 100", true, true),
            ("less 99 or greater 101", false, false),
            ("inbound or outbound and port 1", false, false),
            ("inbound or (outbound and port 1)", true, false),
        ] {
            let filter: Filter = text.parse().unwrap();
            assert_eq!(filter.matches(&packet(Direction::Inbound)), inbound, "{text}");
            assert_eq!(filter.matches(&packet(Direction::Outbound)), outbound, "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        let deep = "(".repeat(10_000);
        for (text, expected) in [
            ("tcp", "\"tcp\" is no test"),
            ("port", "ends where it needs a port"),
            ("host example.com", "is not an address"),
            ("(ip", "`)` is missing"),
            ("ip port 1", "\"port\" is out of place"),
            (&deep, "256 words"),
        ] {
            let error = format!("{:#}", text.parse::<Filter>().unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
