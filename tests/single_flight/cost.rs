//! Allocations, polls and timers, which do not depend on timing.

use std::future::ready;

use allocation_counter::measure;
use tower::service_fn;

use super::*;

#[test]
fn a_call_with_no_waiter_allocates_its_flight_and_its_work_and_clones_nothing() {
    struct NeverCloned;
    impl Clone for NeverCloned {
        fn clone(&self) -> Self {
            panic!("cloned")
        }
    }
    let witness = NeverCloned;
    let inner = service_fn(move |_: u64| {
        let _in_the_service = &witness;
        ready(io::Result::Ok(NeverCloned))
    });
    let mut service = SingleFlightLayer::new(|key: &u64| Some(*key)).layer(inner);
    let mut call = || assert!(poll_once(&mut call_now(&mut service, 1)).is_ready());
    call();

    let allocations = measure(call);
    assert_eq!((allocations.count_total, allocations.bytes_current), (2, 0));
}

#[test]
fn waiters_share_one_timer_and_are_polled_twice() {
    let rig = Rig::new([ok(1, 50)]);
    let calls = rig.spawn_many(2_000, "a");
    rig.executor.run_until_stalled();
    assert_eq!(rig.executor.live_timers(), 3, "the work's, the deadline and the watchdog");

    rig.finishes_at(ms(50));
    assert!(calls.iter().all(|call| call.polls() == 2));
}

#[test]
fn waiters_allocate_only_as_their_table_doubles() {
    let executor = MiniExecutor::new();
    let inner = service_fn(|_| std::future::pending::<io::Result<u32>>());
    let mut service = builder(&executor).build().layer(inner);
    let mut calls = Vec::with_capacity(10_000);
    let allocations = measure(|| {
        calls.extend((0..10_000).map(|_| call_now(&mut service, "a")));
        assert!(calls.iter_mut().all(|call| poll_once(call).is_pending()));
    });
    assert!(allocations.count_total < 30, "{allocations:?}");
}

#[test]
fn work_that_wakes_often_does_not_poll_the_crowd_each_time() {
    let executor = MiniExecutor::new();
    let inner = service_fn(|_| async {
        tower_steady::testing::yield_times(500).await;
        io::Result::Ok(1)
    });
    let mut service = builder(&executor).build().layer(inner);
    for _ in 0..1_000 {
        executor.spawn(call_now(&mut service, "a"));
    }
    assert_eq!(executor.run(), 1_000);
    assert!(executor.stats().polls <= 2 * 1_000 + 2 * 500, "{:?}", executor.stats());
}

#[test]
fn a_long_chain_of_failures_does_not_poll_the_crowd_each_time() {
    let micros = |_| Reply::err(io::Error::other("down")).after(Duration::from_micros(10));
    let rig = Rig::new((0..1_000).map(micros));
    let _calls = rig.spawn_many(1_000, "a");
    rig.finishes_at(ms(10));
    assert!(rig.executor.stats().polls <= 4 * 1_000, "{:?}", rig.executor.stats());
}

#[test]
fn a_burst_of_keys_leaves_no_large_table_behind() {
    let inner = service_fn(|_| std::future::pending::<io::Result<()>>());
    let mut service = SingleFlightLayer::new(|key: &u32| Some(*key)).layer(inner);
    let burst = || drop((0..20_000).map(|key| call_now(&mut service, key)).collect::<Vec<_>>());
    assert_eq!(measure(burst).bytes_current, 0);
}

#[test]
fn closures_that_wait_are_polled_twice_and_allocate_only_as_their_table_doubles() {
    let executor = MiniExecutor::new();
    let group = tower_steady::single_flight::FlightGroup::builder().clock(executor.clock()).build();
    let call = || {
        let sleep = executor.clock().sleep(ms(50));
        executor.spawn(group.run("a", async || {
            sleep.await;
            io::Result::Ok(1)
        }))
    };
    let calls: Vec<_> = (0..2_000).map(|_| call()).collect();
    let allocations = measure(|| assert_eq!(executor.run(), 2_000));
    assert!(calls.iter().all(|call| call.polls() == 2));
    assert!(allocations.count_total < 60, "{allocations:?}");
}
