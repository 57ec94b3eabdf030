//! Changes to the deny and allow lists, as operators ask for them and as the list file records them.
//!
//! The names of the fields of [`Group`] and [`Change`] are part of that file's format.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::admin::Request;
use crate::config::{Cidr, Listing};

/// How long a client waits for a router to change or to send the longest lists.
const LIST_TIMEOUT: Duration = Duration::from_secs(120);

/// How often a client asks again while the router is being taken over.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// What is said of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Terms {
    /// The list that the range is on.
    pub listing: Listing,
    /// The only served port that the entry is for. Without one, it is for every port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<NonZeroU16>,
    /// When the entry expires, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<u64>,
}

impl Terms {
    /// Returns the terms of an entry that is for every port, and never expires.
    pub fn permanent(listing: Listing) -> Self {
        Self { listing, port: None, until: None }
    }
}

/// Ranges that have the same terms.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Group {
    pub terms: Terms,
    pub ranges: Vec<Cidr>,
}

impl Group {
    /// Gathers entries into groups, of which those that never expire come first.
    pub fn gather(entries: impl IntoIterator<Item = (Cidr, Terms)>) -> Vec<Self> {
        let mut by_terms = BTreeMap::<_, Vec<Cidr>>::new();
        for (range, terms) in entries {
            by_terms.entry((terms.until, terms)).or_default().push(range);
        }
        by_terms.into_iter().map(|((_, terms), ranges)| Self { terms, ranges }).collect()
    }

    /// Returns each entry of some groups.
    pub fn entries(groups: &[Self]) -> impl Iterator<Item = (Cidr, Terms)> {
        groups.iter().flat_map(|group| group.ranges.iter().map(|&range| (range, group.terms)))
    }
}

/// One change, which is made whole or not at all.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    /// Puts ranges on their lists.
    Add(Vec<Group>),
    /// Takes ranges off their lists, whenever they would have expired.
    Remove(Vec<Group>),
}

impl Change {
    /// Returns the groups that are added or removed.
    pub fn groups(&self) -> &[Group] {
        let (Self::Add(groups) | Self::Remove(groups)) = self;
        groups
    }

    /// Returns how many entries are added or removed.
    pub(crate) fn entry_count(&self) -> usize {
        self.groups().iter().map(|group| group.ranges.len()).sum()
    }
}

/// An operator's request for a change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeRequest {
    /// What to change.
    pub change: Change,
    /// The ranges that the operator has named, which get their terms whatever they had. The others come from a file or a
    /// kick. They are not denied if they are on the allow list, and do not shorten an entry that they have.
    pub named: BTreeSet<Cidr>,
    /// Whether to make the change even if it cannot be saved.
    pub force: bool,
}

/// What came of a change that was made.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Changed {
    /// The ranges that were left out because they are on the allow list.
    pub kept_allowed: Vec<Cidr>,
    /// The ranges that were allowed for good, and whose temporary bans still run.
    #[serde(default)]
    pub kept_banned: Vec<Cidr>,
    /// The ranges that were denied on every port, each with a port for which an entry of its own still allows it.
    pub still_allowed: Vec<(Cidr, NonZeroU16)>,
    /// The ranges that were removed, and that the settings will list again.
    pub in_settings: Vec<Cidr>,
    /// Why the change was not saved, if it was forced.
    pub not_saved: Option<String>,
}

impl ChangeRequest {
    /// Asks the router at `control`, or else the one that a node would find. If that router is being taken over, this
    /// waits, and asks the new one.
    pub fn ask(self, control: Option<&Path>) -> Result<Changed> {
        let request = Request::ChangeLists(self);
        let deadline = Instant::now() + LIST_TIMEOUT;
        let mut is_being_replaced = false;
        loop {
            match request.ask_within(control, LIST_TIMEOUT) {
                Ok(Some(changed)) => return Ok(changed),
                Ok(None) => is_being_replaced = true,
                // The old router hangs up on those who were calling when it gave way.
                Err(_) if is_being_replaced => is_being_replaced = false,
                Err(error) => return Err(error),
            }
            ensure!(Instant::now() < deadline, "the router is still being taken over, and nothing was changed");
            std::thread::sleep(RETRY_INTERVAL);
        }
    }
}

/// Fetches the entries of both lists from the router at `control`, or else from the one that a node would find.
pub fn fetch(control: Option<&Path>) -> Result<Vec<Group>> {
    Request::Lists.ask_within(control, LIST_TIMEOUT)
}
