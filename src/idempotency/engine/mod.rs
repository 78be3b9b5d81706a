//! The one state machine behind every idempotency layer.
//!
//! An adapter describes its work through [`Work`] and [`Job`], and polls a [`Call`].

mod attempt;
mod call;
mod gate;
mod lease;
#[cfg(test)]
mod races;
mod running;
mod settings;
mod settle;
mod work;

use std::fmt;
use std::sync::Arc;

pub(crate) use call::{Call, Outcome};
use gate::{Gates, News};
pub(crate) use settings::{Settings, engine_setters, operator_methods};
pub use work::Run;
pub(crate) use work::{Ending, Job, Judged, ReadyService, Work};

use super::{Claim, IdempotencyStore, Record, RecordState, Token};
use crate::error::StoreError;
use crate::event::IdempotencyEvent;
use crate::key::Key;
use crate::store::StoreFuture;
use crate::time::Clock;
use crate::util::sync::atomic::AtomicUsize;

/// What all calls through one layer share.
pub(crate) struct Engine<V> {
    settings: Settings<V>,
    gates: Gates,
    /// How many releases of unused claims are being retried at length.
    patient_releases: AtomicUsize,
}

impl<V: Clone + Send + 'static> Engine<V> {
    pub(crate) fn new(settings: Settings<V>) -> Arc<Self> {
        let gates = Gates::new(&settings.hooks.clock);
        Arc::new(Self { settings, gates, patient_releases: AtomicUsize::new(0) })
    }

    pub(crate) async fn lookup(&self, key: Key) -> Result<Option<Record<V>>, StoreError> {
        let record = self.timed(self.store().lookup(&key)).await?;
        Ok(record.filter(|record| !matches!(record.state(), RecordState::Released)))
    }

    pub(crate) async fn clear(&self, key: Key) -> Result<bool, StoreError> {
        let Some(owner) = self.lookup(key.clone()).await?.map(|record| record.owner()) else {
            return Ok(false);
        };
        self.free(&Claim::new(key, owner)).await?;
        Ok(true)
    }

    pub(crate) async fn clear_abandoned(&self, key: Key) -> Result<bool, StoreError> {
        let is_abandoned = |record: &Record<V>| matches!(record.state(), RecordState::Abandoned);
        let Some(owner) = self.lookup(key.clone()).await?.filter(is_abandoned).map(|r| r.owner())
        else {
            return Ok(false);
        };
        // Unlike a clear, a release spares a result that has come in since. It also turns away any
        // later one, so what the second look shows of this owner is final.
        let claim = Claim::new(key.clone(), owner);
        self.timed(self.store().release(&claim)).await?;
        let stays = |record: Record<V>| match record.owner() == owner {
            true => !is_abandoned(&record),
            false => record.is_rerun(),
        };
        if self.lookup(key).await?.is_some_and(stays) {
            return Ok(false);
        }
        // A release leaves a rerun abandoned.
        self.free(&claim).await?;
        Ok(true)
    }

    async fn free(&self, claim: &Claim) -> Result<(), StoreError> {
        self.timed(self.store().clear(claim)).await?;
        self.gates.announce(&mut self.gates.place(claim.key()), claim.token(), News::Freed);
        Ok(())
    }
}

impl<V> Engine<V> {
    pub(crate) fn clock(&self) -> &Clock {
        &self.settings.hooks.clock
    }

    pub(crate) fn emit<'a>(&self, event: IdempotencyEvent<'a>) {
        self.settings.hooks.emit(|| event);
    }

    pub(crate) fn waiter_count(&self) -> usize {
        self.gates.waiters()
    }

    pub(crate) fn key_count(&self) -> usize {
        self.gates.keys()
    }

    fn store(&self) -> &dyn IdempotencyStore<V> {
        &*self.settings.store
    }

    fn timed<T>(&self, call: StoreFuture<T>) -> StoreFuture<T> {
        call.within(self.settings.store_timeout, self.clock())
    }

    fn new_token(&self) -> Token {
        Token::from_bytes(self.clock().random_u128().to_le_bytes())
    }
}

impl<V> fmt::Debug for Engine<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
