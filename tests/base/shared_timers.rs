//! On the system clock, deadlines share timers. No test here depends on how long anything takes.

use std::future::{Pending, pending};
use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tower::{Layer, Service, service_fn};
use tower_steady::error::TimeoutError;
use tower_steady::testing::block_on;
use tower_steady::time::Clock;
use tower_steady::timeout::{ResponseFuture, TimeoutLayer};

use crate::ms;

/// Only a lost wake or a deadlock takes this long.
const PATIENCE: Duration = Duration::from_secs(30);

type Hung = ResponseFuture<Pending<io::Result<()>>>;

fn hung_call(limit: Duration) -> Hung {
    TimeoutLayer::new(limit).layer(service_fn(|()| pending())).call(())
}

fn start(call: Pin<&mut Hung>, waker: &Waker) -> bool {
    call.poll(&mut Context::from_waker(waker)).is_pending()
}

fn must_end(work: impl FnOnce() + Send + 'static) {
    let (done, ended) = mpsc::channel();
    thread::spawn(move || {
        work();
        done.send(())
    });
    ended.recv_timeout(PATIENCE).expect("it neither hangs nor panics");
}

#[test]
fn deadlines_of_any_length_end_and_none_before_its_time() {
    must_end(|| {
        let clock = &Clock::system();
        let calls = (0..200).map(async |n| {
            let (limit, began) = (Duration::from_micros(n * 100), clock.now());
            // The others must not miss their wake because these have left.
            start(pin!(hung_call(limit)), Waker::noop());
            let mut call = pin!(hung_call(limit));
            // And it is the latest waker that counts.
            if start(call.as_mut(), Waker::noop()) {
                assert!(call.await.unwrap_err().is::<TimeoutError>());
            }
            assert!(clock.now() - began >= limit);
        });
        assert_eq!(block_on(calls.collect::<FuturesUnordered<_>>().count()), 200);
    });
}

#[test]
fn a_deadline_outlives_the_thread_that_set_it() {
    let set = thread::spawn(|| {
        let mut call = Box::pin(hung_call(ms(20)));
        start(call.as_mut(), Waker::noop()).then_some(call)
    });
    if let Some(call) = set.join().unwrap() {
        must_end(|| assert!(block_on(call).unwrap_err().is::<TimeoutError>()));
    }
}

#[test]
fn a_waker_may_drop_its_task() {
    struct Task(Mutex<Option<Pin<Box<Hung>>>>, mpsc::Sender<()>);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            drop(self.0.lock().unwrap().take());
            self.1.send(()).unwrap();
        }
    }
    let (dropped, seen) = mpsc::channel();
    let task = Arc::new(Task(Mutex::new(None), dropped));
    let mut slot = task.0.lock().unwrap();
    while !start(slot.insert(Box::pin(hung_call(ms(20)))).as_mut(), &task.clone().into()) {}
    drop(slot);
    seen.recv_timeout(PATIENCE).expect("no deadlock");
}

#[test]
fn deadlines_that_are_not_reached_allocate_nothing_and_keep_no_waker() {
    struct Unwoken;
    impl Wake for Unwoken {
        fn wake(self: Arc<Self>) {}
    }
    let task = Arc::new(Unwoken);
    let waker = Waker::from(task.clone());
    let layer = |seconds| TimeoutLayer::new(Duration::from_secs(seconds));
    let mut services = [10, 3600].map(|seconds| layer(seconds).layer(service_fn(|()| pending())));
    let allocations = allocation_counter::measure(|| {
        for n in 0..1000 {
            assert!(start(pin!(services[n % 2].call(())), &waker));
        }
    });
    assert!(allocations.count_total < 50, "{allocations:?}");
    assert_eq!(Arc::strong_count(&task), 2);
}
