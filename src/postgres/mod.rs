//! Idempotency records in Postgres.
