use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::time::{Instant, TimeSource, Timer};

/// 2026-01-01T00:00:00Z. A fixed date keeps HTTP dates the same on every run.
const WALL_TIME_AT_START: Duration = Duration::from_secs(1_767_225_600);
const START: Instant = Instant::from_nanos(0);

/// Orders timers by deadline, then by creation.
type TimerKey = (Instant, u64);

/// Time that moves only when the executor moves it.
#[derive(Clone)]
pub(super) struct VirtualTime(Arc<Mutex<State>>);

struct State {
    now: Instant,
    timers_made: u64,
    timers: BTreeMap<TimerKey, Waker>,
}

impl VirtualTime {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(State { now: START, timers_made: 0, timers: BTreeMap::new() })))
    }

    pub(super) fn live_timers(&self) -> usize {
        self.0.lock().timers.len()
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.0.lock().timers.first_key_value().map(|(&(deadline, _), _)| deadline)
    }

    /// Moves to `now` and fires the timers that are due.
    pub(super) fn move_to(&self, now: Instant) {
        let mut state = self.0.lock();
        state.now = now;
        let later = state.timers.split_off(&(now, u64::MAX));
        let due = std::mem::replace(&mut state.timers, later);
        drop(state);
        due.into_values().for_each(Waker::wake);
    }
}

impl TimeSource for VirtualTime {
    fn elapsed(&self) -> Duration {
        self.0.lock().now - START
    }

    fn timer(&self, duration: Duration) -> Timer {
        let mut state = self.0.lock();
        state.timers_made += 1;
        Timer::new(Delay { time: self.clone(), key: (state.now + duration, state.timers_made) })
    }

    fn wall_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + WALL_TIME_AT_START + self.elapsed()
    }
}

struct Delay {
    time: VirtualTime,
    key: TimerKey,
}

impl Future for Delay {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.time.0.lock();
        if state.now >= self.key.0 {
            return Poll::Ready(());
        }
        // Dropping a waker can drop a future that holds another delay, so it outlives the lock.
        let _replaced = state.timers.insert(self.key, cx.waker().clone());
        drop(state);
        Poll::Pending
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        let _waker = self.time.0.lock().timers.remove(&self.key);
    }
}
