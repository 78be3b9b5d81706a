use std::io;
use std::time::Duration;

use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_steady::http::client::{PaceBuilder, PaceLayer};
use tower_steady::rate_limit::Quota;
use tower_steady::testing::{MiniExecutor, MockService, Reply};

use crate::support::{Fields, attempts, ms, request, response, retry};

fn pace() -> PaceBuilder {
    PaceLayer::builder(Quota::per_second(10))
}

/// When three clones send, after another has received this response.
fn times_after(builder: PaceBuilder, status: u16, fields: Fields) -> Vec<Duration> {
    let executor = MiniExecutor::new();
    let replies = [response(status, fields)].into_iter().chain(vec![response(200, &[]); 3]);
    let mock = MockService::script(executor.clock(), replies.map(Reply::<_, io::Error>::ok));
    let service = builder.clock(executor.clock()).build().layer(mock.clone());
    assert_eq!(executor.block_on(service.clone().oneshot(())).unwrap().status(), status);
    executor.block_on(futures::future::join_all([(); 3].map(|()| service.clone().oneshot(()))));
    mock.call_times().split_off(1)
}

#[test]
fn all_clones_share_the_quota() {
    assert_eq!(
        times_after(PaceLayer::builder(Quota::per_second(2)), 200, &[]),
        [0, 500, 1000].map(ms)
    );
}

#[test]
fn a_refusal_or_an_exhausted_quota_pauses_every_clone_and_they_resume_in_turn() {
    let heard: [(u16, Fields); 4] = [
        (429, &[("retry-after", "2")]),
        (200, &[("ratelimit", "\"ip\";r=0;t=2"), ("age", "0")]),
        (403, &[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "2")]),
        (200, &[("grpc-status", "8"), ("grpc-retry-pushback-ms", "2000")]),
    ];
    for (status, fields) in heard {
        assert_eq!(times_after(pace(), status, fields), [2000, 2100, 2200].map(ms), "{fields:?}");
    }
}

#[test]
fn other_responses_pause_nobody() {
    let ignored: [(u16, Fields); 5] = [
        (503, &[]),
        (202, &[("retry-after", "2")]),
        (200, &[("ratelimit", "\"ip\";r=1;t=2")]),
        (200, &[("ratelimit", "\"ip\";r=0;t=2"), ("age", "30")]),
        (200, &[("grpc-status", "14"), ("grpc-retry-pushback-ms", "2000")]),
    ];
    for (status, fields) in ignored {
        assert_eq!(times_after(pace(), status, fields), [ms(0); 3], "{fields:?}");
    }
}

#[test]
fn a_refusal_that_names_no_time_pauses_briefly_and_ends_the_burst() {
    assert_eq!(times_after(pace(), 429, &[]), [100, 200, 300].map(ms));
    assert_eq!(times_after(pace().default_pause(ms(700)), 429, &[]), [700, 800, 900].map(ms));
    assert_eq!(times_after(pace().default_pause(ms(0)), 429, &[]), [ms(0); 3]);
}

#[test]
fn a_pause_is_bounded() {
    let a_day = [("retry-after", "86400")];
    assert_eq!(times_after(pace(), 429, &a_day)[0], ms(60_000));
    assert_eq!(times_after(pace().max_pause(ms(500)), 429, &a_day)[0], ms(500));
}

#[test]
fn inside_retry_each_attempt_takes_a_token() {
    let executor = MiniExecutor::new();
    let mock =
        MockService::from_fn(executor.clock(), |_| Reply::<_, io::Error>::ok(response(503, &[])));
    let pace = PaceLayer::builder(Quota::per_second(1)).clock(executor.clock()).build();
    let retry = retry().clock(executor.clock()).build();
    let service = ServiceBuilder::new().layer(retry).layer(pace.clone()).service(mock.clone());
    let call = executor.spawn(service.oneshot(request("GET", &[])));
    executor.advance(ms(500));
    assert_eq!(pace.waiter_count(), 1);
    assert_eq!(attempts(&executor.block_on(call).unwrap().unwrap()).0, 3);
    assert_eq!(mock.call_times(), [0, 1000, 2000].map(ms));
}
