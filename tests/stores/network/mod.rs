//! Checks that hold for Redis and Postgres alike. Each store's own tests call them.

pub(crate) mod records;

use tower_steady::idempotency::IdempotencyStore;
use tower_steady::testing::conformance::Suite;
use tower_steady::time::Clock;

pub(crate) const NAMESPACE: &str = "payments";

pub(crate) type Records = dyn IdempotencyStore<String>;

pub(crate) fn suite() -> Suite {
    Suite::new(Clock::system())
}
