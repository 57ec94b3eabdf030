//! What SQLite and PostgreSQL have in common. The statements are the same for both.

use anyhow::{Context, Result, ensure};
use rusqlite::types::FromSql;
pub(super) use rusqlite::types::Value;

/// The version of the schema, in both databases. A world that was saved under any released version must still open,
/// and `tests/fixtures/` has one of each.
pub(super) const VERSION: usize = 2;

/// The SQL that makes each version of the schema from the one before. A new world takes every step.
pub(super) type Migrations = [&'static str; VERSION];

/// A statement that reads its values from a table named `input`, so that one round trip serves any number of rows.
///
/// SQLite has no round trips, and runs it once for each row. So no row's effect may depend on another's.
pub(super) struct Statement {
    /// The columns of `input`, such as `"id BIGINT, x FLOAT8"`. The other types are `TEXT` and `BYTEA`.
    pub(super) input: &'static str,
    pub(super) text: &'static str,
}

impl Statement {
    /// Returns the name and the type of each column of `input`.
    pub(super) fn columns(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.input.split(", ").filter_map(|column| column.split_once(' '))
    }

    /// Returns the whole statement, in which `input` is the result of the query `source`.
    pub(super) fn with_input_from(&self, source: &str) -> String {
        let names: Vec<_> = self.columns().map(|(name, _)| name).collect();
        format!("WITH input ({}) AS ({source}) {}", names.join(", "), self.text)
    }
}

/// A connection to either database.
pub(super) trait Sql: Send {
    /// Runs a statement that has no input, and returns the rows of its result.
    fn query(&mut self, text: &'static str) -> Result<Vec<Row>>;

    /// Runs a statement on these rows, and returns the rows of its result. Without any input it does nothing.
    fn query_with(&mut self, statement: &Statement, input: &[Row]) -> Result<Vec<Row>>;

    /// Commits the transaction. If this succeeds, the next store will find what it has written.
    fn commit(&mut self) -> Result<()> {
        self.query("COMMIT").map(drop)
    }

    /// Abandons a transaction that has failed, so that another can begin.
    fn abandon(&mut self);
}

pub(super) struct Row(pub(super) Vec<Value>);

impl Row {
    pub(super) fn get<T: FromSql>(&self, column: usize) -> Result<T> {
        Ok(T::column_result(self.0.get(column).context("a column is missing")?.into())?)
    }

    /// Reads a `u64`, which both databases keep as the signed number with the same bits.
    pub(super) fn get_bits(&self, column: usize) -> Result<u64> {
        Ok(self.get::<i64>(column)? as u64)
    }
}

/// Makes a row of a statement's input.
macro_rules! row {
    ($($value:expr),*) => { $crate::store::sql::Row(vec![$($crate::store::sql::Value::from($value)),*]) };
}
pub(super) use row;

/// Returns the steps that a world of this version has yet to take. Fails if the version is unknown.
pub(super) fn steps_after(version: i64, migrations: &Migrations) -> Result<&[&'static str]> {
    ensure!(
        (1..=VERSION as i64).contains(&version),
        "its schema is of version {version}, and this program knows only up to {VERSION}: upgrade it"
    );
    Ok(&migrations[version as usize..])
}
