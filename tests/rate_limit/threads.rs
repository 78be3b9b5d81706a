//! Real threads. Time is stepped by hand where a count depends on it.

use std::sync::Barrier;
use std::thread;

use futures::FutureExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::rate_limit::{Bucket, KeyedLimiter, Quota, RateLimitLayer, WhenFull};
use tower_steady::testing::{MiniExecutor, block_on};

use crate::bucket::bucket;
use crate::ms;

/// How many of `calls` on each of 8 threads were admitted. `admit` gets a number of its own.
fn hammer(calls: u64, admit: impl Fn(u64) -> bool + Sync) -> usize {
    let (start, admit) = (&Barrier::new(8), &admit);
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3, 4, 5, 6, 7].map(|thread| {
            scope.spawn(move || {
                start.wait();
                (0..calls).filter(|call| admit(call * 8 + thread)).count()
            })
        });
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

#[test]
fn eight_threads_get_every_token_that_is_due_and_not_one_more() {
    let executor = MiniExecutor::new();
    let bucket = bucket(&executor, Quota::per_second(5));
    let keyed = KeyedLimiter::builder(Quota::per_second(5)).clock(executor.clock()).build();
    for (pause, due) in [(0, 5), (199, 0), (1, 1), (700, 3), (100, 1), (5000, 5)] {
        executor.advance(ms(pause));
        assert_eq!(hammer(200, |_| bucket.try_acquire().is_ok()), due);
        assert_eq!(hammer(200, |n| keyed.try_acquire(n / 8 % 3).is_ok()), 3 * due);
    }
}

#[test]
fn no_thread_is_refused_while_a_token_is_left() {
    let bucket = Bucket::new(Quota::per_day(1).with_burst(40_000));
    assert_eq!(hammer(5000, |_| bucket.try_acquire().is_ok()), 40_000);
    assert!(bucket.try_acquire().is_err());
}

#[test]
fn racing_rules_are_all_or_nothing_and_never_deadlock() {
    let layer = RateLimitLayer::builder()
        .rule("user", |n: &u64| Some(n % 50), Quota::per_day(1).with_burst(10))
        .rule("team", |n| Some(n % 25), Quota::per_day(1).with_burst(1000))
        .rule("all", |_| Some(()), Quota::per_day(1).with_burst(500))
        .build();
    let service = layer.layer(service_fn(async |_| Ok::<_, std::io::Error>(())));
    // Users come in runs, so most refusals come while "all" has tokens that they must not spend.
    assert_eq!(hammer(500, |n| block_on(service.clone().oneshot(n / 80)).is_ok()), 500);
}

#[test]
fn racing_new_keys_never_pass_the_cap() {
    for (when_full, admitted) in [(WhenFull::Refuse, 100), (WhenFull::Evict, 4000)] {
        let limiter =
            KeyedLimiter::builder(Quota::per_day(1)).max_keys(100).when_full(when_full).build();
        assert_eq!(hammer(500, |key| limiter.try_acquire(key).is_ok()), admitted);
        assert_eq!(limiter.key_count(), 100);
    }
}

#[test]
fn waiters_on_threads_are_all_served_though_others_leave() {
    let bucket = Bucket::new(Quota::per_second(50_000).with_burst(4));
    let served = hammer(100, |n| {
        let _left = bucket.acquire_n(n % 4).now_or_never();
        block_on(bucket.acquire_n(n % 3 + 1)).is_ok()
    });
    assert_eq!((served, bucket.waiter_count()), (800, 0));
}
