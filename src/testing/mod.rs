//! A small executor with virtual time, and the parts to test a stack on it.

pub mod conformance;
mod faulty_store;

pub use faulty_store::*;
