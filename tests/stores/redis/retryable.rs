use std::time::Duration;

use redis::{AsyncConnectionConfig, AsyncTypedCommands, Client};
use tower_steady::retry::{RetryPolicy, Retryable};

use crate::servers::process::PATIENCE;
use crate::servers::proxy::Proxy;
use crate::servers::redis::{Redis, connect, url};

#[tokio::test]
async fn timeouts_and_dropped_or_refused_connections_can_pass() {
    let mut redis = Redis::start();
    let proxy = Proxy::to(redis.port());
    let client = Client::open(url(proxy.port())).unwrap();
    let config = AsyncConnectionConfig::new().set_connection_timeout(None);
    let config = config.set_response_timeout(Some(PATIENCE));
    let connect = || client.get_multiplexed_async_connection_with_config(&config);

    proxy.lose_reply_to(b"lost");
    let dropped = connect().await.unwrap().get("lost").await.unwrap_err();
    assert!(dropped.is_connection_dropped() && dropped.is_retryable(), "{dropped}");

    let mut impatient = connect().await.unwrap();
    impatient.set_response_timeout(Duration::from_millis(10));
    proxy.hang();
    let timeout = impatient.get("key").await.unwrap_err();
    assert!(timeout.is_timeout() && timeout.is_retryable(), "{timeout}");

    redis.kill();
    let refused = Client::open(redis.url()).unwrap().get_connection().err().unwrap();
    assert!(refused.is_connection_refusal() && refused.is_retryable(), "{refused}");
}

#[tokio::test]
async fn a_servers_error_can_pass_only_if_it_is_about_the_server() {
    let redis = Redis::start();
    let mut connection = redis.connect().await;
    connection.set("text", "hello").await.unwrap();
    assert!(!connection.llen("text").await.unwrap_err().is_retryable());
    let not_a_number = redis::cmd("GET").arg("text").query_async::<u64>(&mut connection).await;
    assert!(!not_a_number.unwrap_err().is_retryable());

    let passing = ["LOADING", "BUSY", "TRYAGAIN", "CLUSTERDOWN", "MASTERDOWN", "READONLY"];
    for code in passing.into_iter().chain(["ERR", "NOAUTH", "NOPERM", "CROSSSLOT", "OOM"]) {
        let script = redis::Script::new("return redis.error_reply(ARGV[1] .. ' for the test')");
        let error = script.arg(code).invoke_async::<()>(&mut connection).await.unwrap_err();
        assert_eq!(error.is_retryable(), passing.contains(&code), "{error}");
    }
}

#[tokio::test]
async fn a_policy_retries_a_call_whose_reply_was_lost() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port());
    let connection = connect(&url(proxy.port())).await;
    proxy.lose_reply_to(b"greeting");
    let attempts = RetryPolicy::new().run(|attempt| {
        let mut connection = connection.clone();
        async move { connection.set("greeting", "hello").await.map(|()| attempt) }
    });
    assert_eq!(attempts.await.unwrap(), 2);
}
