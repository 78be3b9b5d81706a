//! The layers for HTTP and gRPC.

pub mod client;
pub mod server;
mod stored_response;

pub use stored_response::*;
