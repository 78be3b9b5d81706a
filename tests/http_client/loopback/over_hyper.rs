use std::io;

use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tower::{ServiceExt, service_fn};

use super::*;

async fn post<B>(stack: Stack, address: SocketAddr, is_safe: bool, body: B) -> Result<(), BoxError>
where
    B: RequestBody
        + http_body::Body<Data = Bytes, Error = std::convert::Infallible>
        + Send
        + Unpin
        + 'static,
{
    let client = Client::builder(TokioExecutor::new()).build_http();
    let request = Request::post(format!("http://{address}/"))
        .header(safety_header(is_safe), "")
        .body(body)?;
    let response = stack.over(client).oneshot(request).await?;
    expect_reply(&response.into_body().collect().await?.to_bytes())
}

async fn post_from_memory(
    stack: Stack,
    address: SocketAddr,
    is_safe: bool,
) -> Result<(), BoxError> {
    post(stack, address, is_safe, Full::<Bytes>::from(payload())).await
}

async fn post_boxed(stack: Stack, address: SocketAddr, is_safe: bool) -> Result<(), BoxError> {
    post(stack, address, is_safe, Full::<Bytes>::from(payload()).boxed()).await
}

#[tokio::test]
async fn survives_each_fault_only_if_safe() {
    super::survives_each_fault_only_if_safe(post_from_memory).await;
    super::survives_each_fault_only_if_safe(post_boxed).await;
}

#[tokio::test]
async fn a_refused_connection_is_retried_and_with_the_feature_for_any_request() {
    assert_eq!(attempts_when_refused(post_from_memory, true).await, ATTEMPTS);
    let unsafe_attempts = if cfg!(feature = "hyper-util-0_1") { ATTEMPTS } else { 1 };
    assert_eq!(attempts_when_refused(post_from_memory, false).await, unsafe_attempts);
}

#[cfg(feature = "hyper-util-0_1")]
#[tokio::test]
async fn a_bad_url_is_not_retried() {
    let (address, _held) = closed_port();
    for url in ["/no-host".to_owned(), format!("ftp://{address}/"), format!("https://{address}/")] {
        let (stack, client) =
            (Stack::default(), Client::builder(TokioExecutor::new()).build_http());
        stack
            .over(client)
            .oneshot(Request::get(&url).body(String::new()).unwrap())
            .await
            .unwrap_err();
        assert_eq!(stack.attempts(), 1, "{url}");
    }
}

#[tokio::test]
async fn a_host_that_does_not_exist_is_not_retried_but_a_resolver_outage_is() {
    for (text, attempts) in LOOKUP_FAILURES {
        let resolver = service_fn(move |_| async move {
            Err::<std::iter::Empty<SocketAddr>, _>(io::Error::other(text))
        });
        let client =
            Client::builder(TokioExecutor::new()).build(HttpConnector::new_with_resolver(resolver));
        let (stack, request) =
            (Stack::default(), Request::get("http://bank.invalid/").body(String::new()));
        stack.over(client).oneshot(request.unwrap()).await.unwrap_err();
        assert_eq!(stack.attempts(), attempts, "{text}");
    }
}
