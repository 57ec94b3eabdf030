//! Files of ranges, in the forms in which blocklists and providers' address lists are published.
//!
//! `lines` reads plain lists, tables and saved ipsets, and `json` reads JSON. Neither knows any publisher's layout. They
//! find the addresses, which must all be in the same *field*: a column, a JSON key or an ipset. A ban on the wrong
//! addresses is worse than none, so whatever could mean two things is an error that names its line.

mod address;
mod cells;
mod json;
mod lines;
mod sizes;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use net64_router::Cidr;

use self::sizes::{Doubt, Sizes};
use super::annotation::Annotation;
use crate::gzip;

/// The most ranges in a file. The router's lists have room for some thousands more, so that bans can still be added.
const MAX_RANGES: usize = 500_000;

/// The largest file, once it is unpacked. That is over 130 bytes for each range.
const MAX_BYTES: usize = 64 << 20;

/// What a file lists.
#[derive(Debug, Default)]
pub struct Feed {
    pub entries: BTreeSet<(Cidr, Annotation)>,
    /// What the user should know about how the file was read.
    pub notes: Vec<String>,
}

/// Why a file cannot be used.
#[derive(Debug)]
struct Mistake {
    line: usize,
    reason: String,
}

/// Reads a file, or standard input if the path is `-`. If any `fields` are named, it reads only those.
pub fn read(path: &Path, fields: &[String]) -> Result<Feed> {
    let name = if path == "-" { "standard input".to_owned() } else { path.display().to_string() };
    let bytes = read_bytes(path).with_context(|| format!("cannot read {name}"))?;
    // The decoder follows a byte-order mark. Text in another encoding can only be in comments, and does no harm there.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!text.contains('\0'), "{name} is not text: unpack it, or save it as UTF-8");

    let mut feed = parse(&text, fields).map_err(|Mistake { line, reason }| anyhow!("{name}, line {line}: {reason}"))?;
    if feed.entries.is_empty() {
        ensure!(fields.is_empty(), "{name} has no address in the --field that was named");
        feed.notes.push(format!("{name} lists no address"));
    }
    Ok(feed)
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let input = if path == "-" { gzip::unpacked(io::stdin())? } else { gzip::unpacked(File::open(path)?)? };
    let mut bytes = Vec::new();
    input.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it has over {} MiB; a file can have {MAX_RANGES} ranges", MAX_BYTES >> 20);
    Ok(bytes)
}

fn parse(text: &str, fields: &[String]) -> Result<Feed, Mistake> {
    let mut collector =
        Collector { chosen_fields: fields, first_fields: [None, None], sizes: Sizes::default(), feed: Feed::default() };
    if json::is_json(text) {
        json::read(text, &mut collector)?;
        collector.check_sizes(|doubt| json::line_of(text, &doubt.address))?;
    } else {
        lines::read(text, &mut collector)?;
        collector.check_sizes(|doubt| doubt.line)?;
    }
    Ok(collector.feed)
}

/// Takes the ranges that are found, and checks that they come from one field.
struct Collector<'a> {
    /// The fields that the user has named.
    chosen_fields: &'a [String],
    /// The fields of the first IPv6 range and the first IPv4 range. Publishers often keep the families apart.
    first_fields: [Option<String>; 2],
    sizes: Sizes,
    feed: Feed,
}

impl Collector<'_> {
    fn has_choice(&self) -> bool {
        !self.chosen_fields.is_empty()
    }

    fn is_chosen(&self, name: &str) -> bool {
        self.chosen_fields.iter().any(|chosen| chosen.eq_ignore_ascii_case(name))
    }

    /// Returns whether ranges have been taken from this field.
    fn has_used(&self, field: &str) -> bool {
        self.first_fields.iter().flatten().any(|first| first == field)
    }

    /// Adds ranges from a field, which is named as `--field` would name it.
    fn add(&mut self, ranges: Vec<Cidr>, field: &str, annotation: Annotation) -> Result<(), String> {
        for range in ranges {
            let first = self.first_fields[usize::from(range.is_ipv4())].get_or_insert_with(|| field.to_owned());
            if first != field && self.chosen_fields.is_empty() {
                let [field, first] = [field, first].map(quoted);
                return Err(format!(
                    "this is ambiguous: {range} is in the field {field}, and earlier addresses are in {first}. Name each \
                     field to read with --field"
                ));
            }
            self.feed.entries.insert((range, annotation));
            if self.feed.entries.len() > MAX_RANGES {
                return Err(format!("a file can have {MAX_RANGES} ranges, and this has more"));
            }
        }
        Ok(())
    }

    /// Fails if the addresses that were read as single ones are likely to stand for ranges.
    fn check_sizes(&mut self, line_of: impl Fn(&Doubt) -> usize) -> Result<(), Mistake> {
        let ambiguous = |doubt: &Doubt, advice: String| {
            Err(Mistake {
                line: line_of(doubt),
                reason: complaint(&doubt.address, format!("this is ambiguous: {advice}")),
            })
        };
        if let Some(doubt @ Doubt { range, .. }) = self.sizes.likely_ends() {
            let advice = format!(
                "the file seems to give first and last addresses. Write {range} for that range, or read one field at a \
                 time if they are single addresses"
            );
            return ambiguous(doubt, advice);
        }

        let Some(doubt @ Doubt { address, range, .. }) = self.sizes.likely_size() else { return Ok(()) };
        if !self.has_choice() {
            let advice = format!(
                "a number beside it may be a prefix length or a count. If so, write {range}. If the file lists single \
                 addresses, name their field with --field"
            );
            return ambiguous(doubt, advice);
        }
        let line = line_of(doubt);
        self.feed
            .notes
            .push(format!("line {line}: {address} is read as one address and not as {range}, and so are the rest"));
        Ok(())
    }
}

/// Words what is wrong with a piece of a file.
fn complaint(text: &str, reason: impl Display) -> String {
    format!("{}: {reason}", quoted(text))
}

fn quoted(text: &str) -> String {
    format!("{:?}", crate::text::excerpt(text))
}
