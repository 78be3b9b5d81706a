//! What a listener that does nothing adds to a refusal, which emits one event.

use std::convert::Infallible;
use std::future::ready;

use tower::{Layer, service_fn};
use tower_steady::rate_limit::{Quota, RateLimitLayer};

use crate::harness::{Comparison, Pick, Row, call_now, time};
use crate::limits::{CALLS, SHORT_ROUNDS};

pub(crate) const ROWS: &[Row] = &[("listener", listener)];

fn listener() -> Comparison {
    let bare = service_fn(|n: usize| ready(Ok::<_, Infallible>(n)));
    let builder = || RateLimitLayer::builder().rule("all", |_| Some(()), Quota::per_day(1));
    let [mut absent, mut empty] = [builder(), builder().on_event(|_| {})].map(|builder| {
        let mut service = builder.build().layer(bare);
        assert!(call_now(&mut service, 0).is_ok());
        move || time(CALLS, |n| call_now(&mut service, n).unwrap_err())
    });
    Comparison::of(
        SHORT_ROUNDS,
        Pick::Minimum,
        &mut [("no listener", &mut absent), ("an empty one", &mut empty)],
    )
}
