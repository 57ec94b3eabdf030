//! The session table, which receive loops and TX workers share without locks.
//!
//! A session's *home* loop opens it, and alone frees its index. Its node accepts or closes it through the TX worker of
//! that loop. Every change of state is one compare-and-swap of the entry's [`StateWord`]. So when the two threads race,
//! as when a session expires just as it is accepted, exactly one wins, and that one updates the counts.

mod entry;
mod file;
mod indices;
mod lease;
mod standing;
mod state;
mod table;

pub(crate) use entry::{Entries, NewSession, Session};
pub(crate) use file::{SavedSession, SessionFile, TokenArea};
pub(crate) use indices::FreeIndices;
pub(crate) use lease::{Forget, Terms};
pub(crate) use state::{State, StateWord};
pub(crate) use table::SessionTable;
pub use table::{SessionCounts, SessionView};
