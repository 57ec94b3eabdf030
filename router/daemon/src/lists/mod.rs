//! The deny and allow lists of a running router: those of its settings, with what operators have listed on top.
//!
//! `table` has the entries, `file` keeps the operators' ones on disk, and `folder` says where. This module keeps the
//! table, the file and the [`Datapath`] in step.

mod file;
mod folder;
mod table;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use file::ListFile;
pub(crate) use folder::StateFolder;
pub use folder::default_state_dir;
use net64_attach::clock::real_time;
use rustix::fs::MemfdFlags;
use table::{Table, Undo};
use tracing::{error, info, warn};

use crate::config::{Cidr, Listing, Lists, check_list_size};
use crate::datapath::Datapath;
use crate::protocol::lists::{Change, ChangeRequest, Changed, Group, Terms};
use crate::state::read_all;
use crate::sys::PollSet;

/// The longest wait for an expiry without a look at the host's clock, which can be set meanwhile.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// How the entries that come from the last router stand to those of this router's list file.
#[derive(Clone, Copy)]
pub(crate) enum Adoption {
    /// They replace the file's, which may be from before an operator removed some.
    Instead,
    /// They are added, because the last router did not know the file's.
    OnTop,
}

/// The lists that a [`Datapath`] enforces. After an error from any method, they are as they were.
pub(crate) struct AccessLists {
    table: Table,
    file: ListFile,
    /// Whether the last router's entries have changed the table, and not yet the file.
    has_adopted: bool,
    /// When the first temporary entry expires, in seconds since 1970.
    next_expiry: Option<u64>,
}

impl AccessLists {
    /// Puts the lists of the settings in force, with the saved entries on top.
    pub(crate) fn new(of_settings: &Lists, folder: StateFolder, datapath: &mut Datapath<'_>) -> Result<Self> {
        let (file, saved) = ListFile::open(folder);
        let mut lists = Self { table: Table::default(), file, has_adopted: false, next_expiry: None };
        let mut undo = Undo::default();
        for change in &saved {
            lists.table.apply(change, &mut undo);
        }
        // The settings come last, because no saved removal applies to them.
        lists.table.set_settings(of_settings, &mut undo);
        lists.enforce(undo, datapath)?;
        Ok(lists)
    }

    /// Returns the entries of both lists.
    pub(crate) fn entries(&self) -> Vec<Group> {
        self.table.all()
    }

    /// Replaces the entries of the settings.
    pub(crate) fn reload(&mut self, of_settings: &Lists, datapath: &mut Datapath<'_>) -> Result<()> {
        let mut undo = Undo::default();
        self.table.set_settings(of_settings, &mut undo);
        self.enforce(undo, datapath).map(drop)
    }

    /// Makes and saves an operator's change.
    pub(crate) fn change(&mut self, request: ChangeRequest, datapath: &mut Datapath<'_>) -> Result<Changed> {
        let ChangeRequest { mut change, named, force } = request;
        let mut changed = Changed { kept_allowed: self.leave_out_allowed(&mut change, &named), ..Changed::default() };
        match &mut change {
            Change::Add(groups) => {
                let bans = self.temporary_bans_of(groups, &named);
                changed.kept_banned = bans.iter().map(|&(range, _)| range).collect();
                *groups = Group::gather(self.without_shortening(groups, &named).chain(bans));
            }
            Change::Remove(groups) => {
                self.check_listed(groups)?;
                let in_settings =
                    Group::entries(groups).filter(|&(range, terms)| self.table.has_from_settings(range, terms));
                changed.in_settings = in_settings.map(|(range, _)| range).collect();
            }
        }
        if change.entry_count() == 0 {
            return Ok(changed);
        }

        let mut undo = Undo::default();
        self.table.apply(&change, &mut undo);
        let undo = self.enforce(undo, datapath)?;

        if let Err(error) = self.file.save(&change, self.table.len(), || self.table.of_operators()) {
            if !force {
                let redo = self.table.revert(undo);
                self.enforce(redo, datapath)?;
                bail!(
                    "nothing was changed, because the change could not be saved: {error:#}. Mend that, or give the \
                     router another --state-dir. With --force, the change lasts until the router ends"
                );
            }
            self.file.mark_outdated();
            warn!("a change of the lists was forced, and will end with the router: {error:#}");
            changed.not_saved = Some(format!("{error:#}"));
        }
        if let Change::Add(groups) = &change {
            changed.still_allowed = self.ports_still_allowed(groups);
        }
        log_change(&change);
        Ok(changed)
    }

