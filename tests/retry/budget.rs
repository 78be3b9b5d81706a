use std::sync::atomic::{AtomicU32, Ordering};

use tower::{Layer, ServiceExt};
use tower_steady::retry::{Budget, RetryLayer};

use crate::support::Fault::{self, Busy};
use crate::support::{Bench, always, exact, ms};

fn eager(bench: &Bench, budget: Budget) -> RetryLayer {
    bench.builder(exact().constant(ms(0)).max_attempts(10_000)).budget(budget).build()
}

/// The retries that one call gets.
fn drain(bench: &Bench, layer: &RetryLayer) -> usize {
    let mock = always(&bench.executor, Busy);
    bench.executor.block_on(layer.layer(mock.clone()).oneshot(())).unwrap_err();
    mock.calls() - 1
}

fn succeed(layer: &RetryLayer, calls: usize) {
    (0..calls).for_each(|_| layer.run_blocking(|_| Ok::<_, Fault>(())).unwrap());
}

#[test]
fn by_default_an_outage_gets_100_retries_and_a_fifth_of_the_calls() {
    let bench = Bench::new();
    let mock = always(&bench.executor, Busy);
    let layer = bench.builder(exact().max_attempts(2)).build();
    let calls: Vec<_> = (0..1000).map(|_| layer.run(|_| mock.clone().oneshot(()))).collect();
    bench.executor.block_on(futures::future::join_all(calls));
    assert_eq!(mock.calls(), 1000 + 100 + 200);
    assert!(bench.events().contains(&"retry: gave_up reason=budget_exhausted attempt=1".into()));
}

#[test]
fn the_reserve_refills_at_ten_a_second_up_to_100() {
    let bench = Bench::new();
    let layer = eager(&bench, Budget::default());
    assert_eq!(drain(&bench, &layer), 100);
    bench.executor.advance(ms(2500));
    assert_eq!(drain(&bench, &layer), 25);
    bench.executor.advance(ms(3_600_000));
    assert_eq!(drain(&bench, &layer), 100);
}

#[test]
fn a_small_reserve_does_not_stop_the_refill() {
    let bench = Bench::new();
    let layer =
        eager(&bench, Budget::builder().percent_of_calls(0).reserve(0).per_second(4).build());
    assert_eq!(drain(&bench, &layer), 0);
    bench.executor.advance(ms(249));
    assert_eq!(drain(&bench, &layer), 0);
    bench.executor.advance(ms(1));
    assert_eq!(drain(&bench, &layer), 1);
    bench.executor.advance(ms(9000));
    assert_eq!(drain(&bench, &layer), 4);
}

#[test]
fn what_calls_earn_lapses_after_ten_to_twenty_seconds() {
    for (pause, left) in [(0, 321), (19_999, 321), (20_000, 0), (500_000, 0)] {
        let bench = Bench::new();
        let budget = Budget::builder().percent_of_calls(50).reserve(0).per_second(0).build();
        let layer = eager(&bench, budget);
        succeed(&layer, 641);
        bench.executor.advance(ms(pause));
        assert_eq!(drain(&bench, &layer), left, "after {pause} ms");
    }
}

#[test]
fn credit_that_is_about_to_lapse_is_spent_before_the_reserve() {
    let bench = Bench::new();
    let budget = Budget::builder().percent_of_calls(100).reserve(5).per_second(0).build();
    let once_more = bench.builder(exact().constant(ms(0)).max_attempts(2)).budget(budget.clone());
    assert_eq!(drain(&bench, &once_more.build()), 1);
    bench.executor.advance(ms(30_000));
    assert_eq!(drain(&bench, &eager(&bench, budget)), 5 + 1);
}

#[test]
fn layers_share_a_budget_only_when_given_one() {
    let bench = Bench::new();
    let budget = Budget::new();
    assert_eq!(drain(&bench, &eager(&bench, budget.clone())), 100);
    assert_eq!(drain(&bench, &eager(&bench, budget)), 0);

    let builder = bench.builder(exact().constant(ms(0)).max_attempts(500));
    let layer = builder.clone().build();
    assert_eq!(drain(&bench, &layer), 100);
    assert_eq!(drain(&bench, &layer.clone()), 0);
    assert_eq!(drain(&bench, &builder.clone().build()), 100);
    assert_eq!(drain(&bench, &builder.budget(Budget::unlimited()).build()), 499);
}

#[test]
fn threads_spend_exactly_the_budget() {
    let budget = Budget::builder().percent_of_calls(0).per_second(0).reserve(500).build();
    let layer = RetryLayer::builder(exact().constant(ms(0))).budget(budget).build();
    let retries = AtomicU32::new(0);
    let fail = |attempt| {
        retries.fetch_add(u32::from(attempt > 1), Ordering::Relaxed);
        Err::<(), _>(Busy)
    };
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..200).for_each(|_| assert_eq!(layer.run_blocking(fail), Err(Busy))));
        }
    });
    assert_eq!(retries.into_inner(), 500);
}

#[test]
fn the_largest_terms_do_not_overflow() {
    let bench = Bench::new();
    let most = Budget::builder().percent_of_calls(u32::MAX).per_second(u32::MAX).reserve(u32::MAX);
    let layer = bench.builder(exact().constant(ms(1 << 40))).budget(most.build()).build();
    assert_eq!(drain(&bench, &layer), 2);
}

#[test]
fn debug_shows_the_terms() {
    let text = format!("{:?} {:?}", Budget::new(), Budget::unlimited());
    assert_eq!(
        text,
        "Budget { percent_of_calls: 20, per_second: 10, reserve: 100 } Budget::Unlimited"
    );
    assert!(format!("{:?}", RetryLayer::new(exact())).contains("max_attempts: 3"));
}
