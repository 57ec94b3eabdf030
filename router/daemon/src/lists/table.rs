//! The entries of both lists, and what a change or the passing of time does to them.
//!
//! A range can have three entries for a port: one from the settings, an operator's permanent one, and an operator's
//! temporary one. The last of those that it has is in force. So when a temporary entry expires, the range is treated as
//! it was before.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use crate::config::{Cidr, Listing, Lists};
use crate::datapath::RuleChange;
use crate::protocol::lists::{Change, Group, Terms};

/// A range, and the port that its entries are for.
type Key = (Cidr, Option<NonZeroU16>);

/// The entries of one [`Key`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Entries {
    of_settings: Option<Listing>,
    permanent: Option<Listing>,
    /// A listing, and when it expires.
    temporary: Option<(Listing, u64)>,
}

impl Entries {
    fn in_force(self) -> Option<Listing> {
        self.temporary.map(|(listing, _)| listing).or(self.lasting())
    }

    /// Returns what is in force once any temporary entry has expired.
    fn lasting(self) -> Option<Listing> {
        self.permanent.or(self.of_settings)
    }

    fn add(&mut self, Terms { listing, until, .. }: Terms) {
        // A temporary entry that says the same as the permanent one would only seem to end it.
        self.temporary = until.filter(|_| self.permanent != Some(listing)).map(|until| (listing, until));
        if until.is_none() {
            self.permanent = Some(listing);
        }
    }

    /// Removes the entries that are on the same list as `listing`.
    fn remove(&mut self, listing: Listing) {
        self.of_settings.take_if(|own| own.is_on_list_of(listing));
        self.permanent.take_if(|own| own.is_on_list_of(listing));
        self.temporary.take_if(|(own, _)| own.is_on_list_of(listing));
    }
}

/// The entries that some keys had before they were changed, in the order of the changes.
#[derive(Default)]
pub(super) struct Undo(Vec<(Key, Entries)>);

impl Undo {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Table(BTreeMap<Key, Entries>);

/// What can be asked.
impl Table {
    /// Returns how many rules are in force.
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns the rules that are in force.
    pub(super) fn rules(&self) -> impl Iterator<Item = (Cidr, Option<NonZeroU16>, Listing)> {
        self.0.iter().filter_map(|(&(range, port), entries)| Some((range, port, entries.in_force()?)))
    }

    fn in_force(&self, range: Cidr, port: Option<NonZeroU16>) -> Option<Listing> {
        self.get((range, port)).in_force()
    }

    /// Returns whether this very range is allowed on a port, or will be again when a temporary ban has expired.
    pub(super) fn allows(&self, range: Cidr, port: Option<NonZeroU16>) -> bool {
        let [specific, general] = [port, None].map(|port| self.get((range, port)));
        let listings = [specific.in_force().or(general.in_force()), specific.lasting().or(general.lasting())];
        listings.into_iter().flatten().any(|listing| listing != Listing::Deny)
    }

    /// Returns the ports for which a range has an entry of its own in force on the allow list.
    pub(super) fn allowed_ports(&self, range: Cidr) -> impl Iterator<Item = NonZeroU16> {
        let of_range = self.0.range((range, Some(NonZeroU16::MIN))..=(range, Some(NonZeroU16::MAX)));
        of_range.filter(|(_, entries)| entries.in_force() != Some(Listing::Deny)).filter_map(|(&(_, port), _)| port)
    }

    /// Returns the terms of a range's temporary entry if that is on the same list and ends later, and otherwise `terms`.
    pub(super) fn longer_of(&self, range: Cidr, terms: Terms) -> Terms {
        match (self.get((range, terms.port)).temporary, terms.until) {
            (Some((listing, until)), Some(asked)) if listing.is_on_list_of(terms.listing) && until > asked => {
                Terms { listing, until: Some(until), ..terms }
            }
            _ => terms,
        }
    }

    /// Returns the terms of a range's temporary ban on a port, if it has one.
    pub(super) fn temporary_ban(&self, range: Cidr, port: Option<NonZeroU16>) -> Option<Terms> {
        let (listing, until) = self.get((range, port)).temporary?;
        (listing == Listing::Deny).then_some(Terms { listing, port, until: Some(until) })
    }

    /// Returns whether the settings have a range for the port of `terms`, on their list.
    pub(super) fn has_from_settings(&self, range: Cidr, terms: Terms) -> bool {
        self.get((range, terms.port)).of_settings.is_some_and(|listing| listing.is_on_list_of(terms.listing))
    }

    /// Returns whether a range has an entry for the port of `terms`, on their list.
    pub(super) fn has(&self, range: Cidr, terms: Terms) -> bool {
        let entries = self.get((range, terms.port));
        let mut without = entries;
        without.remove(terms.listing);
        without != entries
    }

    /// Returns the entries that operators have made.
    pub(super) fn of_operators(&self) -> Vec<Group> {
        self.groups(|entries| entries.permanent)
    }

    /// Returns every entry, except those of the settings that an operator has overruled for good.
    pub(super) fn all(&self) -> Vec<Group> {
        self.groups(|entries| entries.lasting())
    }

    /// Returns the temporary entries, and the permanent ones that `permanent_of` picks.
    fn groups(&self, permanent_of: impl Fn(&Entries) -> Option<Listing>) -> Vec<Group> {
        Group::gather(self.0.iter().flat_map(|(&(range, port), entries)| {
            let permanent = permanent_of(entries).map(|listing| Terms { listing, port, until: None });
            let temporary = entries.temporary.map(|(listing, until)| Terms { listing, port, until: Some(until) });
            permanent.into_iter().chain(temporary).map(move |terms| (range, terms))
        }))
    }

