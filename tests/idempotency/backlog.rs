//! A memory store that has been idle while many of its records expired.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::rig::*;

/// A value that makes a call of its own when the store drops it.
#[derive(Clone)]
struct Witness(Arc<dyn Fn() + Send + Sync>);

impl Drop for Witness {
    fn drop(&mut self) {
        (self.0)();
    }
}

#[test]
fn a_full_scope_lets_other_calls_in_while_it_waits_for_older_records_to_go() {
    let executor = MiniExecutor::new();
    let store = MemoryStore::builder().clock(executor.clock()).max_records_per_scope(1).build();
    let claim = |scope: u32, key: &str| {
        Claim::new(Key::scoped(scope, key), Token::from_bytes([1; 16])).with_retention(secs(60))
    };
    let got_in = Arc::new(AtomicBool::new(false));
    let (other, seen, new_key) = (store.clone(), got_in.clone(), Key::scoped(999, "new"));
    let witness = Witness(Arc::new(move || {
        seen.store(block_on(other.lookup(&new_key)).unwrap().is_none(), Relaxed);
    }));
    let mut witness = Some(witness);
    for scope in 0..1000 {
        block_on(store.claim(&claim(scope, "old"))).unwrap();
        block_on(store.complete(&claim(scope, "old"), Completion::new(witness.take()))).unwrap();
    }
    executor.advance(secs(60));

    let record = block_on(store.claim(&claim(999, "new"))).unwrap();
    assert!(matches!(record.state(), RecordState::Running));
    assert!(got_in.load(Relaxed), "the lock was held from the first expiry to the grant");
    assert_eq!(store.record_count(), 1);
}
