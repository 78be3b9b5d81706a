//! Layers for axum, hyper and tonic servers.

mod idempotency;
mod original_uri;
mod refusal;
mod refusal_kind;
mod scope;

pub use idempotency::*;
use original_uri::{UriSource, original_uri_setter};
pub use refusal::Refusal;
use refusal::{Refuser, refusal_setter};
pub use refusal_kind::RefusalKind;
pub use scope::Scope;
