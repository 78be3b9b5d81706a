use super::{Severity, Summary};
use crate::error::StoreError;

/// What the layer decided.
#[derive(Debug)]
#[non_exhaustive]
pub enum IdempotencyEvent<'a> {
    /// The store failed.
    #[non_exhaustive]
    StoreFailed {
        /// How it failed.
        error: &'a StoreError,
    },
}

impl<'a> IdempotencyEvent<'a> {
    pub(super) fn summary(&self) -> Summary<'a> {
        match *self {
            Self::StoreFailed { error } => {
                Summary::new(Severity::Warning, "store_failed").error(error)
            }
        }
    }
}
