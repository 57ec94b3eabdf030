//! Feeds with a record on each line: plain lists, tables with any usual delimiter, and what `ipset save` prints.

use std::collections::{BTreeMap, BTreeSet};

use net64_router::Cidr;

use super::address::{parse_ranges, parse_span, resembles_address, with_prefix_length};
use super::cells::{DELIMITERS, split_cells, split_comment};
use super::sizes::Record;
use super::{Collector, Mistake, complaint, quoted};
use crate::hosts;
use crate::lists::annotation::Annotation;

/// How many lines of titles and column headings may come before the first address.
const MAX_HEADINGS: usize = 5;

/// The longest line that is no comment.
const MAX_LINE_BYTES: usize = 16 << 10;

const NO_ADDRESS: &str = "give an address, or a range such as 198.51.100.0/24 or 2001:db8::/32";

pub(super) fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Mistake> {
    let mut reader = Reader {
        collector,
        headings: Vec::new(),
        has_records: false,
        has_semicolons: false,
        columns: BTreeSet::new(),
        commented: BTreeMap::new(),
    };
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
    /// Whether any heading or record so far has a semicolon.
    has_semicolons: bool,
    /// The columns that addresses are read from.
    columns: BTreeSet<usize>,
    /// The first line whose comment would have an address in a column, were it part of a row. The key is that column, and
    /// whether the line starts with a semicolon.
    commented: BTreeMap<(usize, bool), (usize, &'a str)>,
}

impl<'a> Reader<'a, '_> {
    fn read_line(&mut self, number: usize, line: &'a str) -> Result<(), String> {
        // Files that were joined can each have a byte-order mark.
        let line = line.trim_start_matches('\u{feff}');
        if self.is_comment(line) {
            self.note_comment(number, line, "");
            return Ok(());
        }
        let (record, comment) = split_comment(line)
            .ok_or_else(|| complaint(line, "a quote is not closed: close it, and keep each row on one line"))?;
        if !comment.is_empty() {
            self.note_comment(number, line, record);
        }

        let start = record.trim_start();
        if start
            .chars()
            .all(|character| character.is_whitespace() || DELIMITERS.contains(&character) || character == '"')
        {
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
        self.has_semicolons |= record.contains(';');
        if self.is_heading(&cells) {
            self.headings.push((number, record));
            return Ok(());
        }
        self.has_records = true;
        let columns = if self.collector.has_choice() {
            self.read_chosen(record, &cells, annotation)?
        } else {
            let (column, ranges) = find_ranges(record, &cells)?;
            check_what_follows(record, &cells[column..])?;
            // Only an address that was read as a single one leaves any doubt about its size.
            let is_single = matches!(ranges[..], [range] if first_word(cells[column]).parse() == Ok(range));
            self.collector.add(ranges, &(column + 1).to_string(), annotation)?;
            self.columns.insert(column);
            Vec::from_iter(is_single.then_some(column))
        };
        self.collector.sizes.count(number, &record_of(&cells, &columns), false);
        Ok(())
    }

    /// Returns whether a line starts with `;` or `//`, and is no row whose first cell is empty.
    fn is_comment(&self, line: &str) -> bool {
        let start = line.trim_start();
        let is_row = || {
            let cells = split_cells(line, true);
            self.chosen_columns(cells.len()).into_iter().any(|column| starts_with_address(cells[column]))
        };
        let may_be_row = self.has_semicolons && self.collector.has_choice() && line.len() <= MAX_LINE_BYTES;
        start.starts_with("//") || (start.starts_with(';') && !(may_be_row && is_row()))
    }

    /// Notes the columns in which a line has addresses after its `record`, because its comment may be the rest of a row.
    fn note_comment(&mut self, number: usize, line: &'a str, record: &str) {
        let is_disabled_entry = starts_with_address(line.trim_start().trim_start_matches(['#', '/']));
        if line.len() > MAX_LINE_BYTES || (record.trim().is_empty() && is_disabled_entry) {
            return;
        }
        let is_table = self.collector.has_choice();
        let cells = split_cells(line, is_table).into_iter().enumerate().skip(split_cells(record, is_table).len());
        for (column, _) in cells.filter(|(_, cell)| starts_with_address(cell)) {
            self.commented.entry((column, line.trim_start().starts_with(';'))).or_insert((number, line));
        }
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

    /// Returns which of the first `count` columns the user has named, by their numbers or by their headings.
    fn chosen_columns(&self, count: usize) -> Vec<usize> {
        let names = self.headings.last().map(|&(_, heading)| split_cells(heading, true)).unwrap_or_default();
        let is_chosen = |name: &str| self.collector.is_chosen(name);
        let is_named =
            |&column: &usize| is_chosen(&(column + 1).to_string()) || names.get(column).copied().is_some_and(is_chosen);
        (0..count).filter(is_named).collect()
    }

    /// Reads the columns that the user has named, and returns them.
    fn read_chosen(&mut self, record: &str, cells: &[&str], annotation: Annotation) -> Result<Vec<usize>, String> {
        let columns = self.chosen_columns(cells.len());
        if columns.is_empty() {
            return Err(complaint(record, "it has no column that --field names"));
        }
        for &column in columns.iter().filter(|&&column| !cells[column].is_empty()) {
            self.collector.add(ranges_of_cell(record, cells[column])?, &(column + 1).to_string(), annotation)?;
        }
        self.columns.extend(&columns);
        Ok(columns)
    }

    /// Fails if what was taken for a comment has an address where the rows have theirs.
    fn check_comments(&self) -> Result<(), Mistake> {
        let rows = self.commented.iter().filter(|&(&(column, after_semicolon), _)| {
            (self.columns.contains(&column) || !self.has_records) && (self.has_semicolons || !after_semicolon)
        });
        let Some(&(line, text)) = rows.map(|(_, row)| row).min() else { return Ok(()) };
        let advice = "this is ambiguous: it has an address in a comment, or is a row. Remove the comment, or put quotes \
                      around a cell that has a # and around an empty first cell";
        Err(Mistake { line, reason: complaint(text, advice) })
    }

    fn finish(self) -> Result<(), Mistake> {
        self.check_comments()?;
        for (line, heading) in self.headings {
            if !self.has_records {
                return Err(Mistake { line, reason: complaint(heading, NO_ADDRESS) });
            }
            self.collector.feed.notes.push(format!("line {line} is taken for a heading: {}", quoted(heading)));
        }
        Ok(())
    }
}

fn first_word(cell: &str) -> &str {
    cell.split_whitespace().next().unwrap_or_default()
}

fn starts_with_address(cell: &str) -> bool {
    resembles_address(first_word(cell).split(DELIMITERS).next().unwrap_or_default())
}

/// Returns the addresses that these `columns` start with, and the numbers of all cells.
fn record_of(cells: &[&str], columns: &[usize]) -> Record {
    let mut record = Record::default();
    for (column, cell) in cells.iter().enumerate() {
        let field = column.to_string();
        if columns.contains(&column) {
            record.note_address(&field, first_word(cell));
        }
        for word in cell.split_whitespace().take_while(|word| !word.starts_with("//")) {
            record.note_word(&field, word);
        }
    }
    record
}

/// Looks at the word after an address, which can change what the address means. `cells` start with the address's.
fn check_what_follows(record: &str, cells: &[&str]) -> Result<(), String> {
    let mut words = cells.iter().flat_map(|cell| cell.split_whitespace());
    let (address, next) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    if matches!(address, "0.0.0.0" | "127.0.0.1" | "::" | "::1") && next.contains('.') && hosts::is_name(next) {
        return Err(complaint(record, "this is a hosts file, which lists names and not their addresses"));
    }
    if next.starts_with('/') && !next.starts_with("//") {
        return Err(complaint(record, "write a range without spaces, as in 198.51.100.0/24"));
    }
    Ok(())
}

/// Returns the only column that starts with an address, and its ranges.
fn find_ranges(record: &str, cells: &[&str]) -> Result<(usize, Vec<Cidr>), String> {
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
