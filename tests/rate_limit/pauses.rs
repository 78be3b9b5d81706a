//! A bucket's pause, which only a server's answer to the HTTP pacer can start.

use std::io;

use http::Response;
use tower::{Layer, Service, ServiceExt};
use tower_steady::http::client::{Pace, PaceLayer};
use tower_steady::rate_limit::Quota;
use tower_steady::testing::{MiniExecutor, MockService, Reply};

use crate::{Log, ms};

/// Answers each request with a 429 that asks for that many seconds, or with a 200 for none.
type Server = MockService<Option<u32>, Response<()>, io::Error>;

fn paced(executor: &MiniExecutor, log: &Log) -> (Server, Pace<Server>) {
    let server = Server::from_fn(executor.clock(), |pause| {
        let response = match pause {
            Some(seconds) => Response::builder().status(429).header("retry-after", seconds),
            None => Response::builder(),
        };
        Reply::ok(response.body(()).unwrap())
    });
    let builder = PaceLayer::builder(Quota::per_second(10)).clock(executor.clock()).name("api");
    (server.clone(), builder.on_event(log.listener()).build().layer(server))
}

#[test]
fn a_pause_voids_the_tokens_of_services_that_are_not_yet_ready() {
    let executor = MiniExecutor::new();
    let (server, mut service) = paced(&executor, &Log::default());
    let refused = executor.block_on(service.ready()).unwrap().call(Some(2));
    server.set_ready(false);
    let [_holding, leaving] = [(); 2].map(|()| executor.spawn(service.clone().oneshot(None)));
    executor.run_until_stalled();

    executor.block_on(refused).unwrap();
    leaving.cancel();
    executor.run_until_stalled();
    server.set_ready(true);
    executor.run();
    assert_eq!(server.call_times(), [0, 2000].map(ms));
}

#[test]
fn a_pause_is_reported_only_when_it_outlasts_the_one_in_force() {
    let (executor, log) = (MiniExecutor::new(), Log::default());
    let (_, mut service) = paced(&executor, &log);
    let calls =
        [2, 2, 1, 3].map(|pause| executor.block_on(service.ready()).unwrap().call(Some(pause)));
    for call in calls {
        executor.block_on(call).unwrap();
    }
    assert_eq!(log.take(), ["api: paused duration=2s", "api: paused duration=3s"]);
}
