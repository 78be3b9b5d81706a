mod gate;
mod layer;
mod service;

pub(crate) use gate::Gate;
pub use layer::{PaceBuilder, PaceLayer};
pub use service::Pace;
