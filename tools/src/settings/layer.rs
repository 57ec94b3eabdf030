//! The settings of one source, as texts that remember where they were given.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::num::ParseIntError;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::anyhow;
use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

use super::{Flags, TABLES, parser};

/// Where a setting was given.
#[derive(Clone)]
pub enum Origin {
    Flag,
    Variable(String),
    Line(Arc<Path>, usize),
}

impl Origin {
    /// Returns the start of a message about a setting from here.
    pub fn prefix(&self) -> String {
        match self {
            Self::Flag => String::new(),
            Self::Variable(name) => format!("{name}: "),
            Self::Line(path, number) => format!("{}, line {number}: ", path.display()),
        }
    }
}

/// One value of a setting, as it would follow its flag.
#[derive(Clone)]
struct Value {
    text: OsString,
    origin: Origin,
}

/// The values that were given for each setting, by the name of its flag.
#[derive(Clone, Default)]
pub struct Layer(BTreeMap<String, Vec<Value>>);

impl Layer {
    pub(super) fn of_flags(matches: &ArgMatches) -> Self {
        let mut layer = Self::default();
        for flag in parser::<Flags>().get_arguments() {
            let id = flag.get_id().as_str();
            if matches.value_source(id) == Some(ValueSource::CommandLine) {
                let values = matches.get_raw(id).into_iter().flatten().map(OsStr::to_owned);
                layer.set(flag.get_long().unwrap_or(id), values);
            }
        }
        layer
    }

    pub(super) fn set(&mut self, name: &str, values: impl Iterator<Item = OsString>) {
        self.0.insert(name.to_owned(), values.map(|text| Value { text, origin: Origin::Flag }).collect());
    }

    pub(super) fn push(&mut self, name: &str, value: OsString, origin: Origin) {
        self.0.entry(name.to_owned()).or_default().push(Value { text: value, origin });
    }

    /// Merges `upper` over this layer. Each of its settings replaces ours, and a list is replaced whole. Only the
    /// values of the [`TABLES`] add up.
    pub(super) fn under(mut self, mut upper: Self) -> Self {
        for name in TABLES {
            for Value { text, origin } in upper.0.remove(name).into_iter().flatten() {
                self.push(name, text, origin);
            }
        }
        self.0.extend(upper.0);
        self
    }

    /// Returns the settings as command-line arguments.
    pub(super) fn arguments(&self) -> impl Iterator<Item = OsString> {
        self.arguments_without(&[])
    }

    /// Returns the settings as command-line arguments, and leaves out some.
    pub(super) fn arguments_without(&self, names: &[&str]) -> impl Iterator<Item = OsString> {
        let settings = self.0.iter().filter(|(name, _)| !names.contains(&name.as_str()));
        settings.flat_map(|(name, values)| values.iter().map(move |value| argument(name, &value.text)))
    }

    /// Parses the values of a list setting, each of which may have several with commas between them.
    pub(super) fn parse_list<T: FromStr<Err = String>>(&self, name: &str) -> anyhow::Result<Vec<T>> {
        let mut items = Vec::new();
        for Value { text, origin } in self.0.get(name).into_iter().flatten() {
            for item in text.to_string_lossy().split(',') {
                items.push(item.parse().map_err(|reason| anyhow!("{}`{name}`: {reason}", origin.prefix()))?);
            }
        }
        Ok(items)
    }

    pub(super) fn origin(&self, name: &str, index: usize) -> &Origin {
        self.0.get(name).and_then(|values| values.get(index)).map_or(&Origin::Flag, |value| &value.origin)
    }

    /// Returns the values of a setting, of which there are none unless it was given.
    pub fn values(&self, name: &str) -> Vec<&OsStr> {
        self.0.get(name).into_iter().flatten().map(|value| value.text.as_os_str()).collect()
    }

    /// Returns the names of the variables that gave any of the settings.
    pub fn variables(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for values in self.0.values() {
            if let Some(Value { origin: Origin::Variable(name), .. }) = values.last() {
                names.push(name.as_str());
            }
        }
        names
    }
}

pub(super) fn argument(name: &str, value: &OsStr) -> OsString {
    [format!("--{name}=").as_ref(), value].into_iter().collect()
}

/// Checks one value at a time, so that a mistake can be blamed on its source.
pub(super) struct Validator(Command);

impl Validator {
    pub(super) fn new() -> Self {
        Self(parser::<Flags>())
    }

    pub(super) fn flag(&self, name: &str) -> Option<&Arg> {
        self.0.get_arguments().find(|flag| flag.get_long() == Some(name))
    }

    pub(super) fn is_list(&self, name: &str) -> bool {
        self.flag(name).is_some_and(|flag| matches!(flag.get_action(), ArgAction::Append))
    }

    pub(super) fn is_switch(&self, name: &str) -> bool {
        self.flag(name).is_some_and(Arg::is_require_equals_set)
    }

    /// Checks one value of a setting. The error is a sentence that says what to give instead.
    pub(super) fn check(&mut self, name: &str, value: &OsStr) -> Result<(), String> {
        let Err(error) = self.0.try_get_matches_from_mut([argument(name, value)]) else { return Ok(()) };
        let advice = if self.is_switch(name) {
            "give true or false".to_owned()
        } else if let Some(near) = error.get(ContextKind::SuggestedValue) {
            format!("did you mean \"{near}\"?")
        } else if let Some(all) = error.get(ContextKind::ValidValue) {
            format!("give one of {all}")
        } else {
            match error.source() {
                Some(cause) if cause.is::<ParseIntError>() => "give a whole number, with no unit".to_owned(),
                Some(cause) => cause.to_string(),
                None => error.kind().to_string(),
            }
        };
        Err(format!("`{name}` cannot be {:?}: {advice}", crate::text::excerpt(&value.to_string_lossy())))
    }
}
