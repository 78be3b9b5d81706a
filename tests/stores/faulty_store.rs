use std::time::Duration;

use tower_steady::idempotency::{self, IdempotencyStore, RecordState};
use tower_steady::rate_limit::{Check, LimitStore, MemoryStore};
use tower_steady::testing::{FaultyStore, FaultyStoreBuilder, MiniExecutor, StoreFault};

use crate::support::{claim, one_of};

const BURST: u64 = 10_000;
const SECOND: Duration = Duration::from_secs(1);

fn builder(executor: &MiniExecutor) -> FaultyStoreBuilder<MemoryStore> {
    let memory = MemoryStore::builder().clock(executor.clock()).build();
    FaultyStore::builder(memory, executor.clock(), executor.spawner())
}

fn applied(executor: &MiniExecutor, store: &FaultyStore<MemoryStore>) -> u64 {
    let check = one_of(BURST, "key");
    let read = store.get_ref().acquire(&[Check::new(check.key().clone(), check.quota(), 0)]);
    BURST - executor.block_on(read).unwrap().outcomes()[0].remaining()
}

#[test]
fn each_fault_does_what_it_says() {
    // The answer is the number of tokens that it shows as spent, or `Err` if the call failed.
    for (fault, early, late) in [
        (StoreFault::Fail, (Some(Err(())), 0), (None, 0)),
        (StoreFault::Hang, (None, 0), (None, 0)),
        (StoreFault::LoseReply, (Some(Err(())), 1), (None, 1)),
        (StoreFault::DelayReply, (None, 1), (Some(Ok(1)), 1)),
        (StoreFault::Duplicate, (Some(Ok(2)), 2), (None, 2)),
        (StoreFault::DuplicateLate, (Some(Ok(1)), 1), (None, 2)),
        (StoreFault::ApplyLate, (Some(Err(())), 0), (None, 1)),
    ] {
        let executor = MiniExecutor::new();
        let store = builder(&executor).build();
        store.inject(fault);
        let call = store.acquire(&[one_of(BURST, "key")]);
        let (answer, mut answered) = futures::channel::oneshot::channel();
        let _task = executor.spawn(async move {
            answer.send(call.await.map(|d| BURST - d.outcomes()[0].remaining()).map_err(drop))
        });
        let mut seen = || (answered.try_recv().ok().flatten(), applied(&executor, &store));

        executor.advance(5 * SECOND - Duration::from_nanos(1));
        assert_eq!(seen(), early, "{fault:?}");
        executor.advance(Duration::from_nanos(1));
        assert_eq!(seen(), late, "{fault:?}");
        assert_eq!((store.calls(), store.count(fault)), (1, 1));
    }
}

#[test]
fn an_injected_fault_outranks_an_outage_which_outranks_chance() {
    let executor = MiniExecutor::new();
    let store = builder(&executor).chance(StoreFault::Duplicate, 1.0).build();
    let call = || executor.block_on(store.clone().acquire(&[one_of(BURST, "key")])).is_ok();
    store.inject(None);
    store.inject(StoreFault::LoseReply);
    store.begin_outage(StoreFault::Fail);
    assert_eq!([call(), call(), call(), call()], [true, false, false, false]);
    store.end_outage();
    assert!(call());
    let faults = [StoreFault::LoseReply, StoreFault::Fail, StoreFault::Duplicate, StoreFault::Hang];
    assert_eq!(faults.map(|fault| store.count(fault)), [1, 2, 1, 0]);
    assert_eq!((store.calls(), applied(&executor, &store)), (5, 4));
}

#[test]
fn chance_and_delay_follow_the_seed() {
    let run = |seed| {
        let executor = MiniExecutor::seeded(seed);
        let store = builder(&executor).chance(StoreFault::Fail, 0.25).max_delay(SECOND).build();
        for _ in 0..400 {
            drop(executor.block_on(store.acquire(&[one_of(BURST, "key")])));
        }
        (store.count(StoreFault::Fail), executor.elapsed())
    };
    let (failed, elapsed) = run(1);
    assert!((70..130).contains(&failed), "{failed}");
    assert!((300..400).contains(&elapsed.as_secs()), "{elapsed:?}");
    assert_eq!(run(1), (failed, elapsed));
    assert_ne!(run(2), (failed, elapsed));
}

#[test]
fn a_claim_can_arrive_after_its_caller_gave_up() {
    let executor = MiniExecutor::new();
    let memory = idempotency::MemoryStore::<u8>::builder().clock(executor.clock()).build();
    let store = FaultyStore::builder(memory, executor.clock(), executor.spawner());
    let (store, claim) = (store.lateness(SECOND).build(), claim("order", 1));
    let state = || executor.block_on(store.lookup(claim.key())).unwrap().map(|r| r.into_state());

    store.inject(StoreFault::ApplyLate);
    assert!(executor.block_on(store.claim(&claim)).is_err());
    assert_eq!(state(), None);
    executor.advance(SECOND);
    assert_eq!(state(), Some(RecordState::Running));
}
