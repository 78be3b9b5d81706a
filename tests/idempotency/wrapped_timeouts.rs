//! Timeouts inside the error types that applications really have.

use std::error::Error;
use std::{fmt, io};

use crate::rig::*;

/// As with `#[error(transparent)]`, `source` does not lead to the wrapped error.
#[derive(Debug)]
struct Transparent<E>(E);

/// As with `anyhow`, `Debug` shows a message and not a type.
struct Report(String);

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl<E> fmt::Display for Transparent<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the charge failed")
    }
}

impl<E: fmt::Debug> Error for Transparent<E> {}

fn hidden(inner: impl fmt::Debug + 'static) -> Verdict {
    Verdict::of_error(&Transparent(inner))
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_is_not_a_source_is_still_unknown() {
    let rig = Rig::new([Reply::hang(), Reply::hang(), declined(ms(0))]);
    let timeout = tower_steady::timeout::TimeoutLayer::builder(ms(1)).clock(rig.executor.clock());
    let ours = timeout.build().layer(rig.provider.clone()).oneshot(("", 0));
    let ours = rig.executor.block_on(ours).unwrap_err();
    let layer = rig.builder().verdict(|_| Verdict::Keep).build();
    rig.start(&layer, "abandoned").cancel();
    rig.send(&layer, "not kept").unwrap_err();
    let errors: [BoxError; 7] = [
        ours,
        rig.send(&layer, "abandoned").unwrap_err(),
        rig.send(&layer, "not kept").unwrap_err(),
        tokio::time::timeout(ms(1), std::future::pending::<()>()).await.unwrap_err().into(),
        tower::timeout::error::Elapsed::new().into(),
        io::Error::from(io::ErrorKind::TimedOut).into(),
        tonic::TimeoutExpired(()).into(),
    ];
    for error in errors {
        assert_eq!(hidden(Report(error.to_string())), Verdict::Unknown, "{error}");
        assert_eq!(hidden((r#"a "quote, a slash \"#, error)), Verdict::Unknown);
    }
    assert_eq!(hidden(tonic::Status::deadline_exceeded("")), Verdict::Unknown);
}

#[test]
fn quoted_text_longer_names_and_backtraces_are_no_timeouts() {
    #[derive(Debug)]
    struct PoolTimedOut;

    assert_eq!(hidden(PoolTimedOut), Verdict::Release);
    assert_eq!(hidden(r#"the note said " Timeout, it timed out"#), Verdict::Release);
    let report = "declined\n\nStack backtrace:\n 0: tower::timeout::Timeout<S>::call";
    assert_eq!(hidden(Report(report.into())), Verdict::Release);
}

#[cfg(feature = "tonic-0_14")]
#[test]
fn a_deadline_that_a_tonic_server_enforced_is_unknown() {
    let sent = tonic::Status::from_error(tonic::TimeoutExpired(()).into());
    let received = tonic::Status::new(sent.code(), sent.message());
    assert_eq!(Verdict::of_error(&received), Verdict::Unknown);
}
