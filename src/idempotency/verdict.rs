use std::error::Error;
use std::fmt::Debug;
use std::io;

use tower::BoxError;

use crate::error::{StoreError, causes};

/// Types and variants that leave an effect in doubt.
const NAMES: [&str; 8] = [
    "DeadlineExceeded",
    "Elapsed",
    "OutcomeUnknown",
    "ResultNotKept",
    "TimedOut",
    "Timeout",
    "TimeoutError",
    "TimeoutExpired",
];

/// The same in the words of their messages, which is all that the `Debug` of `anyhow` shows.
const PHRASES: [&str; 5] = [
    "deadline has elapsed",
    "outcome unknown",
    "result was not kept",
    "timed out",
    "Timeout expired",
];

/// What the outcome of some work means for its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It is final: later calls get this result and do not run. An error cannot be copied, so
    /// after one they are told that the result was not kept.
    Keep,
    /// It failed and had no effect: the next call runs.
    Release,
    /// It may have had its effect: the work counts as abandoned.
    Unknown,
}

impl Verdict {
    /// The default rule: keep a success, and judge an error by [`of_error`](Self::of_error).
    #[must_use]
    pub fn of<T>(result: &Result<T, BoxError>) -> Self {
        result.as_ref().map_or_else(|error| Self::of_error(&**error), |_| Self::Keep)
    }

    /// `Unknown` if `error` tells of a timeout, or of inner idempotent work that was abandoned or
    /// has already run. Otherwise `Release`, also for a connection that broke.
    ///
    /// Most timeouts have private types, and many wrappers hide them from `source`. So this reads
    /// the `Debug` output of the error and of each cause, less any text in quotes. It looks for:
    ///
    /// - the names `DeadlineExceeded`, `Elapsed`, `TimedOut`, `Timeout`, `TimeoutError` and
    ///   `TimeoutExpired`, which cover this crate, `std`, tower, Tokio, hyper, reqwest and tonic;
    /// - their messages, such as "timed out", for `anyhow` and its like;
    /// - an [`IdempotencyError`](crate::error::IdempotencyError) of the kind `OutcomeUnknown` or
    ///   `ResultNotKept`;
    /// - with the feature `tonic-0_14`, the status `Cancelled`, with which a tonic server reports
    ///   that the deadline has passed.
    ///
    /// A missed timeout would repeat a charge, whereas a false match only asks a person to look,
    /// so the list may grow. An error caused by a [`StoreError`] is always `Release`: a layer whose
    /// store failed ran nothing.
    #[must_use]
    pub fn of_error(error: &(dyn Error + 'static)) -> Self {
        let ran_nothing = causes(error).any(|cause| cause.is::<StoreError>());
        Self::of_failure(!ran_nothing && causes(error).any(leaves_doubt))
    }

    /// For a layer that keeps the inner error type, and so may not ask it to be an `Error`.
    #[cfg(feature = "http")]
    pub(crate) fn of_any_error(error: &(impl Debug + 'static)) -> Self {
        let any: &dyn std::any::Any = error;
        let boxed = any.downcast_ref::<BoxError>().map(|boxed| Self::of_error(&**boxed));
        boxed
            .or_else(|| any.downcast_ref::<io::Error>().map(|error| Self::of_error(error)))
            .unwrap_or_else(|| Self::of_failure(shows_doubt(error)))
    }

    fn of_failure(in_doubt: bool) -> Self {
        if in_doubt { Self::Unknown } else { Self::Release }
    }
}

fn leaves_doubt(error: &(dyn Error + 'static)) -> bool {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        return error.kind() == io::ErrorKind::TimedOut;
    }
    #[cfg(feature = "tonic-0_14")]
    if let Some(status) = error.downcast_ref::<tonic::Status>() {
        return matches!(status.code(), tonic::Code::DeadlineExceeded | tonic::Code::Cancelled);
    }
    shows_doubt(&error)
}

fn shows_doubt(error: &dyn Debug) -> bool {
    let debug = format!("{error:?}").replace(r"\\", "").replace(r#"\""#, "");
    // The frames of a backtrace name every `Timeout` layer that the call passed through.
    let before_frames = debug.split("Stack backtrace:").next().unwrap_or_default();
    before_frames.split('"').step_by(2).any(|unquoted| {
        PHRASES.iter().any(|phrase| unquoted.contains(phrase))
            || unquoted.split(|c: char| !c.is_alphanumeric()).any(|word| NAMES.contains(&word))
    })
}
