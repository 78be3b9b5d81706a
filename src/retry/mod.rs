//! Retry with backoff, under a budget.
