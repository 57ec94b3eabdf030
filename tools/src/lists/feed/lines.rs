//! Feeds with a record on each line: plain lists, tables with any usual delimiter, and what `ipset save` prints.

use net64_router::Cidr;

use super::address::{parse_ranges, parse_span, resembles_address, with_prefix_length};
use super::{Collector, Mistake, complaint, quoted};
use crate::hosts;
use crate::lists::annotation::Annotation;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// How many lines of titles and column headings may come before the first address.
const MAX_HEADINGS: usize = 5;

/// The longest line that is no comment.
const MAX_LINE_BYTES: usize = 16 << 10;

const NO_ADDRESS: &str = "give an address, or a range such as 198.51.100.0/24 or 2001:db8::/32";

pub(super) fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Mistake> {
    let mut reader = Reader { collector, headings: Vec::new(), has_records: false, lengths: PrefixLengths::Possible };
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines) {
        reader.read_line(number, line).map_err(|reason| Mistake { line: number, reason })?;
    }
    reader.finish()
}

struct Reader<'a, 'c> {
    collector: &'a mut Collector<'c>,
    /// The lines that were taken for titles and headings, with their numbers.
    headings: Vec<(usize, &'a str)>,
    has_records: bool,
    lengths: PrefixLengths,
}

/// Whether the number after each address may be its prefix length, as in `198.51.100.0,24`. It is more often a score,
/// and then it does not fit every address.
enum PrefixLengths {
    Possible,
    /// All fit so far, and this is the first line whose meaning depends on it.
    Likely(Mistake),
    RuledOut,
}

impl<'a> Reader<'a, '_> {
    fn read_line(&mut self, number: usize, line: &'a str) -> Result<(), String> {
        let (record, comment) = line.split_once('#').unwrap_or((line, ""));
        // Files that were joined can each have a byte-order mark.
        let record = record.trim_start_matches('\u{feff}');
        let start = record.trim_start();
        let is_blank =
            |character: char| character.is_whitespace() || DELIMITERS.contains(&character) || character == '"';
        if start.starts_with(';') || start.starts_with("//") || start.chars().all(is_blank) {
            return Ok(());
        }
        if record.len() > MAX_LINE_BYTES {
            return Err(complaint(record, "give each range a line of its own"));
        }

        let annotation = Annotation::parse(comment)?;
        if let Some(rest) = start.strip_prefix("add ") {
            return self.read_ipset_entry(rest);
        }
        if start.starts_with("create ") && start.contains(':') {
            return Ok(());
        }

        let cells = split_cells(record, self.collector.has_choice());
        if self.is_heading(&cells) {
            self.headings.push((number, record));
            return Ok(());
        }
        self.has_records = true;
        if self.collector.has_choice() {
            return self.read_chosen(record, &cells, annotation);
        }

        let (column, ranges) = find_ranges(record, &cells)?;
        self.check_what_follows(number, record, &cells[column..])?;
        self.collector.add(ranges, &(column + 1).to_string(), annotation)
    }

    /// Reads what follows `add` in a line of `ipset save`.
    fn read_ipset_entry(&mut self, line: &str) -> Result<(), String> {
        let mut words = line.split_whitespace();
        let (set, entry) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        self.has_records = true;
        if self.collector.has_choice() && !self.collector.is_chosen(set) {
            return Ok(());
        }
        if words.take_while(|&word| word != "comment").any(|word| word == "nomatch") {
            return Err(complaint(
                entry,
                "`nomatch` makes it an exception: remove the line, and put it on the other list",
            ));
        }
        self.collector.add(parse_ranges(entry)?, set, Annotation::default())
    }

