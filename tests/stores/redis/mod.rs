mod arithmetic;
mod cluster;
mod faults;
mod keys;
mod retryable;

use tower_steady::rate_limit::{Check, LimitStore, Outcome};
use tower_steady::redis::RedisStore;

use crate::network::{NAMESPACE, records, suite};
use crate::servers::proxy::Proxy;
use crate::servers::redis::{Redis, connect, url};

async fn store(redis: &Redis) -> RedisStore {
    RedisStore::new(redis.connect().await, NAMESPACE)
}

async fn store_behind_proxy(redis: &Redis) -> (RedisStore, Proxy) {
    let proxy = Proxy::to(redis.port());
    (RedisStore::new(connect(&url(proxy.port())).await, NAMESPACE), proxy)
}

async fn take(store: &impl LimitStore, check: Check) -> Outcome {
    store.acquire(&[check]).await.unwrap().outcomes()[0]
}

#[tokio::test]
async fn conforms_on_tokio() {
    let redis = Redis::start();
    let store = store(&redis).await;
    suite().check_limits(&store).await.unwrap();
    suite().check_idempotency(&store).await.unwrap();
}

#[test]
fn conforms_on_smol_over_a_plain_resp3_connection() {
    let redis = Redis::start();
    smol::block_on(async {
        assert!(tokio::runtime::Handle::try_current().is_err());
        let client = redis::Client::open(format!("{}?protocol=resp3", redis.url())).unwrap();
        let config = redis::AsyncConnectionConfig::new();
        let config = config.set_response_timeout(None).set_connection_timeout(None);
        let connection = client.get_multiplexed_async_connection_with_config(&config).await;
        let store = RedisStore::new(connection.unwrap(), NAMESPACE);
        suite().check_limits(&store).await.unwrap();
        suite().check_idempotency(&store).await.unwrap();
    });
}

#[tokio::test]
async fn records_agree_with_the_memory_store() {
    let redis = Redis::start();
    records::agree_with_memory(&store(&redis).await).await;
}
