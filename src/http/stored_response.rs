//! A response as the idempotency layers keep it.
