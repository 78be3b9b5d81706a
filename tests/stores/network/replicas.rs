//! Three server processes on one store. Each is this test binary, running its `replica` test.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant};

use axum::routing::post;
use axum::{Router, body::Body};
use futures::future::join_all;
use http::{Request, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tower::BoxError;
use tower_steady::http::server::{IdempotencyLayer, Scope};
use tower_steady::spawn::Spawner;

use super::Backend;
use crate::servers::process::{PATIENCE, Port, Process};

const READY: &str = "the replica is ready";
/// Holds a byte for each run of a handler, in the replica's directory.
const RUNS: &str = "runs";

fn port_from(variable: &str) -> Option<u16> {
    Some(std::env::var(variable).ok()?.parse().unwrap())
}

/// The body of a replica, with `routes` given the store's port. Run by hand, it does nothing.
pub(crate) async fn serve<B: Backend>(routes: impl AsyncFnOnce(u16) -> Router) {
    let Some((port, store_port)) = port_from("REPLICA_PORT").zip(port_from("STORE_PORT")) else {
        return;
    };
    let once = async |lease, max_wait| {
        let spawner = Spawner::new(|task| drop(tokio::spawn(task)));
        let builder =
            IdempotencyLayer::builder(B::open(store_port).await, Scope::public(), spawner);
        builder.store_timeout(PATIENCE).lease(lease).max_wait(max_wait).build()
    };
    let work_for = |duration| {
        post(async move || {
            File::options().create(true).append(true).open(RUNS).unwrap().write_all(b".").unwrap();
            tokio::time::sleep(duration).await;
            uuid::Uuid::new_v4().to_string()
        })
    };
    let short = Duration::from_millis(300);
    let app = (routes(store_port).await)
        .route("/charge", work_for(short).layer(once(PATIENCE, PATIENCE).await))
        .route("/stuck", work_for(PATIENCE).layer(once(short * 2, Duration::ZERO).await));
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    println!("{READY}");
    axum::serve(listener, app).await.unwrap();
}

pub(crate) struct Replica {
    process: Option<Process>,
    port: Port,
    directory: TempDir,
}

impl Replica {
    pub(crate) fn start<B: Backend>(server: &B) -> Self {
        let (port, directory) = (Port::reserve(), TempDir::new().unwrap());
        let mut command = Process::command(&std::env::current_exe().unwrap(), "KILL");
        command.args([&format!("{}::replica", B::MODULE), "--exact", "--ignored", "--nocapture"]);
        command.env("REPLICA_PORT", port.number().to_string());
        command.env("STORE_PORT", server.port().to_string());
        let process = Some(Process::start(&mut command, directory.path(), READY));
        Self { process, port, directory }
    }

    fn runs(&self) -> usize {
        fs::read(self.directory.path().join(RUNS)).map_or(0, |runs| runs.len())
    }

    fn post(
        &self,
        path: &str,
    ) -> impl Future<Output = Result<(StatusCode, String), BoxError>> + use<> {
        let request = Request::post(format!("http://127.0.0.1:{}{path}", self.port.number()));
        let request = request.header("Idempotency-Key", "order-7").body(Body::empty()).unwrap();
        async move {
            let response =
                Client::builder(TokioExecutor::new()).build_http().request(request).await?;
            let status = response.status();
            let body = axum::body::to_bytes(Body::new(response.into_body()), 10_000).await?;
            Ok((status, String::from_utf8(body.into())?))
        }
    }
}

/// The answers to 100 concurrent requests for each replica.
pub(crate) async fn flood(replicas: &[Replica; 3], path: &str) -> Vec<(StatusCode, String)> {
    let requests = replicas.iter().cycle().take(300).map(|replica| replica.post(path));
    join_all(requests).await.into_iter().map(Result::unwrap).collect()
}

pub(crate) async fn three_processes_run_300_requests_with_one_key_once<B: Backend>() {
    let server = B::start();
    let replicas = [(); 3].map(|()| Replica::start(&server));
    let answers = BTreeSet::from_iter(flood(&replicas, "/charge").await);
    assert_eq!(answers.iter().map(|(status, _)| *status).collect::<Vec<_>>(), [StatusCode::OK]);
    assert_eq!(replicas.iter().map(Replica::runs).sum::<usize>(), 1);
}

pub(crate) async fn killing_the_owner_causes_no_second_run<B: Backend>() {
    let server = B::start();
    let mut replicas = [(); 3].map(|()| Replica::start(&server));
    let first = tokio::spawn(replicas[0].post("/stuck"));
    let start = Instant::now();
    let pause = async || {
        assert!(start.elapsed() < PATIENCE);
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    while replicas[0].runs() == 0 {
        pause().await;
    }
    replicas[0].process = None;
    assert!(first.await.unwrap().is_err());

    // The key is in progress until the lease runs out, and unknown from then on.
    let successor = Replica::start(&server);
    for replica in [&replicas[1], &replicas[2], &successor] {
        let (status, body) = loop {
            match replica.post("/stuck").await.unwrap() {
                (StatusCode::CONFLICT, _) => pause().await,
                answer => break answer,
            }
        };
        assert_eq!(status, StatusCode::INTERNAL_SERVER_ERROR);
        assert!(body.contains("unknown"), "{body}");
        assert_eq!(replica.runs(), 0);
    }
}
