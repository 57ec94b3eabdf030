//! Host names, wherever a command takes an address.
//!
//! A name is looked up once, when its flag is read.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use net64_router::Cidr;

/// Returns whether a text has the form of a host's name. A mistyped address such as `10.1` has not, although the C
/// library would make an address of it.
pub fn is_name(text: &str) -> bool {
    let labels = || text.strip_suffix('.').unwrap_or(text).split('.');
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_number = |label: &str| {
        label.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') || label.to_lowercase().starts_with("0x")
    };
    text.len() < 255 && labels().all(is_label) && !labels().next_back().is_some_and(is_number)
}

/// Returns the addresses of a host, of which there is at least one. Those of IPv4 come first.
pub fn look_up(name: &str) -> Result<Vec<IpAddr>, String> {
    let found = (name, 0).to_socket_addrs().map_err(|error| format!("cannot find the host {name:?}: {error}"))?;
    let mut addresses: Vec<_> = found.map(|address| address.ip().to_canonical()).collect();
    addresses.sort();
    addresses.dedup();
    if addresses.is_empty() { Err(format!("the host {name:?} has no address")) } else { Ok(addresses) }
}

/// Parses `ADDR:PORT` or `NAME:PORT`, and gives every address that it stands for. `example` is shown in an error.
pub fn parse_endpoints(text: &str, example: &str) -> Result<Vec<SocketAddr>, String> {
    if let Ok(endpoint) = text.parse() {
        return Ok(vec![endpoint]);
    }
    match text.split_once(':').map(|(name, port)| (name, port.parse::<u16>())) {
        Some((name, Ok(port))) if is_name(name) => Ok(look_up(name)?.into_iter().map(|ip| (ip, port).into()).collect()),
        _ => Err(format!("give an IP address or a host name, and a port, such as {example}")),
    }
}

/// Parses `ADDR:PORT` or `NAME:PORT`. Of a name's addresses it takes an IPv4 one, which a server more likely listens on.
pub fn parse_endpoint(text: &str, example: &str) -> Result<SocketAddr, String> {
    Ok(parse_endpoints(text, example)?[0])
}

/// A range as it was written, or all of a host's addresses.
#[derive(Clone)]
pub struct Ranges(pub Vec<Cidr>);

impl std::str::FromStr for Ranges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(range) => Ok(Self(vec![range])),
            Err(advice) if is_name(text) => {
                let addresses = look_up(text).map_err(|error| format!("{error}; {advice}"))?;
                Ok(Self(addresses.into_iter().map(Cidr::from).collect()))
            }
            Err(advice) => Err(advice),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_address_is_not_looked_up() {
        for text in ["localhost", "game-1.example.org.", "1.example", "a_b"] {
            assert!(is_name(text), "{text}");
        }
        for text in ["", "10.1", "7777", "1.2.3.400", "0x7f000001", "1.2.3.4-9", "::1", "a..b", "a b", "10.0.0.0/8"] {
            assert!(!is_name(text), "{text}");
        }
    }
}
