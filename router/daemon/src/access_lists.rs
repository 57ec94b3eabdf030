//! The deny and allow lists of a running router: those of its settings, with what operators have listed on top.

use anyhow::{Result, ensure};

use crate::config::{Cidr, Listing, Lists, check_list_size};
use crate::datapath::Datapath;

/// The lists that a [`Datapath`] enforces. After an error from any method, they are as they were.
pub(crate) struct AccessLists {
    in_force: Lists,
    /// The part that operators have listed. The next router takes the rest from its own settings.
    added: Lists,
}

impl AccessLists {
    /// Puts the lists of the settings in force.
    pub(crate) fn new(of_settings: &Lists, datapath: &mut Datapath<'_>) -> Result<Self> {
        let mut lists = Self { in_force: Lists::new(), added: Lists::new() };
        lists.enforce(of_settings.clone(), datapath)?;
        Ok(lists)
    }

    pub(crate) fn in_force(&self) -> &Lists {
        &self.in_force
    }

    /// Returns the part that operators have listed.
    pub(crate) fn added(&self) -> &Lists {
        &self.added
    }

    /// Puts ranges on a list for an operator.
    pub(crate) fn add(&mut self, ranges: &[Cidr], listing: Listing, datapath: &mut Datapath<'_>) -> Result<()> {
        let entries = ranges.iter().map(|&range| (range, listing));
        let mut lists = self.in_force.clone();
        lists.extend(entries.clone());

        self.enforce(lists, datapath)?;
        self.added.extend(entries);
        Ok(())
    }

    /// Takes ranges off the deny list or the allow list for an operator. Each must be on that list.
    pub(crate) fn remove(&mut self, ranges: &[Cidr], denied: bool, datapath: &mut Datapath<'_>) -> Result<()> {
        let list = if denied { "deny" } else { "allow" };
        let mut lists = self.in_force.clone();
        for range in ranges {
            let is_listed = self.in_force.get(range).is_some_and(|&listing| (listing == Listing::Deny) == denied);
            ensure!(is_listed, "{range} is not on the {list} list, which `net64 {list}` shows");
            lists.remove(range);
        }

        self.enforce(lists, datapath)?;
        for range in ranges {
            self.added.remove(range);
        }
        Ok(())
    }

    /// Makes the lists those of the settings, with `added` on top as the operators' part.
    pub(crate) fn replace(&mut self, of_settings: &Lists, added: Lists, datapath: &mut Datapath<'_>) -> Result<()> {
        let mut lists = of_settings.clone();
        lists.extend(&added);

        if lists != self.in_force {
            self.enforce(lists, datapath)?;
        }
        self.added = added;
        Ok(())
    }

    fn enforce(&mut self, lists: Lists, datapath: &mut Datapath<'_>) -> Result<()> {
        check_list_size(&lists)?;
        datapath.set_lists(&lists)?;
        self.in_force = lists;
        Ok(())
    }
}
