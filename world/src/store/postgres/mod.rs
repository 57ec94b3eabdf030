//! PostgreSQL, in which a cluster keeps a world.

mod connector;
mod driver;
mod options;
mod verifier;

use std::collections::hash_map::Entry;
use std::error::Error;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use connector::Connector;
use driver::Driver;
use foldhash::HashMap;
use rusqlite::types::FromSql;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use super::sql::{self, Migrations, Row, Sql, Statement, VERSION, Value};
use crate::wire::Secret;

const MIGRATIONS: Migrations = [include_str!("../schema/postgres-1.sql"), include_str!("../schema/postgres-2.sql")];

/// The settings of each connection. A store that is cut off in a transaction holds the lock on the fence's row, which
/// the next store needs, so the server is told to end such a transaction soon. A long wait for a lock becomes an error,
/// so that the store can say why it is not saving.
const SESSION_SETTINGS: &str =
    "SET search_path = net64_world; SET idle_in_transaction_session_timeout = '2s'; SET lock_timeout = '1s'";

/// Takes the lock under which the schema is created or migrated, since hosts may start together. The number spells
/// "Nt64".
const LOCK_SCHEMA: &str = "SET LOCAL lock_timeout = '1min'; SELECT pg_advisory_xact_lock(1316238900)";

/// How long a statement may go unanswered before its connection is given up for another.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long it may take to get the schema's lock and to migrate a large world.
const SCHEMA_TIMEOUT: Duration = Duration::from_secs(300);

/// The starts of the SQLSTATE codes of errors that may pass.
const TEMPORARY_CODES: [&str; 8] = [
    "08",    // The connection has failed.
    "25",    // The server is read-only, as in a failover, or has ended a transaction that idled.
    "40",    // The transaction is in a deadlock or a conflict.
    "53",    // The server is out of disk, memory or connections.
    "55",    // A lock is taken, or the database takes no connections at the moment.
    "57",    // The server is starting or stopping, or somebody has cancelled the statement.
    "58",    // The server's disk has failed.
    "72000", // The snapshot is too old.
];

pub(super) struct Postgres {
    connector: Connector,
    /// The connection, unless it has been abandoned. The next statement then opens another.
    connection: Option<Connection>,
}

struct Connection {
    client: Client,
    /// The prepared statements, by their text.
    statements: HashMap<&'static str, tokio_postgres::Statement>,
    /// This is dropped last, so that it can send the client's goodbye.
    driver: Driver,
}

impl Connection {
    fn open(connector: &Connector) -> Result<Self> {
        let driver = Driver::new()?;
        let client = driver.run(connector.timeout(), async {
            let client = connector.connect().await?;
            client.batch_execute(SESSION_SETTINGS).await?;
            Ok(client)
        })?;
        Ok(Self { client, statements: HashMap::default(), driver })
    }

    /// Runs the statement that is known as `name`. `text` is called for its whole text, the first time only.
    fn query(
        &mut self,
        name: &'static str,
        text: impl FnOnce() -> String,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>> {
        self.driver.run(STATEMENT_TIMEOUT, async {
            let statement = match self.statements.entry(name) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(self.client.prepare(&text()).await?),
            };
            self.client.query(&*statement, values).await?.iter().map(read_row).collect()
        })
    }
}

/// Connects to a database, and returns the connection with the world's secret. A world of an earlier version is
/// migrated. If the database has no world, one is created with this seed and this secret.
pub(super) fn connect(url: &str, seed: u64, secret: &Secret) -> Result<(Postgres, Secret)> {
    let connector = Connector::new(url)?;
    let mut connection = Connection::open(&connector)?;
    let secret = connection.driver.run(SCHEMA_TIMEOUT, prepare_world(&mut connection.client, seed, secret))?;
    Ok((Postgres { connector, connection: Some(connection) }, secret))
}