    /// Takes out of a change the entries for the deny list whose very range is allowed and not `named`, and returns their
    /// ranges.
    fn leave_out_allowed(&self, change: &mut Change, named: &BTreeSet<Cidr>) -> Vec<Cidr> {
        let is_removal = matches!(change, Change::Remove(_));
        let (Change::Add(groups) | Change::Remove(groups)) = change;
        let mut allowed = Vec::new();
        for Group { terms, ranges } in groups.iter_mut().filter(|group| group.terms.listing == Listing::Deny) {
            allowed.extend(ranges.extract_if(.., |&mut range| {
                !named.contains(&range)
                    && self.table.allows(range, terms.port)
                    && !(is_removal && self.table.has(range, *terms))
            }));
        }
        allowed
    }

    /// Returns the entries to add, in which a range that is not `named` keeps a temporary entry that ends later.
    fn without_shortening(&self, groups: &[Group], named: &BTreeSet<Cidr>) -> impl Iterator<Item = (Cidr, Terms)> {
        Group::entries(groups).map(|(range, terms)| {
            (range, if named.contains(&range) { terms } else { self.table.longer_of(range, terms) })
        })
    }

    /// Returns the temporary bans of the ranges that `groups` allow for good, and that are not `named`.
    fn temporary_bans_of(&self, groups: &[Group], named: &BTreeSet<Cidr>) -> Vec<(Cidr, Terms)> {
        let allowed = Group::entries(groups)
            .filter(|(range, terms)| terms.listing != Listing::Deny && terms.until.is_none() && !named.contains(range));
        allowed.filter_map(|(range, terms)| Some((range, self.table.temporary_ban(range, terms.port)?))).collect()
    }

    /// Returns the ports on which bans for every port have no effect, because the same range is allowed there.
    fn ports_still_allowed(&self, groups: &[Group]) -> Vec<(Cidr, NonZeroU16)> {
        let bans = Group::entries(groups).filter(|(_, terms)| terms.listing == Listing::Deny && terms.port.is_none());
        bans.flat_map(|(range, _)| self.table.allowed_ports(range).map(move |port| (range, port))).collect()
    }

    fn check_listed(&self, groups: &[Group]) -> Result<()> {
        for (range, terms) in Group::entries(groups) {
            let list = if terms.listing == Listing::Deny { "deny" } else { "allow" };
            let ports = || terms.port.map_or("every port".to_owned(), |port| format!("port {port}"));
            ensure!(
                self.table.has(range, terms),
                "{range} is not on the {list} list for {}: `net64 {list}` shows the list",
                ports()
            );
        }
        Ok(())
    }

    /// Puts in force the changes that `undo` records, and any expiry that is due. After an error, they are taken back.
    fn enforce(&mut self, mut undo: Undo, datapath: &mut Datapath<'_>) -> Result<Undo> {
        self.table.expire(now().as_secs(), &mut undo);
        let outcome = check_list_size(self.table.len())
            .and_then(|()| datapath.change_rules(self.table.changes_since(&undo), self.table.rules()));
        if let Err(error) = outcome {
            self.table.revert(undo);
            return Err(error);
        }
        self.next_expiry = self.table.next_expiry();
        Ok(undo)
    }
}

/// Expiry.
impl AccessLists {
    /// Has the control thread woken when [`expire`](Self::expire) has work.
    pub(crate) fn watch<T>(&self, set: &mut PollSet<'_, T>) {
        if let Some(until) = self.next_expiry {
            let left = Duration::from_secs(until).saturating_sub(now());
            set.wake_by(Instant::now() + left.min(CLOCK_CHECK_INTERVAL));
        }
    }

