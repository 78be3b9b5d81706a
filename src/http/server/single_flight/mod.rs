//! Concurrent identical `GET` and `HEAD` requests share one execution.

mod capture;
mod future;
mod identity;
mod layer;
mod service;
mod sharing;

pub use future::SingleFlightFuture;
pub use layer::{SingleFlightBuilder, SingleFlightLayer};
pub use service::SingleFlight;
