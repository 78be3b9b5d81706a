use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tower::service_fn;
use tower_steady::testing::{block_on, yield_times};

use super::*;

const KEYS: usize = 2;

/// Work on one key, which must never overlap other work on it.
#[derive(Default)]
struct Resource {
    is_busy: AtomicBool,
    runs: AtomicU64,
}

#[test]
fn threads_that_call_fail_and_leave_never_overlap_and_never_get_an_old_value() {
    let resources = Arc::new([(); KEYS].map(|()| Resource::default()));
    let shared = resources.clone();
    let inner = service_fn(move |(key, ticket, fails): (usize, u64, bool)| {
        let resources = shared.clone();
        async move {
            let resource = &resources[key];
            yield_times(2).await;
            assert!(!resource.is_busy.swap(true, SeqCst), "two ran at once");
            let run = resource.runs.fetch_add(1, SeqCst);
            thread::yield_now();
            resource.is_busy.store(false, SeqCst);
            if fails { Err(io::Error::other(ticket.to_string())) } else { Ok((key, run)) }
        }
    });
    let layer = SingleFlightLayer::new(|request: &(usize, u64, bool)| Some(request.0));
    let service = layer.layer(inner);

    let caller = |seed: u64| {
        let (mut rng, mut service) = (StdRng::seed_from_u64(seed), service.clone());
        let mut last_run = [None; KEYS];
        for ticket in seed * 1_000..seed * 1_000 + 200 {
            let key = rng.random_range(0..KEYS);
            let mut call = Box::pin(call_now(&mut service, (key, ticket, rng.random_bool(0.3))));
            if rng.random_bool(0.2) {
                let _ = poll_once(&mut call);
                continue;
            }
            match block_on(call) {
                Ok((of_key, run)) => {
                    assert_eq!(of_key, key, "seed {seed}");
                    assert!(last_run[key].replace(run) < Some(run), "seed {seed}: a kept value");
                }
                Err(error) => assert_eq!(error.to_string(), ticket.to_string(), "seed {seed}"),
            }
        }
    };
    thread::scope(|scope| (0..40).for_each(|seed| drop(scope.spawn(move || caller(seed)))));

    assert_eq!((layer.flight_count(), layer.waiter_count()), (0, 0));
    let runs: u64 = resources.iter().map(|resource| resource.runs.load(SeqCst)).sum();
    assert!(runs > 0);
}
