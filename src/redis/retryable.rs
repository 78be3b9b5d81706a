use redis::{ErrorKind, RedisError, ServerErrorKind};

use crate::retry::Retryable;

/// Timeouts, dropped or refused connections and other I/O errors, and a server that is loading,
/// busy or failing over. A wrong type, a wrong password or a bad command would only fail again.
///
/// After a timeout or a dropped connection the command may have run, so retry only commands that
/// are safe to repeat: `GET` and `SET`, but not `INCR`.
impl Retryable for RedisError {
    fn is_retryable(&self) -> bool {
        use ServerErrorKind::{BusyLoading, ClusterDown, MasterDown, ReadOnly, TryAgain};
        match self.kind() {
            ErrorKind::Io
            | ErrorKind::ClusterConnectionNotFound
            | ErrorKind::Server(BusyLoading | ClusterDown | MasterDown | ReadOnly | TryAgain) => {
                true
            }
            _ => self.code() == Some("BUSY"),
        }
    }
}
