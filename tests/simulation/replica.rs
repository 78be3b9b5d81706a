//! One server process, from its start to its crash.

use std::convert::Infallible;
use std::io;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use futures::future::{Either, Shared, select};
use futures::{FutureExt, StreamExt};
use http::{Request, Response, request::Parts};
use http_body_util::BodyExt;
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, ServiceExt};
use tower_steady::http::server::{
    IdempotencyLayer, RateLimitFields, RateLimitLayer, Scope, SingleFlightLayer,
};
use tower_steady::idempotency::Verdict;
use tower_steady::rate_limit::Fallback;
use tower_steady::spawn::Spawner;
use tower_steady::testing::Handle;
use tower_steady::time::Instant;

use crate::bank::{self, HandlerPanic, Payload};
use crate::cluster::Stores;
use crate::connection::Connection;
use crate::journal::{Observer, Order};
use crate::scenario::{ACCOUNT_QUOTA, LEASE, REPLICAS, Scenario};

/// Completes when the process dies.
pub type Death = Shared<oneshot::Receiver<()>>;

#[derive(Clone)]
pub struct Replica {
    app: BoxCloneSyncService<Request<Payload>, Response<Payload>, Infallible>,
    death: Death,
    life: Arc<std::sync::Mutex<Option<oneshot::Sender<()>>>>,
    pub spawner: Spawner,
    pub limits: RateLimitLayer,
    pub keys: IdempotencyLayer,
    pub flights: SingleFlightLayer,
}

#[derive(Clone, Copy)]
struct Arrival(Instant);

fn account(request: &Parts) -> Option<usize> {
    request.extensions.get::<Order>().map(|order| order.account)
}

impl Replica {
    pub fn start(
        scenario: &Scenario,
        stores: &Stores,
        observer: &Observer,
        tasks: &Handle,
    ) -> Self {
        observer.write(|journal| journal.starts += 1);
        let (life, death) = oneshot::channel();
        let death = death.shared();
        let spawner = match scenario.finishes_orphans {
            true => mortal_spawner(tasks, &death),
            false => Spawner::none(),
        };
        let clock = || observer.clock.clone();

        let limits = RateLimitLayer::builder()
            .rule("account", account, ACCOUNT_QUOTA)
            .store(stores.limits.clone())
            .fallback(match scenario.falls_back_locally {
                true => Fallback::local_share(1.0 / REPLICAS as f64).unwrap(),
                false => Fallback::refuse(),
            })
            .fields(RateLimitFields::Draft10);
        let limits = limits.name("limits").clock(clock()).on_event(observer.listener()).build();

        let connection = Connection {
            store: stores.records.clone(),
            death: death.clone(),
            observer: observer.clone(),
        };
        let keys = IdempotencyLayer::builder(connection, Scope::from_fn(account), spawner.clone())
            .require_key(true)
            // This handler panics only before its effect.
            .panic_verdict(Verdict::Release)
            .lease(LEASE)
            .store_timeout(Duration::from_millis(250))
            .max_wait(Duration::from_millis(if scenario.duplicates_wait { 700 } else { 0 }))
            .rerun_abandoned(scenario.reruns_abandoned);
        let keys = keys.name("keys").clock(clock()).on_event(observer.listener()).build();

        let flights = SingleFlightLayer::builder(Scope::from_fn(account));
        let flights = flights.name("flights").clock(clock()).on_event(observer.listener()).build();

        let (door, gate, handler) = (clock(), observer.clone(), observer.clone());
        let app = ServiceBuilder::new()
            .map_request(move |mut request: Request<Payload>| {
                request.extensions_mut().insert(Arrival(door.now()));
                request
            })
            .layer(limits.clone())
            .map_request(move |request: Request<Payload>| {
                let Arrival(arrival) = *request.extensions().get().unwrap();
                let Order { account, .. } = *request.extensions().get().unwrap();
                let span = (arrival, gate.clock.now());
                gate.write(|journal| journal.accounts[account].admitted.push(span));
                request
            })
            .layer(flights.clone())
            .layer(keys.clone())
            .service_fn(move |request| {
                bank::handle(handler.clone(), request).map(Ok::<_, Infallible>)
            })
            .and_then(async |response: Response<_>| {
                let (head, body) = response.into_parts();
                let body = BodyExt::collect(body).await.unwrap().to_bytes();
                Ok(Response::from_parts(head, Payload::new(body)))
            });

        let life = Arc::new(Some(life).into());
        Self { app: BoxCloneSyncService::new(app), death, life, spawner, limits, keys, flights }
    }

    /// Every handler and background task is dropped, and none can tell the store.
    pub fn kill(&self) {
        self.life.lock().unwrap().take();
    }

    pub async fn serve(self, request: Request<Payload>) -> io::Result<Response<Payload>> {
        let handler = pin!(AssertUnwindSafe(self.app.oneshot(request)).catch_unwind());
        match select(self.death, handler).await {
            Either::Right((Ok(Ok(response)), _)) => Ok(response),
            Either::Right((Err(panic), _)) if !panic.is::<HandlerPanic>() => resume_unwind(panic),
            _ => Err(io::ErrorKind::ConnectionReset.into()),
        }
    }
}

/// A spawner whose tasks end with their process.
fn mortal_spawner(tasks: &Handle, death: &Death) -> Spawner {
    let (sender, receiver) = mpsc::unbounded();
    let (handle, death) = (tasks.clone(), death.clone());
    let incoming = receiver.take_until(death.clone());
    tasks.spawn_named(
        "replica",
        incoming.for_each(move |task| {
            handle.spawn_named("background work", select(death.clone(), task).map(drop));
            std::future::ready(())
        }),
    );
    Spawner::new(move |task| drop(sender.unbounded_send(task)))
}
