use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::{Clock, Instant, Timer};

/// A future that completes at a deadline, and never before it on its own clock.
///
/// It holds a timer only once it has had to wait, and frees it when dropped.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct Sleep {
    clock: Clock,
    deadline: Instant,
    timer: Option<Timer>,
}

impl Sleep {
    pub(super) fn new(clock: Clock, deadline: Instant) -> Self {
        Self { clock, deadline, timer: None }
    }

    /// When this sleep ends.
    #[must_use]
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Moves the deadline. The waker is registered again by the next poll.
    pub(crate) fn reset(&mut self, deadline: Instant) {
        if deadline != self.deadline {
            self.deadline = deadline;
            self.timer = None;
        }
    }

    pub(crate) fn poll_elapsed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_with(Clock::timer, cx)
    }

    /// For a deadline that is seldom reached. It ends at the same time and costs far less to set,
    /// but may wake its task before then.
    pub(crate) fn poll_overdue(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_with(Clock::early_timer, cx)
    }

    fn poll_with(&mut self, set: fn(&Clock, Duration) -> Timer, cx: &mut Context<'_>) -> Poll<()> {
        if self.deadline == Instant::NEVER {
            return Poll::Pending;
        }
        // A timer can fire early by this clock, so the clock has the last word.
        loop {
            let left = self.deadline - self.clock.now();
            if left.is_zero() {
                self.timer = None;
                return Poll::Ready(());
            }
            let timer = self.timer.get_or_insert_with(|| set(&self.clock, left));
            ready!(Pin::new(timer).poll(cx));
            self.timer = None;
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_elapsed(cx)
    }
}
