//! The `Idempotency-Key` layer, on virtual time and on real servers.
#![cfg(feature = "http")]

mod bodies;
mod cost;
mod format;
mod keys;
mod outcomes;
mod rig;
mod servers;
mod spawning;
