//! Legal but unkind ways to poll a future.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tower_steady::time::Clock;

use crate::crowd::Call;

/// Drops `call` at its moment number `moment`. The even ones are just before a poll, when a wake may
/// have handed it something that must be passed on. The odd ones are just after.
pub async fn drop_at(mut moment: usize, mut call: Call) -> <Call as Future>::Output {
    let mut has_come = move || {
        moment = moment.wrapping_sub(1);
        moment == usize::MAX
    };
    poll_fn(|cx| {
        if has_come() {
            return Poll::Ready(None);
        }
        match call.as_mut().poll(cx) {
            Poll::Pending if has_come() => Poll::Ready(None),
            poll => poll,
        }
    })
    .await
}

/// Polls `call` with a new waker each time, of which only the latest works: twice at every wake,
/// and for no reason every 7 ms at first. Those polls then stop, or they would hide a lost wake.
pub async fn restless(clock: Clock, mut call: Call) -> <Call as Future>::Output {
    let latest = Arc::new(AtomicU64::new(0));
    let mut ticks: Vec<_> = (1..=8).map(|n| clock.sleep(Duration::from_millis(7 * n))).collect();
    poll_fn(|cx| {
        ticks.retain_mut(|tick| Pin::new(tick).poll(cx).is_pending());
        for _ in 0..2 {
            let number = latest.fetch_add(1, Relaxed) + 1;
            let waker =
                Arc::new(Numbered { number, latest: latest.clone(), task: cx.waker().clone() });
            if let done @ Poll::Ready(_) =
                call.as_mut().poll(&mut Context::from_waker(&waker.into()))
            {
                return done;
            }
        }
        Poll::Pending
    })
    .await
}

struct Numbered {
    number: u64,
    latest: Arc<AtomicU64>,
    task: Waker,
}

impl Wake for Numbered {
    fn wake(self: Arc<Self>) {
        if self.latest.load(Relaxed) == self.number {
            self.task.wake_by_ref();
        }
    }
}
