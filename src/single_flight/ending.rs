//! Who gets the result of a call: everybody in the flight, or only the caller whose work it was.

use tower::BoxError;

use crate::error::SingleFlightError;

/// A result that every member of the flight gets.
pub(super) type Shared<T> = Result<T, SingleFlightError>;

pub(super) enum Ending<T> {
    ForAll(Shared<T>),
    ForOwner(BoxError),
}

impl<T> Ending<T> {
    pub(super) fn new(result: Result<T, impl Into<BoxError>>, share_errors: bool) -> Self {
        match result.map_err(Into::into) {
            Ok(value) => Self::ForAll(Ok(value)),
            Err(error) if share_errors => Self::ForAll(Err(SingleFlightError::shared(error))),
            Err(error) => Self::ForOwner(error),
        }
    }

    pub(super) fn for_waiters(&mut self) -> Option<Shared<T>>
    where
        T: Clone,
    {
        match self {
            Self::ForAll(shared) => Some(shared.clone()),
            Self::ForOwner(_) => None,
        }
    }

    pub(super) fn for_owner(self) -> Result<T, BoxError> {
        match self {
            Self::ForAll(shared) => Ok(shared?),
            Self::ForOwner(error) => Err(error),
        }
    }
}

/// The setter of a builder's `share_errors` field.
macro_rules! share_errors_setter {
    () => {
        /// Gives an error to every caller in the flight, so that none of them tries in turn. It is
        /// off by default.
        ///
        /// Errors cannot be cloned, so each caller, the first included, gets a
        /// [`SingleFlightError`](crate::error::SingleFlightError) whose `source` is the error. A
        /// panic is never shared.
        pub fn share_errors(mut self, share: bool) -> Self {
            self.share_errors = share;
            self
        }
    };
}

pub(super) use share_errors_setter;
