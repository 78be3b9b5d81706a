//! The layers on real axum, hyper and tonic servers.
//!
//! Each test runs with the hooks that need no feature and, if the feature is on, without them.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::extract::{ConnectInfo, OriginalUri, Path};
use axum::middleware::{Next, from_fn};
use axum::{Router, routing};
use bytes::Bytes;
use futures::future::join_all;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic::transport::server::{TcpConnectInfo, TcpIncoming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceBuilder;
use tower_http::compression::CompressionLayer;
use tower_http::timeout::TimeoutLayer;
use tower_steady::http::server::{
    ClientIp, RateLimitFields, RateLimitLayer, Scope, SingleFlightBuilder, SingleFlightLayer,
};
use tower_steady::rate_limit::Quota;

use super::*;

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn serve(app: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// One request on a connection of its own.
async fn fetch(address: SocketAddr, http2: bool, request: Builder) -> Response<Bytes> {
    let uri = format!("http://{address}{}", request.uri_ref().unwrap());
    let client = Client::builder(TokioExecutor::new()).http2_only(http2).build_http();
    let (head, body) = client.request(empty(request.uri(uri))).await.unwrap().into_parts();
    Response::from_parts(head, body.collect().await.unwrap().to_bytes())
}

/// Holds handlers until a number of requests have started or joined a flight, so that the requests
/// overlap however slow the machine is.
#[derive(Clone)]
struct Gate {
    missing: watch::Sender<usize>,
    runs: Arc<AtomicUsize>,
}

impl Gate {
    fn new(requests: usize, builder: SingleFlightBuilder) -> (Self, SingleFlightLayer) {
        let missing = watch::Sender::new(requests);
        let gate = Self { missing: missing.clone(), runs: Arc::default() };
        let count = move |_: &Event<'_>| missing.send_modify(|n| *n = n.saturating_sub(1));
        (gate, builder.on_event(count).build())
    }

    async fn pass(self) {
        self.runs.fetch_add(1, SeqCst);
        let mut missing = self.missing.subscribe();
        let opened = tokio::time::timeout(ms(60_000), missing.wait_for(|n| *n == 0)).await;
        assert!(opened.is_ok(), "some requests never reached the layer");
    }

    fn runs(&self) -> usize {
        self.runs.load(SeqCst)
    }
}

fn public() -> SingleFlightBuilder {
    SingleFlightLayer::builder(Scope::public())
}

fn axum_peers() -> impl Iterator<Item = ClientIp> {
    let by_hand = ClientIp::peer()
        .peer_from(|request| Some(request.extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
    [by_hand].into_iter().chain(cfg!(feature = "axum-0_8").then(ClientIp::peer))
}

#[tokio::test]
async fn axum_shares_one_limit_across_routes_connections_and_protocols() {
    for client_ip in axum_peers() {
        let builder = RateLimitLayer::builder().rule("ip", client_ip, Quota::per_day(3));
        let limit = builder.fields(RateLimitFields::XRateLimit).build();
        let nested = Router::new().route("/b", routing::get(async || "b")).layer(limit.clone());
        let app = Router::new()
            .route("/a", routing::get(async || "a").layer(limit))
            .nest("/nested", nested)
            .route("/free", routing::get(async || "free"));
        let address = serve(app).await;

        for (path, http2, left) in [("/a", false, "2"), ("/nested/b", true, "1"), ("/a", true, "0")]
        {
            let response = fetch(address, http2, get(path)).await;
            assert_eq!(header(&response, "x-ratelimit-remaining"), Some(left));
            assert_eq!(
                (response.status().as_u16(), header(&response, "content-length")),
                (200, Some("1"))
            );
        }
        let refused = fetch(address, false, get("/nested/b")).await;
        assert!(refused.status() == 429 && header(&refused, "retry-after").is_some());
        assert_eq!(problem(refused.map(http_body_util::Full::new))["code"], "rate_limited");
        assert_eq!(fetch(address, false, get("/free")).await.status(), 200);
    }
}

/// The answers to two concurrent requests for each of two accounts, and the number of executions.
async fn nested_balances(builder: SingleFlightBuilder) -> (Vec<Response<Bytes>>, usize) {
    let (gate, layer) = Gate::new(4, builder);
    let held = gate.clone();
    let balance = async move |Path(id): Path<String>| {
        held.clone().pass().await;
        id
    };
    let account = Router::new().route("/balance", routing::get(balance).layer(layer));
    let address = serve(Router::new().nest("/accounts/{id}", account)).await;
    let request = |id| fetch(address, false, get(&format!("/accounts/{id}/balance")));
    (join_all([1, 2, 1, 2].map(request)).await, gate.runs())
}

#[tokio::test]
async fn nested_routes_of_two_accounts_are_never_shared() {
    let by_hand =
        public().original_uri(|request| Some(&request.extensions.get::<OriginalUri>()?.0));
    for builder in [by_hand].into_iter().chain(cfg!(feature = "axum-0_8").then(public)) {
        let (answers, runs) = nested_balances(builder).await;
        assert_eq!(answers.iter().map(Response::body).collect::<Vec<_>>(), ["1", "2", "1", "2"]);
        assert_eq!(runs, 2);
    }
}

#[tokio::test]
async fn a_nested_route_whose_whole_path_cannot_be_found_is_refused_with_the_fix() {
    // What a build without `axum-0_8` sees, in a build with or without it.
    let hide = async |mut request: axum::extract::Request, next: Next| {
        request.extensions_mut().remove::<OriginalUri>();
        next.run(request).await
    };
    let route = routing::get(async || "42").layer(public().build());
    let app = Router::new().route("/balance", route).layer(from_fn(hide));
    let address = serve(app.clone().nest("/accounts/{id}", app)).await;

    assert_eq!(fetch(address, false, get("/balance")).await.status(), 200);
    let refused = fetch(address, false, get("/accounts/1/balance")).await;
    assert_eq!(refused.status(), 500);
    let problem = problem(refused.map(http_body_util::Full::new));
    assert!(problem["detail"].as_str().unwrap().contains("axum-0_8"), "{problem}");
}

#[tokio::test]
async fn from_fn_timeout_and_compression_fit_on_either_side() {
    let mark = async |request: axum::extract::Request, next: Next| {
        ([("x-marked", "yes")], next.run(request).await)
    };
    let timeout = TimeoutLayer::with_status_code(http::StatusCode::GATEWAY_TIMEOUT, ms(60_000));
    let others = (CompressionLayer::new(), timeout, from_fn(mark));
    let plain = "rate ".repeat(200);

    for ours_outside in [true, false] {
        let (gate, coalesce) = Gate::new(4, public());
        let limit = RateLimitLayer::new(axum_peers().next().unwrap(), Quota::per_day(4));
        let (held, body) = (gate.clone(), plain.clone());
        let rates = async move || {
            held.clone().pass().await;
            body.clone()
        };
        let app = Router::new().route("/", routing::get(rates));
        let app = match ours_outside {
            true => app.layer((limit, coalesce, others.clone())),
            false => app.layer((others.clone(), limit, coalesce)),
        };
        let address = serve(app).await;
        let request =
            |encoding| fetch(address, false, get("/").header("accept-encoding", encoding));

        let answers = join_all(["gzip", "identity", "gzip", "identity"].map(request)).await;
        assert_eq!(gate.runs(), 2);
        assert!(answers.iter().all(|answer| header(answer, "x-marked") == Some("yes")));
        for pair in answers.chunks(2) {
            assert_eq!(header(&pair[0], "content-encoding"), Some("gzip"));
            assert!(pair[0].body().starts_with(b"\x1f\x8b") && pair[0].body() == answers[0].body());
            assert_eq!(pair[1].body(), &plain);
        }
        assert_eq!(request("gzip").await.status(), 429);
    }
}

#[tokio::test]
async fn a_timeout_on_either_side_ends_a_hung_flight() {
    let timeout = TimeoutLayer::with_status_code(http::StatusCode::GATEWAY_TIMEOUT, ms(20));
    let layer = public().build();
    let hung = || routing::get(std::future::pending::<()>);
    let app = Router::new()
        .route("/outside", hung().layer((timeout, layer.clone())))
        .route("/inside", hung().layer((layer.clone(), timeout)));
    let address = serve(app).await;

    let paths = ["/outside", "/outside", "/inside", "/inside"];
    let answers = join_all(paths.map(|path| fetch(address, false, get(path)))).await;
    assert!(answers.iter().all(|answer| answer.status() == 504));
    assert_eq!(layer.flight_count(), 0);
}

#[tokio::test]
async fn a_plain_hyper_server_takes_both_layers_on_either_protocol() {
    for (http2, method) in [(false, "GET"), (true, "GET"), (false, "HEAD"), (true, "HEAD")] {
        let (gate, coalesce) = Gate::new(3, public());
        let held = gate.clone();
        let service = ServiceBuilder::new()
            .layer(RateLimitLayer::new(ClientIp::peer(), Quota::per_day(3)))
            .layer(coalesce)
            .service_fn(move |request: Request<Incoming>| {
                let held = held.clone();
                async move {
                    held.pass().await;
                    let body = if request.method() == "HEAD" { "" } else { "hello" };
                    Response::builder().header("content-length", 5).body(body.to_owned())
                }
            });
        let (listener, address) = listen().await;
        tokio::spawn(async move {
            while let Ok((socket, peer)) = listener.accept().await {
                let service = service.clone().map_request(move |mut request: Request<Incoming>| {
                    request.extensions_mut().insert(peer);
                    request
                });
                tokio::spawn(async move {
                    let (socket, service) =
                        (TokioIo::new(socket), TowerToHyperService::new(service));
                    let _ = auto::Builder::new(TokioExecutor::new())
                        .serve_connection(socket, service)
                        .await;
                });
            }
        });

        let request = || fetch(address, http2, get("/").method(method));
        for answer in join_all([request(), request(), request()]).await {
            assert_eq!(header(&answer, "content-length"), Some("5"));
            assert_eq!(answer.body(), if method == "HEAD" { "" } else { "hello" });
        }
        assert_eq!(gate.runs(), 1);
        // On HTTP/2 hyper would send a body even in answer to HEAD, which breaks the stream.
        let (refused, whole) = (request().await, fetch(address, http2, get("/")).await);
        assert_eq!((refused.status().as_u16(), refused.body().is_empty()), (429, method == "HEAD"));
        assert_eq!(header(&refused, "content-length"), Some(&*whole.body().len().to_string()));
    }
}

#[tokio::test]
async fn a_tonic_client_gets_resource_exhausted_and_a_pushback() {
    let by_hand = ClientIp::peer()
        .peer_from(|request| Some(request.extensions.get::<TcpConnectInfo>()?.remote_addr()?.ip()));
    for client_ip in [by_hand].into_iter().chain(cfg!(feature = "tonic-0_14").then(ClientIp::peer))
    {
        let clock = MiniExecutor::new().clock();
        let limit =
            RateLimitLayer::builder().rule("ip", client_ip, Quota::per_minute(1)).clock(clock);
        let (listener, address) = listen().await;
        let server = tonic::transport::Server::builder()
            .layer(limit.build())
            .add_service(tonic_health::server::health_reporter().1);
        tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
        let endpoint = tonic::transport::Endpoint::new(format!("http://{address}")).unwrap();
        let mut client = HealthClient::new(endpoint.connect().await.unwrap());

        client.check(HealthCheckRequest::default()).await.unwrap();
        let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
        assert_eq!(status.code(), tonic::Code::ResourceExhausted);
        assert_eq!(status.message(), "The rate limit was exceeded.");
        assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "60000");
    }
}

#[cfg(feature = "tonic-0_14")]
#[tokio::test]
async fn one_tonic_service_can_be_limited_by_itself() {
    let limit = RateLimitLayer::new(ClientIp::peer(), Quota::per_day(1));
    let health = tower::Layer::layer(&limit, tonic_health::server::health_reporter().1);
    let (listener, address) = listen().await;
    let server = tonic::transport::Server::builder().add_service(health);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let endpoint = tonic::transport::Endpoint::new(format!("http://{address}")).unwrap();
    let mut client = HealthClient::new(endpoint.connect().await.unwrap());

    client.check(HealthCheckRequest::default()).await.unwrap();
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::ResourceExhausted);
}
