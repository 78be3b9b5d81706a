//! Records: what `record.lua` is sent, and what its reply means.

use std::time::Duration;

use redis::{Cmd, FromRedisValue};

use super::RedisStore;
use super::connection::Script;
use crate::error::StoreError;
use crate::idempotency::{Ack, Claim, Completion, IdempotencyStore, Record, StoredValue};
use crate::key::Key;
use crate::store::StoreFuture;
use crate::stored_record::{Row, encode, whole_millis};

static RECORD: Script = Script::new(include_str!("record.lua"));

type Fields = (String, Vec<u8>, Vec<u8>, u32, bool, i64, Option<Vec<u8>>);

impl<V: StoredValue + 'static> IdempotencyStore<V> for RedisStore {
    fn claim(&self, claim: &Claim) -> StoreFuture<Record<V>> {
        let mut call = self.leasing_step("claim", claim);
        let fingerprint = claim.fingerprint().map(|fingerprint| fingerprint.to_bytes());
        call.arg(fingerprint.as_ref().map_or(&[][..], |bytes| bytes)).arg(claim.rerun_abandoned());
        self.send(call, record)
    }

    fn renew(&self, claim: &Claim) -> StoreFuture<Ack> {
        self.send(self.leasing_step("renew", claim), ack)
    }

    fn complete(&self, claim: &Claim, completion: Completion<V>) -> StoreFuture<Ack> {
        let mut call = self.expiring_step("complete", claim, claim.retention());
        match encode(completion) {
            Ok(value) => call.arg(value),
            Err(error) => return StoreFuture::ready(Err(error)),
        };
        self.send(call, ack)
    }

    fn release(&self, claim: &Claim) -> StoreFuture<()> {
        self.send(self.expiring_step("release", claim, claim.tombstone()), Ok)
    }

    fn abandon(&self, claim: &Claim) -> StoreFuture<()> {
        self.send(self.owner_step("abandon", claim), Ok)
    }

    fn lookup(&self, key: &Key) -> StoreFuture<Option<Record<V>>> {
        self.send(self.step("lookup", key), |fields: Option<_>| fields.map(record).transpose())
    }

    fn clear(&self, claim: &Claim) -> StoreFuture<()> {
        self.send(self.expiring_step("clear", claim, claim.tombstone()), Ok)
    }
}

impl RedisStore {
    fn step(&self, step: &str, key: &Key) -> Cmd {
        let mut call = RECORD.call(1);
        self.0.add_record_name(&mut call, key);
        call.arg(step);
        call
    }

    fn owner_step(&self, step: &str, claim: &Claim) -> Cmd {
        let mut call = self.step(step, claim.key());
        call.arg(&claim.token().to_bytes()[..]);
        call
    }

    fn expiring_step(&self, step: &str, claim: &Claim, span: Duration) -> Cmd {
        let mut call = self.owner_step(step, claim);
        call.arg(whole_millis(span));
        call
    }

    fn leasing_step(&self, step: &str, claim: &Claim) -> Cmd {
        let mut call = self.expiring_step(step, claim, claim.lease());
        call.arg(whole_millis(claim.running_retention()));
        call
    }

    fn send<Reply: FromRedisValue + Send + 'static, T: 'static>(
        &self,
        call: Cmd,
        read: fn(Reply) -> Result<T, StoreError>,
    ) -> StoreFuture<T> {
        let mut connection = self.0.connection.clone();
        StoreFuture::new(async move { read(connection.run(&RECORD, &call).await?) })
    }
}

fn ack(held: bool) -> Result<Ack, StoreError> {
    Ok(if held { Ack::Accepted } else { Ack::Stale })
}

fn record<V: StoredValue>(fields: Fields) -> Result<Record<V>, StoreError> {
    let (state, owner, fingerprint, runs, rerun, expires_in_millis, value) = fields;
    let fingerprint = Some(fingerprint).filter(|bytes| !bytes.is_empty());
    Row { state, owner, fingerprint, runs, rerun, expires_in_millis, value }.decode()
}
