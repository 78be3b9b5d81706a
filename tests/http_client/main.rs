//! The HTTP client stack: rules and timing on virtual time, then real clients on loopback.
#![cfg(feature = "http")]

mod bodies;
mod buffering;
mod grpc;
mod keys;
mod rules;
mod server_delay;
mod support;
