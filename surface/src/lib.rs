//! Everything that users may rely on, as lines of text.
//!
//! Each file in `snapshots/` has one line for each fact about one part of Net64. A test that can see that part describes it and
//! [compares](compare) the description with the file, so no change goes unreviewed. The tests in `tests/surface/` then compare the
//! files with those of each [`Release`].
//!
//! `fixtures/` has files that users of each release have stored, for the tests that open them.
//!
//! `docs/compatibility.md` has the promises that all this enforces.

mod c_header;
mod describe;
mod layout;
mod repository;
mod snapshot;

pub use c_header::{statements, without_parameter_names};
pub use describe::{command_line, fields, settings};
pub use repository::{RELEASES_FILE, Release, checkout, fixture, git, git_text};
pub use snapshot::{BLESS, compare};
