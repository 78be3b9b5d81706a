//! HTTP's adapter over the retry engine.

mod failure;
mod future;
mod layer;
mod recording;
mod request_body;
mod rule;
mod service;

pub use failure::Failure;
pub use future::{Attempts, RetryFuture};
pub use layer::{RetryBuilder, RetryLayer};
pub use recording::RecordedBody;
pub use request_body::{Replay, RequestBody};
pub use rule::{Outcome, SafeToRepeat};
pub use service::Retry;