    /// Returns whether a line is a title or names the columns. One that may be a mistyped address or a host is neither.
    fn is_heading(&self, cells: &[&str]) -> bool {
        if self.has_records || self.headings.len() == MAX_HEADINGS {
            return false;
        }
        let words = || cells.iter().flat_map(|cell| cell.split_whitespace());
        let may_be_address = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_digit())
                || word.trim_end_matches(['.', ':']).contains(['.', ':'])
        };
        let has_address = |word: &str| word.split(['"', '\'', '=', '<', '>', '(', ')']).any(resembles_address);
        !words().any(has_address) && !words().next().is_some_and(may_be_address)
    }

    /// Reads the columns that the user has named, by their numbers or by their headings.
    fn read_chosen(&mut self, record: &str, cells: &[&str], annotation: Annotation) -> Result<(), String> {
        let names = self.headings.last().map(|&(_, heading)| split_cells(heading, true)).unwrap_or_default();
        let mut has_column = false;
        for (column, cell) in cells.iter().enumerate() {
            let number = (column + 1).to_string();
            if self.collector.is_chosen(&number) || names.get(column).is_some_and(|name| self.collector.is_chosen(name))
            {
                has_column = true;
                if !cell.is_empty() {
                    self.collector.add(ranges_of_cell(record, cell)?, &number, annotation)?;
                }
            }
        }
        if has_column { Ok(()) } else { Err(complaint(record, "it has no column that --field names")) }
    }

    /// Looks at the word after an address, which can change what the address means. `cells` start with the address's.
    fn check_what_follows(&mut self, number: usize, record: &str, cells: &[&str]) -> Result<(), String> {
        let mut words = cells.iter().flat_map(|cell| cell.split_whitespace());
        let (address, next) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        if matches!(address, "0.0.0.0" | "127.0.0.1" | "::" | "::1") && next.contains('.') && hosts::is_name(next) {
            return Err(complaint(record, "this is a hosts file, which lists names and not their addresses"));
        }
        if next.starts_with('/') && !next.starts_with("//") {
            return Err(complaint(record, "write a range without spaces, as in 198.51.100.0/24"));
        }

        if matches!(self.lengths, PrefixLengths::RuledOut) {
            return Ok(());
        }
        match with_prefix_length(address, next) {
            None => self.lengths = PrefixLengths::RuledOut,
            Some(range) if matches!(self.lengths, PrefixLengths::Possible) && Ok(range) != address.parse() => {
                let advice =
                    format!("this is ambiguous: write {range} for that range, or name the column with --field");
                self.lengths = PrefixLengths::Likely(Mistake { line: number, reason: complaint(record, advice) });
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn finish(self) -> Result<(), Mistake> {
        if let PrefixLengths::Likely(mistake) = self.lengths {
            return Err(mistake);
        }
        for (line, heading) in self.headings {
            if !self.has_records {
                return Err(Mistake { line, reason: complaint(heading, NO_ADDRESS) });
            }
            self.collector.feed.notes.push(format!("line {line} is taken for a heading: {}", quoted(heading)));
        }
        Ok(())
    }
}

/// Splits a record at the delimiters that are not in quotes. A record that has none is one cell, unless `at_spaces`.
fn split_cells(record: &str, at_spaces: bool) -> Vec<&str> {
    if at_spaces && !record.contains(DELIMITERS) {
        return record.split_whitespace().collect();
    }
    let mut is_quoted = false;
    let cells = record.trim_start().split(|character| {
        is_quoted ^= character == '"';
        !is_quoted && DELIMITERS.contains(&character)
    });
    cells.map(|cell| cell.trim().trim_matches(['"', '\'']).trim()).collect()
}

/// Returns the only column that starts with an address, and its ranges.
fn find_ranges(record: &str, cells: &[&str]) -> Result<(usize, Vec<Cidr>), String> {
    let starts_with_address = |cell: &str| cell.split_whitespace().next().is_some_and(resembles_address);
    let mut columns = (0..cells.len()).filter(|&column| starts_with_address(cells[column]));
    match (columns.next(), columns.next()) {
        (Some(column), None) => Ok((column, ranges_of_cell(record, cells[column])?)),
        (Some(column), Some(_)) => match cells[column..] {
            // The first address, the last and the prefix length all say the same.
            [first, last, length, ..]
                if let Some(range) = with_prefix_length(first, length)
                    && parse_span(first, last).is_ok_and(|ranges| ranges == [range]) =>
            {
                Ok((column, vec![range]))
            }
            _ => Err(several_addresses(record)),
        },
        (None, _) if record.split([' ', '\t', ',', ';']).any(resembles_address) => {
            Err(complaint(record, "this is ambiguous: put the address first, or name its column with --field"))
        }
        (None, _) => Err(complaint(record.trim(), NO_ADDRESS)),
    }
}

/// Returns the ranges that a cell starts with. The rest of it is a remark.
fn ranges_of_cell(record: &str, cell: &str) -> Result<Vec<Cidr>, String> {
    let (address, rest) = cell.split_once(char::is_whitespace).unwrap_or((cell, ""));
    let after_dash = rest.trim_start().strip_prefix(['-', '–']).and_then(|rest| rest.split_whitespace().next());
    if let Some(last) = after_dash.filter(|last| resembles_address(last) || last.parse::<u8>().is_ok()) {
        return parse_span(address, last);
    }

    let remark = rest.split("//").next().unwrap_or_default();
    if remark.split_whitespace().any(resembles_address) {
        return Err(several_addresses(record));
    }
    parse_ranges(address)
}

fn several_addresses(record: &str) -> String {
    let advice = "this is ambiguous, because it has several addresses. Write a range as FIRST-LAST or with a prefix length, \
                  give each address a line, or name the columns to read with --field";
    complaint(record.trim(), advice)
}
