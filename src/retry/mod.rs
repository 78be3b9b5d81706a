//! Retry with backoff, under a budget.

mod retryable;

pub use retryable::Retryable;
