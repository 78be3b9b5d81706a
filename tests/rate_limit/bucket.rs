use std::time::Duration;

use tower_steady::rate_limit::{Bucket, Quota};
use tower_steady::testing::MiniExecutor;

use crate::{Kind, Log, NANO, ms, secs, wait_of};

pub(crate) fn bucket(executor: &MiniExecutor, quota: Quota) -> Bucket {
    Bucket::builder(quota).clock(executor.clock()).build()
}

#[test]
fn starts_full_and_refills_continuously_up_to_the_burst() {
    let executor = MiniExecutor::new();
    let bucket = bucket(&executor, Quota::per_second(5));
    assert_eq!((bucket.quota(), bucket.remaining()), (Quota::per_second(5), 5));
    (0..5).for_each(|_| bucket.try_acquire().unwrap());
    assert_eq!(wait_of(bucket.clone().try_acquire()), ms(200));

    executor.advance(ms(200) - NANO);
    assert_eq!((wait_of(bucket.try_acquire()), bucket.remaining()), (NANO, 0));
    executor.advance(NANO);
    assert_eq!(bucket.remaining(), 1);
    executor.advance(secs(100));
    assert_eq!(bucket.remaining(), 5);
}

#[test]
fn a_refusal_spends_nothing_and_says_how_long_to_wait() {
    let executor = MiniExecutor::new();
    let bucket = bucket(&executor, Quota::per_second(10));
    bucket.try_acquire_n(7).unwrap();
    assert_eq!(wait_of(bucket.try_acquire_n(5)), ms(200));
    assert_eq!(wait_of(bucket.try_acquire_n(10)), ms(700));
    bucket.try_acquire_n(3).unwrap();
    bucket.try_acquire_n(0).unwrap();
}

#[test]
fn a_cost_above_the_burst_can_never_fit() {
    let executor = MiniExecutor::new();
    let bucket = bucket(&executor, Quota::per_second(10));
    for cost in [11, u64::MAX] {
        for verdict in [bucket.try_acquire_n(cost), executor.block_on(bucket.acquire_n(cost))] {
            let error = verdict.unwrap_err();
            assert_eq!((error.kind(), error.retry_after()), (Kind::NeverFits, None));
            assert_eq!(error.to_string(), "the cost is above the rate limit's burst");
        }
    }
    assert_eq!(bucket.remaining(), 10);
}

#[test]
fn can_be_tried_at_a_given_instant() {
    let executor = MiniExecutor::new();
    let start = executor.clock().now();
    let bucket = bucket(&executor, Quota::new(1, secs(90)).unwrap());
    bucket.try_acquire_at(1, start + secs(10)).unwrap();
    assert_eq!(wait_of(bucket.try_acquire_at(1, start + secs(99))), secs(1));
    assert_eq!(wait_of(bucket.try_acquire_at(1, start)), secs(100));
    bucket.try_acquire_at(1, start + secs(100)).unwrap();
}

#[test]
fn rates_from_one_a_day_to_a_billion_a_second_are_exact_after_ten_years() {
    for text in ["1/d", "7/h", "3/s", "37/s", "999999937/s", "1000000000/s", "12345678901/s"] {
        for uptime in [Duration::ZERO, secs(3653 * 86_400) + NANO] {
            let executor = MiniExecutor::new();
            let quota: Quota = text.parse().unwrap();
            let bucket = bucket(&executor, quota.with_burst(quota.tokens() + 1));
            executor.advance(uptime);
            bucket.try_acquire_n(quota.tokens() + 1).unwrap();
            let mut admitted = 0;
            for _ in 0..3 * 64 {
                executor.advance(quota.period() / 64);
                let due = bucket.remaining();
                assert!(bucket.try_acquire_n(due + 1).is_err());
                bucket.try_acquire_n(due).unwrap();
                admitted += due;
            }
            assert_eq!(admitted, 3 * quota.tokens(), "{text} after {uptime:?}");
        }
    }
}

#[test]
fn a_burst_of_one_never_passes_n_in_any_second() {
    let executor = MiniExecutor::new();
    let bucket = bucket(&executor, Quota::per_second(8).with_burst(1));
    let mut passed = Vec::new();
    for _ in 0..5000 {
        passed.extend(bucket.try_acquire().map(|()| executor.elapsed()));
        executor.advance(ms(1));
    }
    assert_eq!(passed.len(), 40);
    assert!(passed.windows(9).all(|nine| nine[8] - nine[0] >= secs(1)));
}

#[test]
fn reports_refusals_and_waits() {
    let (executor, log) = (MiniExecutor::new(), Log::default());
    let builder = Bucket::builder(Quota::per_second(1)).clock(executor.clock());
    let bucket = builder.name("mail").on_event(log.listener()).build();
    executor.block_on(bucket.acquire()).unwrap();
    let error = bucket.try_acquire().unwrap_err();
    assert_eq!(
        (error.to_string().as_str(), error.rule()),
        ("rate limit exceeded; retry after 1s", None)
    );
    executor.block_on(bucket.acquire()).unwrap();
    executor.block_on(bucket.acquire_n(2)).unwrap_err();
    assert_eq!(
        log.take(),
        [
            "mail: refused reason=exhausted duration=1s",
            "mail: waited duration=1s",
            "mail: refused reason=never_fits"
        ]
    );
    assert_eq!(format!("{bucket:?}"), "Bucket { quota: Quota(1/s), .. }");
}
