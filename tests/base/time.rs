use std::time::{Duration, SystemTime};

use tower_steady::testing::{MiniExecutor, block_on};
use tower_steady::time::{Clock, TimeSource, Timer};

use crate::ms;

#[test]
fn the_system_clock_sleeps_with_no_runtime() {
    let clock = Clock::system();
    let deadline = clock.now() + ms(2);
    block_on(clock.sleep_until(deadline));
    assert!(clock.now() >= deadline);
}

#[test]
fn a_sleep_outlasts_a_timer_that_fires_early() {
    struct Hasty(Clock);
    impl TimeSource for Hasty {
        fn elapsed(&self) -> Duration {
            self.0.wall_time().duration_since(SystemTime::UNIX_EPOCH).unwrap()
        }
        fn timer(&self, duration: Duration) -> Timer {
            Timer::new(self.0.sleep(duration.min(ms(30))))
        }
    }
    let executor = MiniExecutor::new();
    executor.block_on(Clock::custom(Hasty(executor.clock())).sleep(ms(100)));
    assert_eq!(executor.elapsed(), ms(100));
}

#[test]
fn the_longest_sleep_never_ends_and_holds_no_timer() {
    let executor = MiniExecutor::new();
    executor.advance(ms(1));
    executor.spawn(executor.clock().sleep(Duration::MAX));
    assert_eq!((executor.run(), executor.live_timers(), executor.elapsed()), (0, 0, ms(1)));
}

#[test]
fn instants_saturate() {
    let start = MiniExecutor::new().clock().now();
    assert_eq!(start - (start + ms(5)), Duration::ZERO);
    assert_eq!(start + Duration::MAX + ms(1), start + Duration::MAX);
}

#[cfg(feature = "tokio")]
#[tokio::test(start_paused = true)]
async fn the_tokio_clock_follows_pause() {
    let (clock, start) = (Clock::tokio(), tokio::time::Instant::now());
    clock.sleep(Duration::from_secs(3600)).await;
    assert_eq!(start.elapsed(), Duration::from_secs(3600));
}
