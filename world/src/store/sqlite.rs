//! SQLite, in which a single host keeps a world.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use rusqlite::{Connection, ErrorCode};

use super::sql::{self, Migrations, Row, Sql, Statement, VERSION, Value};

/// The application id in the file's header, which spells "Nt64".
const APPLICATION_ID: i64 = 0x4e74_3634;

const MIGRATIONS: Migrations = [include_str!("schema/sqlite-1.sql"), include_str!("schema/sqlite-2.sql")];

/// How long another program's lock may hold a transaction up before that counts as a failure.
const LOCK_TIMEOUT: Duration = Duration::from_millis(250);

/// The cache has room for every statement that the store runs.
const CACHED_STATEMENTS: usize = 32;

pub(super) struct Sqlite {
    connection: Connection,
    /// The database's file and its log. SQLite goes on writing to them even if they are deleted.
    files: Vec<OpenFile>,
}

/// A path, with the device and the inode that it led to when the database was opened.
#[derive(PartialEq, Eq)]
struct OpenFile {
    path: PathBuf,
    device: u64,
    inode: u64,
}

impl OpenFile {
    fn at(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self { path: path.to_owned(), device: metadata.dev(), inode: metadata.ino() })
    }

    fn is_in_place(&self) -> bool {
        Self::at(&self.path).is_ok_and(|now| now == *self)
    }
}

/// Opens a world's file, and migrates it if it is of an earlier version. If the file is new, the world is created with
/// this seed. A file that holds anything else is refused and left as it is.
pub(super) fn open(path: &Path, seed: u64) -> Result<Sqlite> {
    let mut connection = Connection::open(path)?;
    let number = |query: &str| connection.query_row(query, [], |row| row.get::<_, i64>(0));
    let application = number("PRAGMA application_id")?;
    let is_new = application == 0 && number("SELECT count(*) FROM sqlite_schema")? == 0;
    let steps = if is_new {
        &MIGRATIONS[..]
    } else {
        ensure!(application == APPLICATION_ID, "it is another program's database");
        sql::steps_after(number("PRAGMA user_version")?, &MIGRATIONS)?
    };

    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
    // A negative size is in KiB. The cache can be small because the kernel caches the file too.
    connection.execute_batch("PRAGMA cache_size = -128; PRAGMA temp_store = MEMORY")?;

    if !steps.is_empty() {
        let transaction = connection.transaction()?;
        transaction.execute_batch(&steps.concat())?;
        if is_new {
            transaction.execute("INSERT INTO world VALUES (?1, 0)", [seed as i64])?;
        }
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", VERSION as i64)?;
        transaction.commit()?;
    }

    connection.busy_timeout(LOCK_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);

    // The log is made at the first read, beside the real file.
    connection.query_row("PRAGMA user_version", [], |_| Ok(()))?;
    let mut log = path.canonicalize()?.into_os_string();
    log.push("-wal");
    let mut files = vec![OpenFile::at(path)?];
    files.extend(OpenFile::at(log.as_ref()).ok());
    Ok(Sqlite { connection, files })
}

/// Whether an error comes from a lock or from the disk, and so may pass.
pub(super) fn is_temporary(error: &rusqlite::Error) -> bool {
    matches!(
        error.sqlite_error_code(),
        Some(
            ErrorCode::DatabaseBusy
                | ErrorCode::DatabaseLocked
                | ErrorCode::FileLockingProtocolFailed
                | ErrorCode::DiskFull
                | ErrorCode::SystemIoFailure
                | ErrorCode::CannotOpen
                | ErrorCode::OutOfMemory
        )
    )
}

impl Sql for Sqlite {
    fn query(&mut self, text: &'static str) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        run(&mut *self.connection.prepare_cached(text)?, &[], &mut rows)?;
        Ok(rows)
    }

    fn query_with(&mut self, statement: &Statement, input: &[Row]) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        if input.is_empty() {
            return Ok(rows);
        }

        let parameters = vec!["?"; statement.columns().count()].join(", ");
        let mut prepared =
            self.connection.prepare_cached(&statement.with_input_from(&format!("VALUES ({parameters})")))?;
        for Row(values) in input {
            run(&mut prepared, values, &mut rows)?;
        }
        Ok(rows)
    }

    fn commit(&mut self) -> Result<()> {
        self.query("COMMIT")?;
        for file in &self.files {
            ensure!(file.is_in_place(), "{} has been deleted, moved or replaced", file.path.display());
        }
        Ok(())
    }

    fn abandon(&mut self) {
        // This fails where SQLite has rolled back by itself, as it may when the disk is full.
        _ = self.connection.execute_batch("ROLLBACK");
    }
}

/// Runs a statement with these values, and appends its result to `rows`.
fn run(statement: &mut rusqlite::Statement<'_>, values: &[Value], rows: &mut Vec<Row>) -> Result<()> {
    let columns = statement.column_count();
    let mut found = statement.query(rusqlite::params_from_iter(values))?;
    while let Some(row) = found.next()? {
        rows.push(Row((0..columns).map(|column| row.get(column)).collect::<Result<_, _>>()?));
    }
    Ok(())
}
