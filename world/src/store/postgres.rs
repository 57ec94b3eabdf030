//! PostgreSQL, in which a cluster keeps a world.

use std::collections::hash_map::Entry;
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::HashMap;
use postgres::types::{ToSql, Type};
use postgres::{Client, Config, NoTls, Statement};

use super::sql::{self, Row, Sql, VERSION, Value};
use crate::wire::Secret;

/// How long a server may be silent before the connection is given up.
const SERVER_TIMEOUT: Duration = Duration::from_secs(5);

/// The time between TCP keep-alive probes, and before the first.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// The time between two tries to reconnect.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// The settings of each connection. A store that is cut off in a transaction holds the lock on the fence's row, which
/// the next store needs, so the server is told to end such a transaction soon.
const SESSION_SETTINGS: &str = "SET search_path = net64_world; SET idle_in_transaction_session_timeout = '2s'";

/// Takes the lock under which the schema is created, since hosts may start together. The number spells "Nt64".
const LOCK_SCHEMA: &str = "SELECT pg_advisory_xact_lock(1316238900)";

pub(super) struct Postgres {
    config: Config,
    client: Client,
    statements: HashMap<&'static str, Statement>,
    warn: fn(&anyhow::Error),
}

fn open_connection(config: &Config) -> Result<Client> {
    let mut client = config.connect(NoTls)?;
    client.batch_execute(SESSION_SETTINGS)?;
    Ok(client)
}

/// Connects to a database, and returns the connection with the world's secret. If the database has no world, one is
/// created with this seed and this secret.
pub(super) fn connect(url: &str, seed: u64, secret: &Secret, warn: fn(&anyhow::Error)) -> Result<(Postgres, Secret)> {
    let mut config: Config = url.parse()?;
    config
        .connect_timeout(SERVER_TIMEOUT)
        .tcp_user_timeout(SERVER_TIMEOUT)
        .keepalives_idle(KEEPALIVE_INTERVAL)
        .keepalives_interval(KEEPALIVE_INTERVAL);
    let mut client = open_connection(&config)?;

    let mut transaction = client.transaction()?;
    transaction.batch_execute(LOCK_SCHEMA)?;
    if transaction.query_opt("SELECT FROM pg_namespace WHERE nspname = 'net64_world'", &[])?.is_none() {
        transaction.batch_execute(include_str!("postgres.sql"))?;
        transaction
            .execute("INSERT INTO world VALUES ($1, 0, $2, $3)", &[&(seed as i64), &VERSION, &secret.to_hex()])?;
    }
    sql::check_version(transaction.query_one("SELECT version FROM world", &[])?.try_get(0)?)?;
    let secret = Secret::from_hex(transaction.query_one("SELECT secret FROM world", &[])?.try_get(0)?);
    transaction.commit()?;

    let secret = secret.context("its secret is not 64 hexadecimal digits")?;
    Ok((Postgres { config, client, statements: HashMap::default(), warn }, secret))
}

impl Sql for Postgres {
    fn query(&mut self, statement: &'static str, values: &[Value]) -> Result<Vec<Row>> {
        let statement = match self.statements.entry(statement) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.client.prepare(&statement.replace('?', "$"))?),
        };
        let values: Vec<_> = values.iter().zip(statement.params()).map(|(value, kind)| bind(value, kind)).collect();
        self.client.query(&*statement, &values)?.iter().map(read_row).collect()
    }

    /// Reconnects, however long the server takes to come back. Play goes on meanwhile.
    fn recover(&mut self, error: anyhow::Error) -> Result<()> {
        (self.warn)(&error);
        self.statements.clear();
        self.client = loop {
            std::thread::sleep(RETRY_INTERVAL);
            if let Ok(client) = open_connection(&self.config) {
                break client;
            }
        };
        Ok(())
    }
}

/// Converts a row of a result. Every column that the store reads is a `FLOAT8` or a `BIGINT`.
fn read_row(row: &postgres::Row) -> Result<Row> {
    let mut values = Vec::new();
    for (index, column) in row.columns().iter().enumerate() {
        values.push(match *column.type_() {
            Type::FLOAT8 => Value::from(row.try_get::<_, Option<f64>>(index)?),
            _ => Value::from(row.try_get::<_, Option<i64>>(index)?),
        });
    }
    Ok(Row(values))
}

/// Converts a value for a parameter of type `kind`. PostgreSQL needs even a null to have the right type.
fn bind<'a>(value: &'a Value, kind: &Type) -> &'a (dyn ToSql + Sync) {
    match value {
        Value::Null if *kind == Type::FLOAT8 => &None::<f64>,
        Value::Null => &None::<i64>,
        Value::Integer(number) => number,
        Value::Real(number) => number,
        Value::Text(text) => text,
        Value::Blob(bytes) => bytes,
    }
}
