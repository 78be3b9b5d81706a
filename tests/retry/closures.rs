use std::sync::Mutex;
use std::time::Duration;

use tower_steady::retry::RetryLayer;
use tower_steady::testing::block_on;
use tower_steady::time::{Clock, TimeSource, Timer};

use crate::support::Fault::{Busy, Declined};
use crate::support::{Bench, exact, ms};

#[test]
fn an_async_closure_gets_the_attempt_number_and_may_borrow() {
    let bench = Bench::new();
    let mut seen = Vec::new();
    let call = bench.builder(exact()).build().run(|attempt| {
        seen.push((attempt, bench.executor.elapsed()));
        async move { if attempt < 3 { Err(Busy) } else { Ok("paid") } }
    });
    assert_eq!(bench.executor.block_on(call), Ok("paid"));
    assert_eq!(seen, [(1, ms(0)), (2, ms(100)), (3, ms(300))]);
}

#[derive(Default)]
struct SkipsAhead(Mutex<Duration>);

impl TimeSource for SkipsAhead {
    fn elapsed(&self) -> Duration {
        *self.0.lock().unwrap()
    }

    fn timer(&self, duration: Duration) -> Timer {
        *self.0.lock().unwrap() += duration;
        Timer::new(async {})
    }
}

#[test]
fn a_blocking_closure_follows_the_same_policy() {
    let clock = Clock::custom(SkipsAhead::default());
    let start = clock.now();
    let mut seen = Vec::new();
    let result =
        RetryLayer::builder(exact()).clock(clock.clone()).build().run_blocking(|attempt| {
            seen.push((attempt, clock.now() - start));
            Err::<(), _>(Busy)
        });
    assert_eq!(result, Err(Busy));
    assert_eq!(seen, [(1, ms(0)), (2, ms(100)), (3, ms(300))]);
}

#[test]
fn a_policy_alone_retries_closures_with_no_budget() {
    let policy = exact().constant(ms(0)).max_attempts(1000);
    let work = |attempt| if attempt < 500 { Err(Busy) } else { Ok(attempt) };
    assert_eq!(policy.run_blocking(work), Ok(500));
    assert_eq!(block_on(policy.run(|attempt| async move { work(attempt) })), Ok(500));
    assert_eq!(
        policy.run_blocking(|attempt| if attempt == 1 { Err(Declined) } else { Ok(()) }),
        Err(Declined)
    );
}