    /// Returns when the first temporary entry expires.
    pub(super) fn next_expiry(&self) -> Option<u64> {
        self.0.values().filter_map(|entries| Some(entries.temporary?.1)).min()
    }

    /// Returns how the rules in force differ from those before the changes of `undo`.
    pub(super) fn changes_since(&self, Undo(undo): &Undo) -> Vec<RuleChange> {
        let mut before = undo.clone();
        // The sort is stable, so each key keeps the entries that it had first.
        before.sort_by_key(|&(key, _)| key);
        before.dedup_by_key(|&mut (key, _)| key);

        let changes = before.into_iter().map(|((range, port), entries)| RuleChange {
            range,
            port,
            old: entries.in_force(),
            new: self.in_force(range, port),
        });
        changes.filter(|change| change.old != change.new).collect()
    }

    fn get(&self, key: Key) -> Entries {
        self.0.get(&key).copied().unwrap_or_default()
    }
}

/// Changes.
impl Table {
    pub(super) fn apply(&mut self, change: &Change, undo: &mut Undo) {
        for (range, terms) in Group::entries(change.groups()) {
            self.edit((range, terms.port), undo, |entries| match change {
                Change::Add(_) => entries.add(terms),
                Change::Remove(_) => entries.remove(terms.listing),
            });
        }
    }

    /// Replaces the entries of the settings.
    pub(super) fn set_settings(&mut self, lists: &Lists, undo: &mut Undo) {
        for key in self.keys_where(|(range, _), entries| entries.of_settings.is_some() && !lists.contains_key(&range)) {
            self.edit(key, undo, |entries| entries.of_settings = None);
        }
        for (&range, &listing) in lists {
            self.edit((range, None), undo, |entries| entries.of_settings = Some(listing));
        }
    }

    /// Replaces the operators' entries with those that `changes` make.
    pub(super) fn set_operators(&mut self, changes: &[Change], undo: &mut Undo) {
        let mut new = Self::default();
        for change in changes {
            new.apply(change, &mut Undo::default());
        }
        for key in self.keys_where(|key, _| !new.0.contains_key(&key)).into_iter().chain(new.0.keys().copied()) {
            self.edit(key, undo, |entries| *entries = Entries { of_settings: entries.of_settings, ..new.get(key) });
        }
    }

    /// Removes the entries that have expired by `now`, and returns how many there were.
    pub(super) fn expire(&mut self, now: u64, undo: &mut Undo) -> usize {
        let expired = self.keys_where(|_, entries| entries.temporary.is_some_and(|(_, until)| until <= now));
        for &key in &expired {
            self.edit(key, undo, |entries| entries.temporary = None);
        }
        expired.len()
    }

    /// Takes changes back, and returns what would make them again.
    pub(super) fn revert(&mut self, Undo(undo): Undo) -> Undo {
        let mut redo = Undo::default();
        for (key, before) in undo.into_iter().rev() {
            self.edit(key, &mut redo, |entries| *entries = before);
        }
        redo
    }

    fn keys_where(&self, holds: impl Fn(Key, &Entries) -> bool) -> Vec<Key> {
        self.0.iter().filter(|&(&key, entries)| holds(key, entries)).map(|(&key, _)| key).collect()
    }

    fn edit(&mut self, key: Key, undo: &mut Undo, change: impl FnOnce(&mut Entries)) {
        let entries = self.0.entry(key).or_default();
        let before = *entries;
        change(entries);
        if *entries != before {
            undo.0.push((key, before));
        }
        if entries.in_force().is_none() {
            self.0.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_change(random: &mut fastrand::Rng) -> Change {
        let entries = Vec::from_iter((0..random.usize(1..5)).map(|_| {
            let listing = random.choice([Listing::Deny, Listing::Allow, Listing::AllowMetered]).unwrap();
            let until = random.bool().then(|| random.u64(1..10));
            let terms = Terms { listing, port: NonZeroU16::new(random.u16(..2)), until };
            (format!("192.0.2.{}", random.u8(..4)).parse().unwrap(), terms)
        }));
        if random.u8(..3) == 0 { Change::Remove(Group::gather(entries)) } else { Change::Add(Group::gather(entries)) }
    }

    #[test]
    fn a_change_can_be_followed_taken_back_and_saved() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut table = Table::default();
        let rules = |table: &Table| BTreeMap::from_iter(table.rules().map(|(range, port, rule)| ((range, port), rule)));
        for _ in 0..2000 {
            let before = table.0.clone();
            let mut followed = rules(&table);
            let mut undo = Undo::default();
            table.apply(&random_change(&mut random), &mut undo);
            table.expire(random.u64(..4), &mut undo);

            for RuleChange { range, port, old, new } in table.changes_since(&undo) {
                assert_eq!(followed.remove(&(range, port)), old);
                followed.extend(new.map(|rule| ((range, port), rule)));
            }
            assert_eq!(followed, rules(&table));

            let redo = table.revert(undo);
            assert!(table.0 == before);
            table.revert(redo);

            let mut loaded = Table::default();
            loaded.apply(&Change::Add(table.of_operators()), &mut Undo::default());
            assert!(loaded.0 == table.0);
        }
    }
}
