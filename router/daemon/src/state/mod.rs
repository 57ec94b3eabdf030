//! What outlives a router, in three files beside its control socket. Only its user can open them, and a clean exit
//! removes them.
//!
//! | added to the path | holds |
//! |---|---|
//! | `.state` | The [`SavedState`], in JSON. It is replaced whole when a node comes or goes, or an operator changes anything |
//! | `.sessions` | The engine's session file, which is mapped |
//! | `.nodes` | No bytes. Each node's descriptor of it holds a lock at an offset of its own, which ends with its process |

mod files;
mod presence;
mod saved;

pub use files::has_saved_state;
pub(crate) use files::{StateFiles, read_all};
pub(crate) use presence::PresenceFile;
pub(crate) use saved::{NodeRecord, PreviousState, SavedState};
