//! Notices a feed that gives the size of each range apart from its address.
//!
//! `198.51.100.0,24` can be a range and its prefix length, or one address and its score. One record cannot tell, but the
//! whole file can: a size fits nearly every address, and a score fits few. So each record votes on each of its other
//! fields. The same goes for two addresses in a record, which can be the first and the last of a range.

use std::collections::BTreeMap;
use std::net::IpAddr;

use net64_router::Cidr;

use super::address::with_prefix_length;

/// The most addresses, and the most numbers, that are looked at in one record.
const MAX_VALUES: usize = 256;

/// The most fields that are voted on.
const MAX_FIELDS: usize = 4096;

/// Two unrelated addresses are in order half of the time, so a first and a last must be so this many times as often as not.
const ORDER_ODDS: usize = 4;

/// The addresses without a prefix length, and the numbers, of one line or one JSON object.
#[derive(Default)]
pub(super) struct Record {
    addresses: Vec<Address>,
    numbers: Vec<Number>,
}

struct Address {
    field: String,
    text: String,
    ip: IpAddr,
}

struct Number {
    field: String,
    value: u64,
    /// The index of the address before the number, or else of the first.
    address: usize,
}

impl Record {
    /// Notes a text that ranges were read from, if it is one address alone.
    pub(super) fn note_address(&mut self, field: &str, text: &str) {
        if let Ok(ip) = text.parse()
            && self.addresses.len() < MAX_VALUES
        {
            self.addresses.push(Address { field: field.to_owned(), text: text.to_owned(), ip });
        }
    }

    /// Notes a word, if it is a number.
    pub(super) fn note_word(&mut self, field: &str, word: &str) {
        if let Ok(value) = word.trim_start_matches('/').parse() {
            self.note_number(field, value);
        }
    }

    pub(super) fn note_number(&mut self, field: &str, value: u64) {
        if self.numbers.len() < MAX_VALUES {
            let address = self.addresses.len().saturating_sub(1);
            self.numbers.push(Number { field: field.to_owned(), value, address });
        }
    }
}

/// The first record that a field would give another meaning.
pub(super) struct Doubt {
    pub(super) line: usize,
    /// The record's address, as it was written.
    pub(super) address: String,
    /// The other meaning, as it would be written without doubt.
    pub(super) range: String,
}

#[derive(Default)]
struct Votes {
    fitting: usize,
    others: usize,
    first: Option<Doubt>,
}

impl Votes {
    /// Counts a record, with the range that it would mean if it fits.
    fn count(&mut self, line: usize, address: &Address, range: Option<String>) {
        let Some(range) = range else {
            self.others += 1;
            return;
        };
        self.fitting += 1;
        self.first.get_or_insert_with(|| Doubt { line, address: address.text.clone(), range });
    }
}

/// The votes on each field, or pair of fields.
struct Poll<K>(BTreeMap<K, Votes>);

impl<K> Default for Poll<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Poll<K> {
    fn count(&mut self, key: K, line: usize, address: &Address, range: Option<String>) {
        if self.0.len() < MAX_FIELDS || self.0.contains_key(&key) {
            self.0.entry(key).or_default().count(line, address, range);
        }
    }

    /// Returns the first record of a field that fits more than `odds` times as often as not.
    fn doubt(&self, odds: usize) -> Option<&Doubt> {
        let likely = self.0.values().filter(|votes| votes.fitting > odds * votes.others);
        likely.filter_map(|votes| votes.first.as_ref()).min_by_key(|doubt| doubt.line)
    }
}

/// What the records of a file say about their fields.
#[derive(Default)]
pub(super) struct Sizes {
    /// By a field, and by a number's place among those that the field has for one address.
    numbers: Poll<(String, usize)>,
    pairs: Poll<(String, String)>,
}

impl Sizes {
    /// Counts a record's votes. Two addresses of one field are a pair only if the record `is_row` of a table in JSON.
    pub(super) fn count(&mut self, line: usize, Record { addresses, numbers }: &Record, is_row: bool) {
        let mut places = BTreeMap::<_, usize>::new();
        for Number { field, value, address: index } in numbers {
            let Some(address) = addresses.get(*index) else { break };
            let place = places.entry((index, field)).or_default();
            *place += 1;
            let ranges = with_size(address.ip, *value);
            // A size of one address says nothing, because it means the same either way.
            if ranges.as_deref() != Some(&[Cidr::from(address.ip)]) {
                let range = ranges.map(|ranges| Vec::from_iter(ranges.iter().map(Cidr::to_string)).join(" and "));
                self.numbers.count((field.clone(), *place), line, address, range);
            }
        }

        for (a, b) in addresses.iter().zip(addresses.iter().skip(1)) {
            let is_pair = a.field != b.field || (is_row && addresses.len() == 2);
            if is_pair && a.ip.is_ipv4() == b.ip.is_ipv4() && a.ip != b.ip {
                let fits = a.ip < b.ip || Cidr::spanning(b.ip, a.ip).len() == 1;
                let range = fits.then(|| format!("{}-{}", a.ip.min(b.ip), a.ip.max(b.ip)));
                self.pairs.count((a.field.clone(), b.field.clone()), line, a, range);
            }
        }
    }

    /// Returns a record of a field whose numbers are likely to be prefix lengths or counts of addresses.
    pub(super) fn likely_size(&self) -> Option<&Doubt> {
        self.numbers.doubt(1)
    }

    /// Returns a record of two fields that are likely to have first and last addresses.
    pub(super) fn likely_ends(&self) -> Option<&Doubt> {
        self.pairs.doubt(ORDER_ODDS)
    }
}

/// Returns the ranges that start at `ip`, if `size` fits it as a prefix length or as a count of addresses.
fn with_size(ip: IpAddr, size: u64) -> Option<Vec<Cidr>> {
    let with_length = |length: u64| Some(vec![with_prefix_length(&ip.to_string(), &length.to_string())?]);
    if let Some(range) = with_length(size) {
        return Some(range);
    }
    if size.is_power_of_two() {
        let bits: u32 = if ip.is_ipv4() { 32 } else { 128 };
        return with_length(bits.checked_sub(size.ilog2())?.into());
    }

    // Registries also hand out runs of whole /24s.
    let IpAddr::V4(first) = ip else { return None };
    let last = first.to_bits().checked_add(u32::try_from(size).ok()?.checked_sub(1)?)?;
    let is_aligned = size.is_multiple_of(256) && first.to_bits().is_multiple_of(256);
    is_aligned.then(|| Cidr::spanning(ip, IpAddr::V4(last.into())))
}