/// Creates or migrates the world if need be, and returns its secret.
async fn prepare_world(client: &mut Client, seed: u64, secret: &Secret) -> Result<Secret> {
    let version = VERSION as i64;
    let transaction = client.transaction().await?;
    transaction.batch_execute(LOCK_SCHEMA).await?;
    if transaction.query_opt("SELECT FROM pg_namespace WHERE nspname = 'net64_world'", &[]).await?.is_none() {
        transaction.batch_execute(&MIGRATIONS.concat()).await?;
        transaction
            .execute("INSERT INTO world VALUES ($1, 0, $2, $3)", &[&(seed as i64), &version, &secret.to_hex()])
            .await?;
    }
    let world = transaction.query_one("SELECT version, secret FROM world", &[]).await?;
    let steps = sql::steps_after(world.try_get(0)?, &MIGRATIONS)?;
    if !steps.is_empty() {
        transaction.execute("UPDATE world SET version = $1", &[&version]).await?;
        transaction.batch_execute(&steps.concat()).await?;
    }
    transaction.commit().await?;
    Secret::from_hex(world.try_get(1)?).context("its secret is not 64 hexadecimal digits")
}

/// Whether an error comes from the network or from the server's present state, and so may pass.
pub(super) fn is_temporary(error: &tokio_postgres::Error) -> bool {
    if let Some(state) = error.code() {
        return TEMPORARY_CODES.iter().any(|start| state.code().starts_with(start));
    }
    match error.source().and_then(|source| source.downcast_ref::<io::Error>()) {
        // A certificate that is refused comes as an I/O error too.
        Some(cause) => !cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()),
        None => error.is_closed(),
    }
}

impl Postgres {
    fn connection(&mut self) -> Result<&mut Connection> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => Connection::open(&self.connector)?,
        };
        Ok(self.connection.insert(connection))
    }
}

impl Sql for Postgres {
    fn query(&mut self, text: &'static str) -> Result<Vec<Row>> {
        self.connection()?.query(text, || text.to_owned(), &[])
    }

    /// Sends each column of the input as an array, which the server's `unnest` turns back into rows.
    fn query_with(&mut self, statement: &Statement, input: &[Row]) -> Result<Vec<Row>> {
        if input.is_empty() {
            return Ok(Vec::new());
        }
        let kinds = || statement.columns().map(|(_, kind)| kind).enumerate();
        let text = || {
            let parameters: Vec<_> = kinds().map(|(index, kind)| format!("${}::{kind}[]", index + 1)).collect();
            statement.with_input_from(&format!("SELECT * FROM unnest({})", parameters.join(", ")))
        };

        let arrays: Vec<_> = kinds().map(|(index, kind)| column_as_array(input, index, kind)).collect::<Result<_>>()?;
        let values: Vec<_> = arrays.iter().map(Box::as_ref).collect();
        self.connection()?.query(statement.text, text, &values)
    }

    /// Closes the connection, because the next may reach another server.
    fn abandon(&mut self) {
        self.connection = None;
    }
}

fn column_as_array(rows: &[Row], index: usize, kind: &str) -> Result<Box<dyn ToSql + Sync>> {
    fn collect<T: FromSql + ToSql + Sync + 'static>(rows: &[Row], index: usize) -> Result<Box<dyn ToSql + Sync>> {
        Ok(Box::new(rows.iter().map(|row| row.get(index)).collect::<Result<Vec<Option<T>>>>()?))
    }

    match kind {
        "BIGINT" => collect::<i64>(rows, index),
        "FLOAT8" => collect::<f64>(rows, index),
        "TEXT" => collect::<String>(rows, index),
        "BYTEA" => collect::<Vec<u8>>(rows, index),
        _ => bail!("a statement has an input of the unknown type {kind}"),
    }
}

fn read_row(row: &tokio_postgres::Row) -> Result<Row> {
    let mut values = Vec::new();
    for (index, column) in row.columns().iter().enumerate() {
        values.push(match *column.type_() {
            Type::FLOAT8 => Value::from(row.try_get::<_, Option<f64>>(index)?),
            Type::TEXT => Value::from(row.try_get::<_, Option<String>>(index)?),
            Type::BYTEA => Value::from(row.try_get::<_, Option<Vec<u8>>>(index)?),
            _ => Value::from(row.try_get::<_, Option<i64>>(index)?),
        });
    }
    Ok(Row(values))
}
