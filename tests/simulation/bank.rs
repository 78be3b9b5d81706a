//! The application: it charges, quotes rates, and misbehaves as real handlers do.

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header::LOCATION};
use http_body_util::Full;
use tower_steady::http::server::IdempotencyKey;

use crate::journal::{Observer, Order};

pub type Payload = Full<Bytes>;

pub fn receipt(id: usize, order: Order) -> String {
    format!("charge {id} for {order:?}")
}

/// Lookups with one path are coalesced, so orders share a few.
pub fn rates_path(order: Order) -> String {
    format!("/rates/{}", order.number % 2)
}

pub fn quote(account: usize, path: &str) -> String {
    format!("{path} for account {account}")
}

pub async fn handle<B>(observer: Observer, request: Request<B>) -> Response<Payload> {
    let (head, _) = request.into_parts();
    let order: Order = *head.extensions.get().unwrap();
    if head.method == Method::GET {
        observer.pause(50..400).await;
        return Response::new(quote(order.account, head.uri.path()).into());
    }
    if head.extensions.get::<IdempotencyKey>().unwrap().run().is_rerun() {
        observer.write(|journal| journal.reruns.push(order));
    }
    charge(&observer, order).await
}

async fn charge(observer: &Observer, order: Order) -> Response<Payload> {
    let answer = |status| Response::builder().status(status);
    let empty = |status| answer(status).body(Payload::default()).unwrap();

    observer.pause(0..100).await;
    match observer.dice.below(25) {
        0..3 => return empty(StatusCode::SERVICE_UNAVAILABLE),
        3 => return empty(StatusCode::PAYMENT_REQUIRED),
        4 => {
            observer.note("fault: handler panicked");
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new(HandlerPanic));
        }
        _ => {}
    }

    let id = observer.write(|journal| {
        journal.effects.push(order);
        journal.effects.len() - 1
    });
    observer.trace(format_args!("EFFECT {id} for {order:?}"));

    if observer.dice.chance(0.15) {
        observer.note("fault: handler slower than the lease");
        observer.pause(1500..4000).await;
    }
    observer.pause(0..200).await;
    if observer.dice.chance(0.04) {
        observer.write(|journal| journal.in_doubt.push(order));
        return empty(StatusCode::GATEWAY_TIMEOUT);
    }
    let created = answer(StatusCode::CREATED).header(LOCATION, format!("/charges/{id}"));
    created.body(receipt(id, order).into()).unwrap()
}

/// Tells the handler's own panic from one in a layer, which fails the run.
pub struct HandlerPanic;
