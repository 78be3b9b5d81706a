//! Token buckets, and the layers that refuse or pace calls with them.

mod quota;
mod store;

pub use quota::Quota;
pub use store::{Check, Decision, LimitStore, Outcome};
