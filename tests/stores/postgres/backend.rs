use tower_steady::idempotency::{IdempotencyStore, StoredValue};
use tower_steady::key::Key;

use crate::network::fixture::Record;
use crate::network::{Backend, NAMESPACE};
use crate::servers::postgres::{Postgres, connect, url};

pub(super) const SCHEMA: &str = include_str!("../fixtures/format_1.sql");

impl Backend for Postgres {
    const MODULE: &str = "postgres";

    fn start() -> Self {
        Self::start()
    }

    fn port(&self) -> u16 {
        self.port()
    }

    fn kill(&mut self) {
        self.kill();
    }

    fn restart(&mut self) {
        self.restart();
    }

    async fn open<V: StoredValue + 'static>(port: u16) -> impl IdempotencyStore<V> {
        super::store(connect(&url(port)).await).await
    }

    fn name_on_the_wire(key: &Key) -> Vec<u8> {
        key.digest(NAMESPACE).into()
    }

    async fn plant(&self, record: &Record) {
        let pool = self.connect().await;
        sqlx::raw_sql(SCHEMA).execute(&pool).await.unwrap();
        let bytes = |text: &String| hex::decode(text).unwrap();
        let insert = "INSERT INTO steady_idempotency VALUES
            ($1, $2, $3, $4, $5, $6, $7, to_timestamp($8 / 1000), now() + '1 day', $9, $10)";
        let insert = sqlx::query(insert)
            .bind(bytes(&record.digest))
            .bind(record.format)
            .bind(&record.state)
            .bind(bytes(&record.owner))
            .bind(record.fingerprint.as_ref().map(bytes))
            .bind(record.runs)
            .bind(record.rerun)
            .bind(record.lease_until)
            .bind(record.retired.iter().map(bytes).collect::<Vec<_>>())
            .bind(record.value.as_ref().map(bytes));
        insert.execute(&pool).await.unwrap();
    }

    async fn dig(&self, digest: &str) -> Record {
        let select = "SELECT row_to_json(r)::text FROM (
            SELECT $1 AS digest, format, state, encode(owner, 'hex') AS owner, runs, rerun,
                encode(fingerprint, 'hex') AS fingerprint, encode(value, 'hex') AS value,
                (extract(epoch FROM lease_until) * 1000)::bigint AS lease_until,
                ARRAY(SELECT encode(unnest(retired), 'hex')) AS retired
            FROM steady_idempotency WHERE key = decode($1, 'hex')) AS r";
        let select = sqlx::query_scalar(select).bind(digest);
        let json: String = select.fetch_one(&self.connect().await).await.unwrap();
        serde_json::from_str(&json).unwrap()
    }
}
