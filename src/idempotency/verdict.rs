use std::error::Error;
use std::fmt::{self, Write};
use std::io;

use tower::BoxError;

use crate::error::{IdempotencyError, IdempotencyErrorKind, StoreError, TimeoutError, causes};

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

    /// `Unknown` if `error` or one of its causes is listed here, and otherwise `Release`.
    ///
    /// - A [`TimeoutError`], or an [`io::Error`] of the kind `TimedOut`.
    /// - An [`IdempotencyError`] which says that inner work was abandoned or has already run.
    /// - A type or variant named `Elapsed`, `TimedOut`, `Timeout`, `TimeoutError` or
    ///   `TimeoutExpired` in its `Debug` output. That covers tower, Tokio, hyper, reqwest and
    ///   tonic, with no feature needed.
    /// - With the feature `tonic-0_14`, the status `DeadlineExceeded`.
    ///
    /// A timeout beneath a [`StoreError`] does not count: a layer whose store failed ran nothing.
    #[must_use]
    pub fn of_error(error: &(dyn Error + 'static)) -> Self {
        let in_doubt =
            causes(error).take_while(|cause| !cause.is::<StoreError>()).any(leaves_doubt);
        if in_doubt { Self::Unknown } else { Self::Release }
    }

    /// For a layer that keeps the inner error type, and so may not ask it to be an `Error`.
    #[cfg(feature = "http")]
    pub(crate) fn of_any_error(error: &dyn std::any::Any) -> Self {
        if let Some(boxed) = error.downcast_ref::<BoxError>() {
            return Self::of_error(&**boxed);
        }
        error.downcast_ref::<io::Error>().map_or(Self::Release, |error| Self::of_error(error))
    }
}

fn leaves_doubt(error: &(dyn Error + 'static)) -> bool {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        return error.kind() == io::ErrorKind::TimedOut;
    }
    if let Some(error) = error.downcast_ref::<IdempotencyError>() {
        use IdempotencyErrorKind::{OutcomeUnknown, ResultNotKept};
        return matches!(error.kind(), OutcomeUnknown | ResultNotKept);
    }
    #[cfg(feature = "tonic-0_14")]
    if let Some(status) = error.downcast_ref::<tonic::Status>() {
        return status.code() == tonic::Code::DeadlineExceeded;
    }
    error.is::<TimeoutError>() || is_named_as_timeout(error)
}

/// These types are private, or would bring Tokio in, so they cannot be downcast to. Missing one
/// would repeat a charge, whereas a false match only asks a person to look.
fn is_named_as_timeout(error: &dyn Error) -> bool {
    let mut name = LeadingName(String::new());
    let _ = write!(name, "{error:?}");
    matches!(&*name.0, "Elapsed" | "TimedOut" | "Timeout" | "TimeoutError" | "TimeoutExpired")
}

/// Collects the first word, then stops the formatting.
struct LeadingName(String);

impl Write for LeadingName {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = text.find(|c: char| !c.is_alphanumeric());
        self.0.push_str(&text[..end.unwrap_or(text.len())]);
        end.map_or(Ok(()), |_| Err(fmt::Error))
    }
}
