use std::collections::BTreeMap;

use tower_steady::idempotency::{IdempotencyStore, StoredValue};
use tower_steady::key::Key;
use tower_steady::redis::RedisStore;

use crate::network::fixture::{Record, digest};
use crate::network::{Backend, NAMESPACE};
use crate::servers::redis::{Redis, connect, url};

pub(super) async fn store_on(port: u16) -> RedisStore {
    RedisStore::new(connect(&url(port)).await, NAMESPACE)
}

impl Backend for Redis {
    const MODULE: &str = "redis";

    fn start() -> Self {
        Self::start_persistent()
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
        store_on(port).await
    }

    fn name_on_the_wire(key: &Key) -> Vec<u8> {
        digest(key).into()
    }

    async fn plant(&self, record: &Record) {
        let bytes = |text: &str| hex::decode(text).unwrap();
        let mut set = redis::cmd("HSET");
        set.arg(format!("steady:idempotency:{}", record.digest))
            .arg(("format", record.format, "state", &record.state, "owner", bytes(&record.owner)))
            .arg(("fingerprint", bytes(record.fingerprint.as_deref().unwrap_or_default())))
            .arg(("runs", record.runs, "rerun", record.rerun, "lease_until", record.lease_until))
            .arg(("retired", bytes(&record.retired.concat())))
            .arg(record.value.as_ref().map(|value| ("value", bytes(value))));
        self.query::<()>(&set);
    }

    async fn dig(&self, digest: &str) -> Record {
        let fields: BTreeMap<String, Vec<u8>> =
            self.run(&["HGETALL", &format!("steady:idempotency:{digest}")]);
        let text = |name: &str| str::from_utf8(&fields[name]).unwrap();
        let retired = fields.get("retired").into_iter().flat_map(|tokens| tokens.chunks(16));
        Record {
            digest: digest.into(),
            format: text("format").parse().unwrap(),
            state: text("state").into(),
            owner: hex::encode(&fields["owner"]),
            fingerprint: Some(hex::encode(&fields["fingerprint"])).filter(|text| !text.is_empty()),
            runs: text("runs").parse().unwrap(),
            rerun: text("rerun") == "1",
            lease_until: text("lease_until").parse().unwrap(),
            retired: retired.map(hex::encode).collect(),
            value: fields.get("value").map(hex::encode),
        }
    }
}
