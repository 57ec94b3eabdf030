//! The findings, for people and as JSON.

use std::fmt;

use serde::Serialize;

use super::backend::Prediction;
use crate::text::inert;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// The finding is worth knowing. It may be as intended, or beyond help.
    Note,
    /// The finding costs speed or safety, and can be mended.
    Warning,
    /// The facts could not be read.
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub level: Level,
    pub text: String,
    /// A shell command that mends what was found, or else shows it.
    pub command: String,
}

/// Quotes `text` for a shell, if it needs that to be one word and nothing more.
pub fn shell_word(text: &str) -> String {
    if text.chars().all(|character| character.is_ascii_alphanumeric() || "_-.".contains(character)) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// What some findings are about.
#[derive(Clone, Copy)]
pub struct Topic(pub &'static str);

impl Topic {
    pub fn finding(self, level: Level, text: impl Into<String>, command: &str) -> Finding {
        Finding { topic: self.0, level, text: text.into(), command: command.to_owned() }
    }
}

/// All that the doctor found. The fields are those of `--json`.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The prediction for `net64 router` with the same `--iface`, or with none.
    #[serde(flatten)]
    pub prediction: Prediction,
    /// Whether there was an `--iface`.
    #[serde(skip)]
    pub named: bool,
    pub findings: Vec<Finding>,
    pub interfaces: Vec<InterfaceReport>,
}

#[derive(Debug, Serialize)]
pub struct InterfaceReport {
    pub name: String,
    #[serde(flatten)]
    pub prediction: Prediction,
    /// All the memory of a router on XDP, unless it would not fit.
    pub memory_bytes: Option<u64>,
    /// The frames' part of that.
    pub frame_memory_bytes: Option<u64>,
    pub findings: Vec<Finding>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let interfaces = self.interfaces.iter().map(|interface| (interface.name.as_str(), &interface.findings));
        for (title, findings) in [("This host", &self.findings)].into_iter().chain(interfaces) {
            writeln!(f, "{}", inert(title))?;
            for finding in findings {
                write!(f, "{finding}")?;
            }
            writeln!(f)?;
        }

        if !self.named {
            writeln!(f, "`net64 router` {}", self.prediction)?;
        }
        for InterfaceReport { name, prediction, .. } in &self.interfaces {
            writeln!(f, "`net64 router --iface {}` {prediction}", inert(&shell_word(name)))?;
        }
        Ok(())
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { topic, level, text, command } = self;
        let text = inert(text);
        let command = inert(command);
        let label = format!("{level:?}").to_lowercase();
        match level {
            Level::Ok => writeln!(f, "  {label:8} {topic:12} {text}  [{command}]"),
            _ => writeln!(f, "  {label:8} {topic:12} {text}\n{:24}$ {command}", ""),
        }
    }
}

impl fmt::Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "will get {}: {}.", self.backend, inert(&self.backend_reason))?;
        if self.backend_as_root != self.backend {
            write!(f, " As root it would get {}.", self.backend_as_root)?;
        }
        Ok(())
    }
}
