use std::collections::BTreeSet;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tower_steady::retry::{Jitter, RetryPolicy};

use crate::support::Fault::{Busy, BusyFor};
use crate::support::{Bench, exact, ms};

const NO_WAITS: [Duration; 0] = [];

#[test]
fn the_default_is_three_attempts_with_full_jitter_from_100_ms_to_5_s() {
    let spelled_out = RetryPolicy::new()
        .max_attempts(3)
        .exponential(ms(100), ms(5000))
        .jitter(Jitter::Full)
        .max_server_delay(ms(60_000));
    assert_eq!(RetryPolicy::default(), spelled_out);
    assert_eq!(Jitter::default(), Jitter::Full);
    assert_eq!(Bench::new().waits(exact(), Busy), [100, 200].map(ms));
}

#[test]
fn delays_double_up_to_the_cap() {
    let policy = exact().max_attempts(7).exponential(ms(100), ms(1000));
    assert_eq!(Bench::new().waits(policy, Busy), [100, 200, 400, 800, 1000, 1000].map(ms));
    assert_eq!(Bench::new().waits(exact().exponential(ms(900), ms(50)), Busy), [50, 50].map(ms));
}

#[test]
fn hundreds_of_attempts_stay_at_the_cap() {
    let waits = Bench::new().waits(exact().max_attempts(300), Busy);
    assert_eq!(waits[6..], [ms(5000); 293]);
}

#[test]
fn constant_and_listed_delays_are_used_as_given() {
    let waits = |policy: RetryPolicy| Bench::new().waits(policy.max_attempts(5), Busy);
    assert_eq!(waits(exact().constant(ms(7000))), [ms(7000); 4]);
    assert_eq!(waits(exact().delays([ms(30), ms(10), ms(20)])), [30, 10, 20, 20].map(ms));
    assert_eq!(waits(exact().delays([])), [ms(0); 4]);
}

#[test]
fn zero_or_one_attempt_is_one_attempt() {
    assert_eq!(exact().max_attempts(0), exact().max_attempts(1));
    assert_eq!(Bench::new().waits(exact().max_attempts(0), Busy), NO_WAITS);
}

#[test]
fn every_jitter_stays_in_its_range_and_under_the_cap() {
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let base = Duration::from_nanos(rng.next_u64() >> (20 + rng.next_u64() % 44));
        let cap = base * (1 + rng.next_u32() % 300);
        for jitter in [Jitter::Full, Jitter::Equal, Jitter::Decorrelated] {
            let policy = RetryPolicy::new().max_attempts(12).exponential(base, cap).jitter(jitter);
            let mut previous = base;
            for (n, wait) in Bench::seeded(seed).waits(policy, Busy).into_iter().enumerate() {
                let step = cap.min(base * (1 << n));
                let range = match jitter {
                    Jitter::Full => ms(0)..=step,
                    Jitter::Equal => step / 2..=step,
                    _ => base..=cap.min(previous * 3),
                };
                assert!(range.contains(&wait), "seed {seed}: {jitter:?} {wait:?} {range:?}");
                previous = wait;
            }
        }
    }
}

#[test]
fn every_jitter_is_centred_in_its_range() {
    let mean = |policy: RetryPolicy, index: usize| {
        let waits = (0..400).map(|seed| Bench::seeded(seed).waits(policy.clone(), Busy)[index]);
        (waits.sum::<Duration>() / 400).as_millis()
    };
    let with = |jitter| RetryPolicy::new().jitter(jitter);
    assert!((45..55).contains(&mean(with(Jitter::Full), 0)));
    assert!((72..78).contains(&mean(with(Jitter::Equal), 0)));
    assert!((190..210).contains(&mean(with(Jitter::Decorrelated), 0)));
    assert!((320..380).contains(&mean(with(Jitter::Decorrelated), 1)));
    let listed = with(Jitter::Decorrelated).delays([ms(900), ms(100)]);
    assert!((190..210).contains(&mean(listed, 0)));
}

#[test]
fn calls_get_different_jitter_unless_it_is_seeded() {
    let bench = Bench::new();
    let builder = bench.builder(RetryPolicy::new());
    let waits: BTreeSet<_> = (0..20).map(|_| bench.waits_of(builder.clone(), Busy)).collect();
    assert_eq!(waits.len(), 20);

    let seeded = |seed| bench.waits_of(builder.clone().jitter_seed(seed), Busy);
    assert_eq!(seeded(1), seeded(1));
    assert_ne!(seeded(1), seeded(2));
}

#[test]
fn the_time_limit_is_checked_before_each_sleep() {
    let bench = Bench::new();
    let policy = exact().max_attempts(10);
    assert_eq!(bench.waits(policy.clone().max_elapsed(ms(699)), Busy), [100, 200].map(ms));
    assert_eq!(bench.executor.elapsed(), ms(300), "it does not sleep only to give up");
    assert_eq!(bench.last_event(), "retry: gave_up reason=max_elapsed attempt=3");
    assert_eq!(bench.waits(policy.clone().max_elapsed(ms(700)), Busy), [100, 200, 400].map(ms));
    assert_eq!(bench.waits(policy.constant(ms(0)).max_elapsed(ms(0)), Busy), NO_WAITS);
}

#[test]
fn the_servers_delay_is_a_floor_under_the_backoff() {
    let waits = Bench::new().waits(exact().max_attempts(4), BusyFor(ms(150)));
    assert_eq!(waits, [150, 200, 400].map(ms));
}

#[test]
fn jitter_goes_on_top_of_the_servers_delay_and_within_the_time_left() {
    let first = |seed, policy: RetryPolicy| Bench::seeded(seed).waits(policy, BusyFor(ms(2000)))[0];
    let waits: BTreeSet<_> = (0..50).map(|seed| first(seed, RetryPolicy::new())).collect();
    assert_eq!(waits.len(), 50);
    assert!(waits.iter().all(|wait| (ms(2000)..=ms(2100)).contains(wait)));

    let tight = RetryPolicy::new().jitter(Jitter::Equal).max_elapsed(ms(2010));
    assert_eq!(first(0, tight), ms(2010));
}

#[test]
fn a_servers_delay_that_is_too_long_ends_the_retries_at_once() {
    let bench = Bench::new();
    assert_eq!(bench.waits(exact(), BusyFor(ms(60_001))), NO_WAITS);
    assert_eq!(bench.last_event(), "retry: gave_up reason=max_server_delay attempt=1");
    assert_eq!(bench.waits(exact().max_elapsed(ms(999)), BusyFor(ms(1000))), NO_WAITS);
    assert_eq!(bench.last_event(), "retry: gave_up reason=max_elapsed attempt=1");
    assert_eq!(bench.waits(exact().max_server_delay(ms(5)), BusyFor(ms(6))), NO_WAITS);
    assert_eq!(
        bench.waits(exact().max_server_delay(Duration::MAX), BusyFor(Duration::MAX)),
        NO_WAITS
    );
    assert_eq!(bench.executor.elapsed(), ms(0));
    assert_eq!(bench.waits(exact(), BusyFor(ms(60_000))), [ms(60_000); 2]);
}

#[test]
fn jitter_parses_from_its_name() {
    let parsed =
        ["none", " Full ", "EQUAL", "decorrelated"].map(|name| name.parse::<Jitter>().unwrap());
    assert_eq!(parsed, [Jitter::None, Jitter::Full, Jitter::Equal, Jitter::Decorrelated]);
    assert_eq!("half".parse::<Jitter>().unwrap_err().setting(), "jitter");
}
