//! What SQLite and PostgreSQL have in common. The statements are the same for both, with `?1` for the first value.

use anyhow::{Context, Result};
use rusqlite::types::FromSql;
pub(super) use rusqlite::types::Value;

/// The version of the schema, in both databases. A world that was saved under any released version must still open,
/// and `tests/fixtures/` has one of each.
pub(super) const VERSION: i64 = 1;

/// A connection to either database.
pub(super) trait Sql: Send {
    /// Runs a statement, and returns the rows of its result.
    fn query(&mut self, statement: &'static str, values: &[Value]) -> Result<Vec<Row>>;

    /// Gets ready to try a failed transaction again, or gives the error back if there is no point.
    fn recover(&mut self, error: anyhow::Error) -> Result<()> {
        Err(error)
    }
}

pub(super) struct Row(pub(super) Vec<Value>);

impl Row {
    pub(super) fn get<T: FromSql>(&self, column: usize) -> Result<T> {
        Ok(T::column_result(self.0.get(column).context("a column is missing")?.into())?)
    }
}

/// Makes the list of values for a statement.
macro_rules! values {
    ($($value:expr),*) => { &[$(super::sql::Value::from($value)),*] };
}
pub(super) use values;

pub(super) fn check_version(version: i64) -> Result<()> {
    anyhow::ensure!(
        version == VERSION,
        "its schema is of version {version}, and this program knows only {VERSION}: upgrade it"
    );
    Ok(())
}
