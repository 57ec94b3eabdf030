//! Feeds in JSON: one document, or one on each line.
//!
//! The field of a string is the keys that lead to it, joined by dots. The documents are walked and never built, so a file
//! takes no more memory than its ranges.

use std::{fmt, mem};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::address::{parse_ranges, resembles_address};
use super::sizes::Record;
use super::{Collector, Mistake, complaint};
use crate::lists::annotation::Annotation;

/// Returns a text from its first line that is neither empty nor a comment, and how many lines come before that.
fn without_leading_comments(text: &str) -> (&str, usize) {
    let is_skipped = |line: &&str| line.trim().is_empty() || line.trim_start().starts_with(['#', '/']);
    let (lines, bytes) = text
        .split_inclusive('\n')
        .take_while(is_skipped)
        .fold((0, 0), |(lines, bytes), line| (lines + 1, bytes + line.len()));
    (&text[bytes..], lines)
}

/// Returns whether a text starts as JSON does, and not as `[a title]` or `[2001:db8::1]`.
pub(super) fn is_json(text: &str) -> bool {
    let (text, _) = without_leading_comments(text);
    let mut marks = text.chars().filter(|character| !character.is_whitespace());
    matches!((marks.next(), marks.next()), (Some('{'), _) | (Some('['), Some('"' | '{' | '[' | ']')))
}

pub(super) fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Mistake> {
    let (text, skipped_lines) = without_leading_comments(text);

    // The first walk finds the fields that have addresses. The second refuses whatever else is in those.
    for _ in 0..2 {
        walk(text, collector).map_err(|error| {
            let position = format!(" at line {} column {}", error.line(), error.column());
            let reason = error.to_string().replace(&position, "");
            let reason = if error.is_data() { reason } else { format!("this is not whole JSON: {reason}") };
            Mistake { line: skipped_lines + error.line(), reason }
        })?;
    }

    let is_empty_array = text.chars().filter(|character| !character.is_whitespace()).eq("[]".chars());
    if collector.feed.entries.is_empty() && !collector.has_choice() && !is_empty_array {
        return Err(Mistake { line: skipped_lines + 1, reason: complaint(text.trim(), "this JSON has no address") });
    }
    Ok(())
}

/// Returns the number of the first line that has this string.
pub(super) fn line_of(text: &str, string: &str) -> usize {
    let string = format!("\"{string}\"");
    text.lines().position(|line| line.contains(&string)).unwrap_or(0) + 1
}

fn walk(text: &str, collector: &mut Collector<'_>) -> serde_json::Result<()> {
    let mut documents = serde_json::Deserializer::from_str(text);
    let mut walker = Walker { collector, field: String::new(), record: Record::default(), parent: Parent::None };
    while documents.end().is_err() {
        walker.deserialize(&mut documents)?;
    }
    Ok(())
}

struct Walker<'a, 'c> {
    collector: &'a mut Collector<'c>,
    field: String,
    /// The values that belong together: those of an array, or of an object and the objects directly in it.
    record: Record,
    parent: Parent,
}

/// What the current value is in.
#[derive(Clone, Copy, PartialEq)]
enum Parent {
    None,
    Array,
    Object,
}

impl Walker<'_, '_> {
    /// Returns whether the user has left the fields open, or has named this one or any key on the way to it.
    fn is_wanted(&self) -> bool {
        let is_chosen = |name| self.collector.is_chosen(name);
        !self.collector.has_choice() || is_chosen(&self.field) || self.field.split('.').any(is_chosen)
    }

    fn read_string(&mut self, text: &str) -> Result<(), String> {
        let text = text.trim();
        let is_address = text.split_whitespace().next().is_some_and(resembles_address);
        if !text.is_empty() && (is_address || self.collector.has_used(&self.field)) && self.is_wanted() {
            self.collector.add(parse_ranges(text)?, &self.field, Annotation::default())?;
            self.record.note_address(&self.field, text);
        } else {
            self.record.note_word(&self.field, text);
        }
        Ok(())
    }

    /// Runs `read` on the values of an array or an object.
    fn inside<T>(&mut self, parent: Parent, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer = mem::replace(&mut self.parent, parent);
        let outcome = read(self);
        self.parent = outer;
        outcome
    }

    /// Runs `read` on values that are a record of their own.
    fn in_record<T>(&mut self, is_row: bool, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer = mem::take(&mut self.record);
        let outcome = read(self);
        // The parser does not tell its line, so `line_of` finds it when it is needed.
        self.collector.sizes.count(0, &mem::replace(&mut self.record, outer), is_row);
        outcome
    }

    fn read_entries<'de, A: MapAccess<'de>>(&mut self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            // Some feeds have each address as a key, with what they know of it as the value.
            if resembles_address(&key) {
                self.in_record(false, |walker| {
                    walker.under("keys", |walker| walker.read_string(&key)).map_err(de::Error::custom)?;
                    walker.under("values", |walker| entries.next_value_seed(walker))
                })?;
            } else {
                self.under(&key, |walker| entries.next_value_seed(walker))?;
            }
        }
        Ok(())
    }

    /// Runs `read` with `key` added to the field.
    fn under<T>(&mut self, key: &str, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer_len = self.field.len();
        if outer_len > 0 {
            self.field.push('.');
        }
        self.field += &crate::text::excerpt(key);
        let outcome = read(self);
        self.field.truncate(outer_len);
        outcome
    }
}

impl<'de> DeserializeSeed<'de> for &mut Walker<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Walker<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.read_string(text).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let read = |walker: &mut Walker<'_, '_>| {
            while items.next_element_seed(&mut *walker)?.is_some() {}
            Ok(())
        };
        self.in_record(self.parent == Parent::Array, |walker| walker.inside(Parent::Array, read))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<(), A::Error> {
        let read = |walker: &mut Walker<'_, '_>| walker.inside(Parent::Object, |walker| walker.read_entries(entries));
        if self.parent == Parent::Object { read(self) } else { self.in_record(false, read) }
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.record.note_number(&self.field, number);
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        // Some exporters write 24 as 24.0.
        if number.fract() == 0.0 {
            self.record.note_number(&self.field, number as u64);
        }
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
