use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

#[test]
fn the_others_finish_the_work_of_a_first_caller_that_is_dropped() {
    let rig = Rig::new([ok(1, 100)]);
    let calls = rig.spawn_many(3, "a");
    rig.executor.advance(ms(40));
    calls[0].cancel();

    rig.finishes_at(ms(100));
    assert_eq!((value(&calls[1]), value(&calls[2]), rig.mock.cancelled()), (1, 1, 0));
}

#[test]
fn the_others_finish_the_work_of_callers_that_are_no_longer_polled() {
    let rig = Rig::new([ok(1, 100)]);
    let mut stalled: Vec<_> = (0..40).map(|_| rig.call("a")).collect();
    let live = rig.spawn("a");
    rig.executor.advance(ms(10));
    assert!(stalled.iter_mut().all(|call| poll_once(call).is_pending()));

    rig.executor.advance(ms(90));
    assert_eq!(value(&live), 1);
    assert!(stalled.iter_mut().all(|call| matches!(poll_once(call), Poll::Ready(Ok(1)))));
    rig.finishes_at(ms(100));
}

/// Work of ten steps of 20 ms whose first caller and first waiter stop being polled after one poll.
fn time_behind_a_stalled_driver(waiters: usize) -> Duration {
    let executor = MiniExecutor::new();
    let clock = executor.clock();
    let steps = tower::service_fn(move |_| {
        let clock = clock.clone();
        async move {
            for _ in 0..10 {
                clock.sleep(ms(20)).await;
            }
            io::Result::Ok(1)
        }
    });
    let mut service = builder(&executor).build().layer(steps);
    let mut stalled = [(); 2].map(|()| Box::pin(call_now(&mut service, "a")));
    let live: Vec<_> = (1..waiters).map(|_| executor.spawn(call_now(&mut service, "a"))).collect();
    assert!(poll_once(&mut stalled[1]).is_pending());
    executor.block_on(live.into_iter().next().unwrap()).unwrap().unwrap();
    executor.elapsed()
}

#[test]
fn a_stalled_driver_delays_a_small_crowd_not_at_all_and_a_large_one_once() {
    assert_eq!(time_behind_a_stalled_driver(16), ms(200));
    // Its first step was due at 20 ms, and the watchdog noticed at 100 ms.
    assert_eq!(time_behind_a_stalled_driver(17), ms(280));
}

#[test]
fn a_large_crowd_is_not_delayed_when_the_one_woken_leaves_instead() {
    let rig = Rig::new([ok(1, 20)]);
    let mut leavers = [rig.call("a"), rig.call("a")];
    let calls = rig.spawn_many(30, "a");
    assert!(poll_once(&mut leavers[1]).is_pending());
    rig.executor.advance(ms(30));
    assert!(!calls[0].is_finished());
    drop(leavers);

    rig.finishes_at(ms(30));
    assert!(calls.iter().all(|call| value(call) == 1));
}

#[test]
fn the_work_is_dropped_when_the_last_caller_leaves() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let rig = Rig::new([ok(1, 100), ok(2, 100)]);
        let calls = rig.spawn_many(3, "a");
        for leaver in order {
            rig.executor.run_until_stalled();
            assert_eq!(rig.mock.cancelled(), 0);
            calls[leaver].cancel();
        }
        rig.finishes_at(ms(0));
        assert_eq!(rig.mock.cancelled(), 1);
        assert_eq!(rig.executor.block_on(rig.call("a")).unwrap(), 2);
    }
}

#[test]
fn hung_work_whose_caller_left_takes_new_waiters_only_for_max_wait() {
    let rig = Rig::new([Reply::hang(), ok(2, 10)]);
    let (first, early) = (rig.spawn("a"), rig.spawn("a"));
    rig.executor.advance(ms(5_000));
    first.cancel();
    rig.executor.advance(ms(20_000));
    let middle = rig.spawn("a");
    rig.executor.advance(ms(10_000));
    let last_to_join = rig.spawn("a");
    rig.executor.advance(ms(1));
    let fresh = rig.spawn("a");

    rig.finishes_at(ms(65_000));
    assert_eq!(
        [&early, &middle, &last_to_join].map(kind),
        [SingleFlightErrorKind::WaitTimedOut; 3]
    );
    assert_eq!(value(&fresh), 2);
}

#[test]
fn work_stays_open_while_its_own_caller_is_there() {
    let rig = Rig::new([fails(10), ok(2, 100_000)]);
    let (failed, second) = (rig.call("a"), rig.spawn("a"));
    rig.executor.advance(ms(20));
    drop(failed);
    rig.executor.advance(ms(90_000));
    let late = rig.spawn("a");

    rig.finishes_at(ms(100_010));
    assert_eq!((value(&second), value(&late)), (2, 2));
}

#[test]
fn any_mix_of_arrivals_failures_and_departures_ends_cleanly() {
    for seed in 0..150 {
        let mut rng = StdRng::seed_from_u64(seed);
        let replies: Vec<_> = (0..80)
            .map(|n| (n, rng.random_range(0..40)))
            .map(|(n, after)| if after % 3 == 0 { ok(n, after) } else { fails(after) })
            .collect();
        let rig = Rig::with(MiniExecutor::seeded(seed), replies, |builder| builder);
        let mut calls = Vec::new();
        for _ in 0..80 {
            calls.push(rig.spawn("a"));
            if rng.random_bool(0.3) {
                calls.swap_remove(rng.random_range(0..calls.len())).cancel();
            }
            rig.executor.advance(ms(rng.random_range(0..2)));
            assert!(rig.mock.in_flight() <= 1, "seed {seed}");
        }
        while calls.iter().any(|call| !call.is_finished()) {
            assert_eq!(rig.mock.in_flight(), 1, "seed {seed}: callers wait while nothing runs");
            rig.executor.advance(ms(1));
        }
        assert_eq!((rig.held(), rig.executor.live_timers()), ((0, 0), 0), "seed {seed}");
        let ours = |call: &Call| result(call).is_err_and(|error| error.is::<SingleFlightError>());
        assert!(!calls.iter().any(ours), "seed {seed}");
    }
}
