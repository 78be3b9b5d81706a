use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sqlx::pool::PoolConnection;
use sqlx::{PgConnection, PgPool, Postgres, Row};

use super::PostgresPool;
use super::pool::{fetch, store_error};
use super::sql::{self, Statements};
use super::table::Table;
use crate::error::{ConfigError, StoreError};

const DEFAULT_MAX_CLEANUP_ROWS: usize = 256;

/// Rows are deleted this many times as fast as claims can add them, so a backlog shrinks.
const CLEANUP_ROWS_PER_CLAIM: usize = 4;

/// A store for idempotency records. Clones share the pool.
///
/// Every call is one statement, on the database's clock. An expired row counts as gone at once,
/// and is deleted in a small batch as the store is used.
#[derive(Clone)]
pub struct PostgresStore(pub(super) Arc<Shared>);

pub(super) struct Shared {
    settings: PostgresStoreBuilder,
    pub(super) sql: Statements,
    claims: AtomicUsize,
}

/// The settings of a [`PostgresStore`].
#[derive(Clone)]
#[must_use = "call `build` to get the store"]
pub struct PostgresStoreBuilder {
    pool: PgPool,
    namespace: String,
    table: Table,
    max_cleanup_rows: usize,
}

impl PostgresStore {
    /// A store with the default settings.
    ///
    /// Stores with the same `namespace` share their records, and any number of namespaces can
    /// share a table. Never change it: the records under the old one would no longer be found.
    pub fn new(pool: impl PostgresPool, namespace: impl Into<String>) -> Self {
        Self::builder(pool, namespace).build()
    }

    /// A store with other settings. The arguments are those of [`new`](Self::new).
    pub fn builder(pool: impl PostgresPool, namespace: impl Into<String>) -> PostgresStoreBuilder {
        PostgresStoreBuilder {
            pool: pool.into_pool().0,
            namespace: namespace.into(),
            table: Table::default(),
            max_cleanup_rows: DEFAULT_MAX_CLEANUP_ROWS,
        }
    }

    /// The SQL that creates this store's table and index, for a migration of your own.
    #[must_use]
    pub fn schema(&self) -> String {
        sql::schema(&self.0.settings.table)
    }

    /// Creates the table unless it exists. Every replica may call this as it starts.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached, or the table is missing and this role may not create it.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        let PostgresStoreBuilder { pool, table, .. } = &self.0.settings;
        // Even with `IF NOT EXISTS`, the statements need rights and would lock out other replicas.
        let missing = sqlx::query_scalar("SELECT to_regclass($1) IS NULL").bind(table.to_string());
        if missing.fetch_one(pool).await.map_err(store_error)? {
            sqlx::raw_sql(sql::create_schema(table)).execute(pool).await.map_err(store_error)?;
        }
        Ok(())
    }

    /// Deletes up to `max_rows` expired rows of any namespace, and returns how many there were.
    ///
    /// Claims do this by themselves. Call it to clean a table that is no longer used, or to clean
    /// on your own schedule with [`max_cleanup_rows`](PostgresStoreBuilder::max_cleanup_rows) at 0.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached or refuses the statement.
    pub async fn delete_expired(&self, max_rows: usize) -> Result<usize, StoreError> {
        self.0.delete_expired(&mut *self.0.connection().await?, max_rows).await
    }
}

impl PostgresStoreBuilder {
    /// The table, as `name` or `schema.name` (default `steady_idempotency`). Case is ignored.
    ///
    /// # Errors
    ///
    /// Unless each part is made of letters, digits and underscores, 52 at most for the name.
    pub fn table(mut self, table: &str) -> Result<Self, ConfigError> {
        self.table = Table::parse(table)?;
        Ok(self)
    }

    /// The most expired rows that one claim deletes before it goes ahead (default 256).
    ///
    /// One claim in every `max / 4` does so. With 0, only
    /// [`delete_expired`](PostgresStore::delete_expired) deletes rows.
    pub fn max_cleanup_rows(mut self, max: usize) -> Self {
        self.max_cleanup_rows = max;
        self
    }

    /// Makes the store. It sends nothing until it is used.
    #[must_use]
    pub fn build(self) -> PostgresStore {
        let sql = Statements::on(&self.table);
        PostgresStore(Arc::new(Shared { settings: self, sql, claims: AtomicUsize::new(0) }))
    }
}

impl Shared {
    pub(super) fn namespace(&self) -> &str {
        &self.settings.namespace
    }

    pub(super) async fn connection(&self) -> Result<PoolConnection<Postgres>, StoreError> {
        self.settings.pool.acquire().await.map_err(store_error)
    }

    /// Runs before a claim, so that a deadline that passes here leaves no key taken.
    pub(super) async fn clean_if_due(
        &self,
        connection: &mut PgConnection,
    ) -> Result<(), StoreError> {
        let max_rows = self.settings.max_cleanup_rows;
        let interval = (max_rows / CLEANUP_ROWS_PER_CLAIM).max(1);
        if max_rows > 0 && self.claims.fetch_add(1, Ordering::Relaxed).is_multiple_of(interval) {
            self.delete_expired(connection, max_rows).await?;
        }
        Ok(())
    }

    async fn delete_expired(
        &self,
        connection: &mut PgConnection,
        max_rows: usize,
    ) -> Result<usize, StoreError> {
        let limit = i64::try_from(max_rows).unwrap_or(i64::MAX);
        let row = fetch(connection, || sqlx::query(self.sql.delete_expired.clone()).bind(limit));
        let deleted: i64 = row.await?.map_or(Ok(0), |row| row.try_get(0)).map_err(store_error)?;
        Ok(deleted as usize)
    }
}

impl PostgresStoreBuilder {
    fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("namespace", &self.namespace)
            .field("table", &format_args!("{}", self.table))
            .field("max_cleanup_rows", &self.max_cleanup_rows)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.settings.describe("PostgresStore", f)
    }
}

impl fmt::Debug for PostgresStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("PostgresStoreBuilder", f)
    }
}