    /// Ends the temporary entries whose time is over. The file needs no change, because it has their times.
    pub(crate) fn expire(&mut self, datapath: &mut Datapath<'_>) {
        let now = now();
        if self.next_expiry.is_none_or(|until| now.as_secs() < until) {
            return;
        }
        let mut undo = Undo::default();
        let ranges = self.table.expire(now.as_secs(), &mut undo);
        match self.enforce(undo, datapath) {
            Ok(_) => info!(event = "expired", ranges, "temporary entries of the lists have expired: {ranges}"),
            Err(error) => {
                warn!("cannot end the lists' expired entries yet: {error:#}");
                self.next_expiry = Some((now + CLOCK_CHECK_INTERVAL).as_secs());
            }
        }
    }
}

/// From one router to the next.
impl AccessLists {
    /// Returns the operators' entries as a list file in memory. The next router may have another state folder.
    pub(crate) fn export(&self) -> Result<File> {
        let mut file = File::from(rustix::fs::memfd_create("net64-lists", MemfdFlags::CLOEXEC)?);
        file.write_all(&file::encode(&self.table.of_operators())?)?;
        Ok(file)
    }

    /// Returns whether this router knows every entry of its list file.
    pub(crate) fn is_complete(&self) -> bool {
        !self.file.has_unread_entries()
    }

    /// Makes changes that come from the last router. They are saved by [`save_adopted`](Self::save_adopted).
    pub(crate) fn adopt(&mut self, changes: &[Change], adoption: Adoption, datapath: &mut Datapath<'_>) -> Result<()> {
        let mut undo = Undo::default();
        match adoption {
            Adoption::Instead => self.table.set_operators(changes, &mut undo),
            Adoption::OnTop => {
                for change in changes {
                    self.table.apply(change, &mut undo);
                }
            }
        }
        if !undo.is_empty() {
            self.enforce(undo, datapath)?;
            self.file.mark_outdated();
            self.has_adopted = true;
        }
        Ok(())
    }

    /// Saves what came from the last router, now that no other router writes to the file.
    pub(crate) fn save_adopted(&mut self) {
        if std::mem::take(&mut self.has_adopted)
            && let Err(error) = self.file.rewrite(&self.table.of_operators())
        {
            error!("the last router's deny and allow lists will end with this one: {error:#}");
        }
    }
}

/// Reads what another router has [exported](AccessLists::export).
pub(crate) fn import(file: &File) -> Result<Vec<Change>> {
    let contents = file::decode(&read_all(file)?)?;
    ensure!(contents.damaged_line.is_none(), "its lists make no sense; is it a newer version?");
    Ok(contents.changes)
}

/// Returns the changes that lead from one set of permanent entries to another. Release 0.1.0 passes on such sets.
pub(crate) fn changes_between(old: &Lists, new: &Lists) -> [Change; 2] {
    let missing_from = |other: &Lists, lists: &Lists| {
        let missing = lists.iter().filter(|&(range, listing)| other.get(range) != Some(listing));
        Group::gather(missing.map(|(&range, &listing)| (range, Terms::permanent(listing))))
    };
    [Change::Remove(missing_from(new, old)), Change::Add(missing_from(old, new))]
}

/// Returns the time since 1970.
fn now() -> Duration {
    Duration::from_nanos(real_time())
}

fn log_change(change: &Change) {
    let ranges = change.entry_count();
    let Some((range, terms)) = Group::entries(change.groups()).next() else { return };
    let mut what = if ranges == 1 { range.to_string() } else { format!("a batch of {ranges} ranges") };
    if let ([_], Some(port)) = (change.groups(), terms.port) {
        what += &format!(" on port {port}");
    }
    if let ([_], Some(until)) = (change.groups(), terms.until) {
        what += &format!(" for {} s", until.saturating_sub(now().as_secs()));
    }

    match (change, terms.listing) {
        (Change::Remove(_), _) => info!(event = "delisted", ranges, "took {what} off its list"),
        (Change::Add(_), Listing::Deny) => info!(event = "listed", ranges, "denied {what}"),
        (Change::Add(_), Listing::Allow) => info!(event = "listed", ranges, "allowed {what}"),
        (Change::Add(_), Listing::AllowMetered) => {
            info!(event = "listed", ranges, "allowed, within the budgets, {what}")
        }
    }
}
