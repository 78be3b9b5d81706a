//! Records: what each statement is sent, and what its row means.

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{Postgres, Row as _, SqlStr};

use super::PostgresStore;
use super::pool::{MAX_ATTEMPTS, fetch, store_error};
use super::sql::FORMAT;
use crate::error::{StoreError, StoreErrorKind};
use crate::idempotency::{Ack, Claim, Completion, IdempotencyStore, Record, StoredValue};
use crate::key::Key;
use crate::store::StoreFuture;
use crate::stored_record::{Row, encode, unreadable, whole_millis};

type Statement = Query<'static, Postgres, PgArguments>;

impl<V: StoredValue + 'static> IdempotencyStore<V> for PostgresStore {
    fn claim(&self, claim: &Claim) -> StoreFuture<Record<V>> {
        let leasing = self.leasing(&self.0.sql.claim, claim);
        let fingerprint = claim.fingerprint().map(|fingerprint| fingerprint.to_bytes());
        let (shared, may_rerun) = (self.0.clone(), claim.rerun_abandoned());
        StoreFuture::new(async move {
            let mut connection = shared.connection().await?;
            shared.clean_if_due(&mut connection).await?;
            let statement = || leasing().bind(fingerprint).bind(may_rerun);
            for _ in 0..MAX_ATTEMPTS {
                if let Some(row) = fetch(&mut connection, statement).await? {
                    return record(row);
                }
            }
            Err(StoreError::new(StoreErrorKind::Unavailable, "the record kept changing"))
        })
    }

    fn renew(&self, claim: &Claim) -> StoreFuture<Ack> {
        self.send(self.leasing(&self.0.sql.renew, claim), ack)
    }

    fn complete(&self, claim: &Claim, completion: Completion<V>) -> StoreFuture<Ack> {
        let value = match encode(completion) {
            Ok(value) => value,
            Err(error) => return StoreFuture::ready(Err(error)),
        };
        let statement = self.for_owner(&self.0.sql.complete, claim);
        let retention = whole_millis(claim.retention());
        self.send(move || statement().bind(retention).bind(&value), ack)
    }

    fn release(&self, claim: &Claim) -> StoreFuture<()> {
        self.retire(&self.0.sql.release, claim)
    }

    fn abandon(&self, claim: &Claim) -> StoreFuture<()> {
        self.send(self.for_owner(&self.0.sql.abandon, claim), |row| ack(row).map(drop))
    }

    fn lookup(&self, key: &Key) -> StoreFuture<Option<Record<V>>> {
        self.send(self.for_key(&self.0.sql.lookup, key), |row| row.map(record).transpose())
    }

    fn clear(&self, claim: &Claim) -> StoreFuture<()> {
        self.retire(&self.0.sql.clear, claim)
    }
}

// A statement is a closure, because sending one uses it up and it may be sent again.
impl PostgresStore {
    fn for_key(&self, sql: &SqlStr, key: &Key) -> impl Fn() -> Statement + use<> {
        let (sql, key) = (sql.clone(), key.digest(self.0.namespace()));
        move || sqlx::query(sql.clone()).bind(key)
    }

    fn for_owner(&self, sql: &SqlStr, claim: &Claim) -> impl Fn() -> Statement + use<> {
        let (statement, token) = (self.for_key(sql, claim.key()), claim.token().to_bytes());
        move || statement().bind(token)
    }

    fn leasing(&self, sql: &SqlStr, claim: &Claim) -> impl Fn() -> Statement + use<> {
        let statement = self.for_owner(sql, claim);
        let [lease, retention] = [claim.lease(), claim.running_retention()].map(whole_millis);
        move || statement().bind(lease).bind(retention)
    }

    fn retire(&self, sql: &SqlStr, claim: &Claim) -> StoreFuture<()> {
        let (statement, tombstone) = (self.for_owner(sql, claim), whole_millis(claim.tombstone()));
        self.send(move || statement().bind(tombstone), |row| ack(row).map(drop))
    }

    fn send<T: 'static>(
        &self,
        statement: impl Fn() -> Statement + Send + 'static,
        read: fn(Option<PgRow>) -> Result<T, StoreError>,
    ) -> StoreFuture<T> {
        let shared = self.0.clone();
        StoreFuture::new(async move {
            let mut connection = shared.connection().await?;
            read(fetch(&mut connection, statement).await?)
        })
    }
}

fn check_format(row: &PgRow) -> Result<(), StoreError> {
    match row.try_get("format").map_err(store_error)? {
        FORMAT => Ok(()),
        other => Err(unreadable(format!("the record is in format {other}, not {FORMAT}"))),
    }
}

fn ack(row: Option<PgRow>) -> Result<Ack, StoreError> {
    let Some(row) = row else { return Ok(Ack::Stale) };
    check_format(&row)?;
    Ok(if row.try_get("held").map_err(store_error)? { Ack::Accepted } else { Ack::Stale })
}

fn record<V: StoredValue>(row: PgRow) -> Result<Record<V>, StoreError> {
    check_format(&row)?;
    columns(&row).map_err(store_error)?.decode()
}

fn columns(row: &PgRow) -> sqlx::Result<Row> {
    Ok(Row {
        state: row.try_get("state")?,
        owner: row.try_get("owner")?,
        fingerprint: row.try_get("fingerprint")?,
        runs: row.try_get::<i32, _>("runs")?.unsigned_abs(),
        rerun: row.try_get("rerun")?,
        expires_in_millis: row.try_get("expires_in")?,
        value: row.try_get("value")?,
    })
}
