//! Limits and idempotency records in Redis.
