//! The error of the idempotency layers.
