//! Layers for axum, hyper and tonic servers.

mod idempotency;

pub use idempotency::*;
