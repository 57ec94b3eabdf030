//! The comment by which a printed list gives an entry's terms, so that `--file` can read them back.
//!
//! It is `# metered`, or such as `# net64: metered port=7777 until=2030-01-01T00:00:00Z`. Feeds have comments of their
//! own about ports and times, so those count only after `net64:`.

use std::fmt;
use std::num::NonZeroU16;
use std::time::{Duration, UNIX_EPOCH};

use net64_router::Listing;
use net64_router::list_changes::Terms;

/// The last second that RFC 3339 can write, at the end of the year 9999.
pub const LAST_SECOND: u64 = 253_402_300_799;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Annotation {
    is_metered: bool,
    port: Option<NonZeroU16>,
    until: Option<u64>,
}

impl Annotation {
    pub fn of(Terms { listing, port, until }: Terms) -> Self {
        Self { is_metered: listing == Listing::AllowMetered, port, until }
    }

    /// Reads what follows a `#`. Any other comment says nothing.
    pub fn parse(comment: &str) -> Result<Self, String> {
        let words = match comment.trim() {
            word @ "metered" => word,
            comment => comment.strip_prefix("net64:").unwrap_or_default(),
        };
        let mut annotation = Self::default();
        for word in words.split_whitespace() {
            match word.split_once('=') {
                None if word == "metered" => annotation.is_metered = true,
                Some(("port", port)) if let Ok(port) = port.parse() => annotation.port = Some(port),
                Some(("until", time)) if let Ok(time) = humantime::parse_rfc3339(time) => {
                    annotation.until = Some(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
                }
                _ => return Err("after `net64:`, give metered, port=7777 or until=2030-01-01T00:00:00Z".to_owned()),
            }
        }
        Ok(annotation)
    }

    /// Returns the terms of an entry, with those of the command for whatever the annotation leaves open.
    pub fn over(self, command: Terms) -> Terms {
        let is_metered = self.is_metered && command.listing == Listing::Allow;
        Terms {
            listing: if is_metered { Listing::AllowMetered } else { command.listing },
            port: self.port.or(command.port),
            until: self.until.or(command.until),
        }
    }
}

/// Writes what follows the range on its line, which for most entries is nothing.
impl fmt::Display for Annotation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.port.is_some() || self.until.is_some() {
            f.write_str(" # net64:")?;
        } else if self.is_metered {
            f.write_str(" #")?;
        }
        if self.is_metered {
            f.write_str(" metered")?;
        }
        if let Some(port) = self.port {
            write!(f, " port={port}")?;
        }
        if let Some(until) = self.until {
            let time = UNIX_EPOCH + Duration::from_secs(until.min(LAST_SECOND));
            write!(f, " until={}", humantime::format_rfc3339_seconds(time))?;
        }
        Ok(())
    }
}
