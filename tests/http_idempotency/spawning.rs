//! Calls awaited inside a spawned task. Rust checks `Send` there with every lifetime erased, those
//! of `BoxError` and of borrows included, and a future whose fields depend on them fails it.

use http_body_util::combinators::BoxBody;
use tower::util::BoxCloneService;
use tower::{BoxError, Service, service_fn};
use tower_steady::idempotency::{self, RunOnce};
use tower_steady::spawn::Spawner;

use crate::rig::*;

#[tokio::test]
async fn a_closure_that_borrows() {
    async fn charge(card: &str) -> Result<usize, BoxError> {
        Ok(card.len())
    }
    let once = RunOnce::new(MemoryStore::new());
    let task = tokio::spawn(async move {
        let card = String::from("4242");
        let first = once.run(&card, |_| charge(&card)).await.unwrap();
        let again = once.run(card.as_str(), async |_| charge(&card[1..]).await).await.unwrap();
        let cleared = once.clear(&card).await.unwrap();
        (first, again, cleared)
    });
    assert_eq!(task.await.unwrap(), (4, 4, true));
}

#[tokio::test]
async fn a_boxed_service_whose_request_and_response_borrow() {
    let echo = service_fn(async |order: &'static str| Ok::<_, BoxError>(order));
    let layer = idempotency::IdempotencyLayer::new(MemoryStore::new(), |_: &&str| Some(1));
    let mut service = layer.layer(BoxCloneService::new(echo));
    let task = tokio::spawn(async move {
        let call = service.ready().await.unwrap().call("first");
        call.await.unwrap()
    });
    assert_eq!(task.await.unwrap(), "first");
}

#[tokio::test]
async fn a_boxed_handler_with_boxed_bodies() {
    type Boxed = BoxBody<Bytes, BoxError>;
    let handler = service_fn(async |_: Request<Body<Boxed>>| {
        Ok::<_, BoxError>(Response::new(Boxed::default()))
    });
    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::public(), Spawner::none());
    let mut service = layer.layer(BoxCloneService::new(handler));
    let task = tokio::spawn(async move {
        let call = service.call(keyed("a").map(|_| Boxed::default()));
        call.await.unwrap().status()
    });
    assert_eq!(task.await.unwrap(), 200);
}
