//! A network store beside the memory store, and in front of a record that it cannot read.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tower_steady::error::{StoreError, StoreErrorKind};
use tower_steady::idempotency::{Claim, Completion, Fingerprint, MemoryStore, Record};
use tower_steady::key::Key;
use tower_steady::testing::MiniExecutor;

use super::Records;
use crate::support::claim;

const HOUR: Duration = Duration::from_secs(3600);
const STEPS: usize = 7;

fn describe(record: Record<String>) -> String {
    let (owner, fingerprint) = (record.owner().to_bytes(), record.fingerprint());
    let hours = (record.expires_in() + HOUR / 2).as_secs() / 3600;
    let facts =
        (owner[0], fingerprint.map(Fingerprint::to_bytes), record.runs(), record.is_rerun());
    let value = match record.state() {
        tower_steady::idempotency::RecordState::Done(value) => value,
        _ => "",
    };
    format!("{:?} {value} {facts:?} {hours}h", record.state())
}

async fn apply(
    store: &Records,
    step: usize,
    claim: &Claim,
    value: Option<String>,
) -> Result<String, StoreError> {
    Ok(match step {
        0 => format!("{:?}", store.renew(claim).await?),
        1 => format!("{:?}", store.complete(claim, Completion::new(value)).await?),
        2 => format!("{:?}", store.release(claim).await?),
        3 => format!("{:?}", store.abandon(claim).await?),
        4 => format!("{:?}", store.clear(claim).await?),
        5 => format!("{:?}", store.lookup(claim.key()).await?.map(describe)),
        _ => describe(store.claim(claim).await?),
    })
}

/// Random commands, in any order, get the same answers and leave the same record.
pub(crate) async fn agree_with_memory(store: &Records) {
    let clock = MiniExecutor::new().clock();
    let memory = MemoryStore::builder().clock(clock).build();
    for seed in 0..60 {
        let mut rng = StdRng::seed_from_u64(seed);
        for turn in 0..14 {
            let step = rng.random_range(0..STEPS + 3);
            let request = rng.random_range(0..3);
            let claim = claim(("random", seed), rng.random_range(0..2) + turn / 4)
                .with_fingerprint((request > 0).then(|| Fingerprint::new(request)))
                .with_rerun_abandoned(rng.random_bool(0.7))
                .with_lease(HOUR * rng.random_range(1..4))
                .with_retention(HOUR * rng.random_range(1..9))
                .with_tombstone(HOUR * rng.random_range(1..9));
            let value = rng.random_bool(0.8).then(|| turn.to_string());
            for step in [step, 5] {
                let expected = apply(&memory, step, &claim, value.clone()).await.unwrap();
                let found = apply(store, step, &claim, value.clone()).await.unwrap();
                assert_eq!(found, expected, "seed {seed}, turn {turn}, step {step}");
            }
        }
    }
}

/// Every command on `key` fails as unreadable.
pub(crate) async fn is_unreadable(store: &Records, key: &Key) {
    for step in 0..STEPS {
        let claim = claim(key, 1).with_rerun_abandoned(true);
        let error = apply(store, step, &claim, None).await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Unreadable, "step {step}: {error:?}");
    }
}
