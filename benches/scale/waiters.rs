//! The real time that it takes to serve a crowd on one key, with no time spent asleep.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_steady::idempotency::{IdempotencyLayer, MemoryStore};
use tower_steady::rate_limit::{Quota, RateLimitLayer};
use tower_steady::single_flight::SingleFlightLayer;
use tower_steady::testing::MiniExecutor;
use tower_steady::time::Clock;

const FEW: usize = 10_000;
const MANY: usize = 100_000;
const ROUNDS: usize = 15;

pub(crate) fn run() -> Result<(), BoxError> {
    let one_key = |(): &()| Some(());
    compare("rate limit", |clock| {
        RateLimitLayer::builder()
            .rule("one", one_key, Quota::per_second(1000).with_burst(10))
            .max_wait(Duration::from_secs(3600))
            .clock(clock)
            .build()
            .layer(service_fn(async |()| Ok::<_, Infallible>(())))
    });
    compare("single flight", |clock| {
        SingleFlightLayer::builder(one_key).clock(clock.clone()).build().layer(slow(clock))
    });
    compare("idempotency", |clock| {
        IdempotencyLayer::builder(MemoryStore::builder().clock(clock.clone()).build(), one_key)
            .max_waiters(MANY)
            .clock(clock.clone())
            .build()
            .layer(slow(clock))
    });
    // A larger crowd fits the processor's caches less well, whatever it waits for.
    compare("a bare sleep", slow);
    Ok(())
}

fn slow(
    clock: Clock,
) -> impl Service<(), Response = (), Error = Infallible, Future: Send> + Clone + Send {
    service_fn(move |()| {
        let work = clock.sleep(Duration::from_millis(100));
        async {
            work.await;
            Ok(())
        }
    })
}

fn compare<S>(name: &str, service: impl Fn(Clock) -> S)
where
    S: Service<(), Error: Into<BoxError>> + Clone + 'static,
{
    let serve = |waiters| {
        let executor = MiniExecutor::new();
        let service = service(executor.clock());
        let start = Instant::now();
        for _ in 0..waiters {
            let call = service.clone().oneshot(());
            executor.spawn(async { drop(call.await.map_err(Into::into).unwrap()) });
        }
        assert_eq!(executor.run(), waiters);
        (start.elapsed(), executor.stats().polls)
    };
    let (few, many): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| (serve(FEW), serve(MANY))).unzip();
    let [(few, few_polls), (many, many_polls)] =
        [few, many].map(|rounds| rounds.into_iter().min().unwrap_or_default());
    println!(
        "waiters        {name}: {FEW} in {few:.1?} and {few_polls} polls; \
         {MANY} in {many:.1?} and {many_polls} polls; growth={:.1}",
        many.div_duration_f64(few),
    );
}
