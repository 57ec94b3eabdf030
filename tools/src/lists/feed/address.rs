//! Telling addresses from the other words of a feed.

use std::net::IpAddr;

use net64_router::Cidr;

use super::complaint;

/// Returns whether a word is meant as an address or a range, even if it is mistyped. Dates, times and names are not.
pub(super) fn resembles_address(word: &str) -> bool {
    let count = |wanted: u8| word.bytes().filter(|&byte| byte == wanted).count();
    let is_made_of = |is_digit: fn(&u8) -> bool| word.bytes().all(|byte| is_digit(&byte) || b".:/-*[]".contains(&byte));

    let is_ipv4 = word.starts_with(|first: char| first.is_ascii_digit()) && count(b'.') >= 3;
    (is_ipv4 && is_made_of(u8::is_ascii_digit))
        || ((word.contains("::") || count(b':') >= 7) && is_made_of(u8::is_ascii_hexdigit))
}

/// Parses an address, a range with a prefix length, or a range such as `198.51.100.0-198.51.100.99`.
pub(super) fn parse_ranges(word: &str) -> Result<Vec<Cidr>, String> {
    match word.split_once('-') {
        Some((first, last)) if let Ok(ranges) = parse_span(first.trim(), last.trim()) => Ok(ranges),
        Some(_) if resembles_address(word) => Err(complaint(word, SPAN_ADVICE)),
        _ => word.parse().map(|range| vec![range]).map_err(|advice: String| complaint(word, advice)),
    }
}

const SPAN_ADVICE: &str = "give the first address and then the last, as in 198.51.100.0-198.51.100.99";

/// Returns the ranges from one address to another.
pub(super) fn parse_span(first: &str, last: &str) -> Result<Vec<Cidr>, String> {
    let ends = first.parse().ok().zip(last.parse().ok());
    let ranges = ends.map(|(first, last)| Cidr::spanning(first, last)).filter(|ranges| !ranges.is_empty());
    ranges.ok_or_else(|| complaint(&format!("{first}-{last}"), SPAN_ADVICE))
}

/// Returns the range that a bare address and a number would be, if that number were its prefix length.
pub(super) fn with_prefix_length(address: &str, number: &str) -> Option<Cidr> {
    address.parse::<IpAddr>().ok()?;
    format!("{address}/{}", number.parse::<u8>().ok()?).parse().ok()
}
