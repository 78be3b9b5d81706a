//! The processor time that it takes to serve a crowd of waiters, on the real clock.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::num::NonZeroU32;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, thread};

use futures::executor::LocalPool;
use futures::task::LocalSpawnExt;
use governor::RateLimiter;
use tower_steady::rate_limit::{Bucket, Quota};

use crate::harness::{Comparison, Pick, Row, Sample, time};

pub(crate) const ROWS: &[Row] = &[("wait-1k", thousand_waiters)];

const WAITERS: usize = 1000;
const PER_SECOND: u32 = 1000;

#[derive(Default)]
struct Served {
    order: RefCell<Vec<usize>>,
    most_polls: Cell<u32>,
}

fn thousand_waiters() -> Comparison {
    let (mut ours, mut peer) = (String::new(), String::new());
    Comparison::of(
        3,
        Pick::Minimum,
        &mut [
            ("ours", &mut || {
                let bucket = Bucket::new(Quota::per_second(PER_SECOND.into()).with_burst(1));
                serve(&mut ours, || bucket.acquire())
            }),
            ("governor", &mut || {
                let quota = governor::Quota::per_second(NonZeroU32::new(PER_SECOND).unwrap());
                let limiter = Rc::new(RateLimiter::direct(quota.allow_burst(NonZeroU32::MIN)));
                serve(&mut peer, || {
                    let limiter = limiter.clone();
                    async move { limiter.until_ready().await }
                })
            }),
        ],
    )
    .note(format!("ours {ours}; governor {peer}"))
}

/// Serves the crowd, and describes in `note` how.
fn serve<F: Future + 'static>(note: &mut String, wait: impl Fn() -> F) -> Sample {
    let (mut pool, served) = (LocalPool::new(), Rc::new(Served::default()));
    for arrival in 0..WAITERS {
        let (wait, served) = (wait(), served.clone());
        let waiter = async move {
            let (mut wait, mut polls) = (pin!(wait), 0);
            poll_fn(|cx| {
                polls += 1;
                wait.as_mut().poll(cx)
            })
            .await;
            served.most_polls.set(served.most_polls.get().max(polls));
            served.order.borrow_mut().push(arrival);
        };
        pool.spawner().spawn_local(waiter).unwrap();
    }
    let before = processor_nanos();
    let Sample { allocations, .. } = time(1, |_| pool.run());
    let nanos = processor_nanos().saturating_sub(before) as f64;

    let order = if served.order.borrow().is_sorted() { "in order" } else { "out of order" };
    *note = format!("at most {} polls each, {order}", served.most_polls.get());
    Sample { nanos: nanos / WAITERS as f64, allocations: allocations / WAITERS as f64 }
}

/// The processor time of all threads, which includes that of the timer.
fn processor_nanos() -> u64 {
    // The kernel brings a thread's figure up to date when it leaves the processor.
    thread::sleep(Duration::from_millis(1));
    let threads = fs::read_dir("/proc/self/task").expect("this row needs Linux");
    let nanos = threads.filter_map(|thread| {
        let stats = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        stats.split(' ').next()?.parse::<u64>().ok()
    });
    nanos.sum()
}
