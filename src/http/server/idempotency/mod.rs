//! The `Idempotency-Key` header.

mod future;
mod handler;
mod key;
mod layer;
mod service;
mod verdict;

pub use future::IdempotencyFuture;
pub use key::IdempotencyKey;
pub use layer::{IdempotencyBuilder, IdempotencyLayer};
pub use service::Idempotency;
