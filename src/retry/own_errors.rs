//! What retry makes of this crate's own errors.

use std::error::Error;

use super::rule::decide_as;
use super::{Decision, Retryable};
use crate::error::{StoreError, StoreErrorKind, TimeoutError};

/// The decision for `error` if it is one of ours. Its causes are not searched.
pub(crate) fn decide_own(error: &(dyn Error + 'static)) -> Option<Decision> {
    decide_as::<TimeoutError>(error).or_else(|| decide_as::<StoreError>(error))
}

impl Retryable for TimeoutError {
    fn is_retryable(&self) -> bool {
        true
    }
}

/// All but a record that cannot be read.
impl Retryable for StoreError {
    fn is_retryable(&self) -> bool {
        self.kind() != StoreErrorKind::Unreadable
    }
}
