//! Telling the failures that are worth waiting out from the rest.

use std::fmt;
use std::time::Duration;

use super::{postgres, sqlite};

/// What an error means for the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The database is locked, full or out of reach. That may pass by itself.
    Temporary,
    /// Trying again cannot help: a table is missing, say, or the password is wrong.
    Permanent,
    /// Another store has taken over.
    Superseded,
}

impl Fault {
    pub fn of(error: &anyhow::Error) -> Self {
        if error.is::<Superseded>() {
            Self::Superseded
        } else if error.is::<NoAnswer>()
            || error.downcast_ref().is_some_and(sqlite::is_temporary)
            || error.downcast_ref().is_some_and(postgres::is_temporary)
        {
            Self::Temporary
        } else {
            Self::Permanent
        }
    }
}

/// The error of a store whose fence is lower than the database's.
#[derive(Debug)]
pub(super) struct Superseded {
    pub(super) fence: u64,
}

impl fmt::Display for Superseded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a store with a higher fence than {} has taken over", self.fence)
    }
}

impl std::error::Error for Superseded {}

/// The error of a database server that has not answered in this time.
#[derive(Debug)]
pub(super) struct NoAnswer(pub(super) Duration);

impl fmt::Display for NoAnswer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server has not answered in {:?}", self.0)
    }
}

impl std::error::Error for NoAnswer {}
