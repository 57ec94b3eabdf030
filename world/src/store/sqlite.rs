//! SQLite, in which a single host keeps a world.

use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::Connection;

use super::sql::{self, Row, Sql, VERSION, Value};

/// The application id in the file's header, which spells "Nt64".
const APPLICATION_ID: i64 = 0x4e74_3634;

/// Opens a world's file. If the file is new, the world is created with this seed. A file that holds anything else is
/// refused and left as it is.
pub(super) fn open(path: &Path, seed: u64) -> Result<Connection> {
    let connection = Connection::open(path)?;
    let number = |query: &str| connection.query_row(query, [], |row| row.get::<_, i64>(0));
    let application = number("PRAGMA application_id")?;
    let is_new = application == 0 && number("SELECT count(*) FROM sqlite_schema")? == 0;
    if !is_new {
        ensure!(application == APPLICATION_ID, "it is another program's database");
        sql::check_version(number("PRAGMA user_version")?)?;
    }

    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA busy_timeout = 60000")?;
    // A negative size is in KiB. The cache can be small because the kernel caches the file too.
    connection.execute_batch("PRAGMA cache_size = -128")?;

    if is_new {
        let schema = include_str!("sqlite.sql");
        let seed = seed as i64;
        let stamp = format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}");
        connection.execute_batch(&format!("BEGIN; {schema} INSERT INTO world VALUES ({seed}, 0); {stamp}; COMMIT"))?;
    }
    Ok(connection)
}

impl Sql for Connection {
    fn query(&mut self, statement: &'static str, values: &[Value]) -> Result<Vec<Row>> {
        let mut statement = self.prepare_cached(statement)?;
        let columns = statement.column_count();
        let mut found = statement.query(rusqlite::params_from_iter(values))?;

        let mut rows = Vec::new();
        while let Some(row) = found.next()? {
            let values = (0..columns).map(|column| row.get(column)).collect::<Result<_, _>>()?;
            rows.push(Row(values));
        }
        Ok(rows)
    }
}
