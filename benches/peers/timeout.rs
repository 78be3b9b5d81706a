//! What a timeout adds to a call that waits once, and so has to set a timer.

use std::convert::Infallible;
use std::time::Duration;

use tokio::runtime::Runtime;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_steady::testing::yield_times;
use tower_steady::timeout::TimeoutLayer;

use crate::harness::{Comparison, Pick, Row, Sample, runtime, time};

pub(crate) const ROWS: &[Row] = &[("timeout", in_time)];

const CALLS: usize = 1000;
const LIMIT: Duration = Duration::from_secs(15);

fn in_time() -> Comparison {
    let mut bare = service_fn(async |n: usize| {
        yield_times(1).await;
        Ok::<_, Infallible>(n)
    });
    let mut ours = TimeoutLayer::new(LIMIT).layer(bare);
    let mut peer = tower::timeout::TimeoutLayer::new(LIMIT).layer(bare);
    let runtime = &runtime();
    Comparison::of(
        100,
        Pick::Minimum,
        &mut [
            ("ours", &mut || round(runtime, &mut ours)),
            ("tower", &mut || round(runtime, &mut peer)),
            ("bare", &mut || round(runtime, &mut bare)),
        ],
    )
    .overhead()
}

fn round(runtime: &Runtime, service: &mut impl Service<usize, Response = usize>) -> Sample {
    let mut in_turn = async || {
        for n in 0..CALLS {
            assert!((&mut *service).oneshot(n).await.is_ok_and(|reply| reply == n));
        }
    };
    time(1, |_| runtime.block_on(in_turn())).each_of(CALLS)
}
