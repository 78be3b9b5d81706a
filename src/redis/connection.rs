//! Running a script over any of the driver's connections.

use std::sync::OnceLock;

use redis::aio::{ConnectionManager, MultiplexedConnection};
use redis::cluster_async::ClusterConnection;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult};

use crate::error::{StoreError, StoreErrorKind};

/// A connection that a [`RedisStore`](super::RedisStore) can use. The trait is sealed.
///
/// | From `redis` 1.x | For |
/// |---|---|
/// | `aio::ConnectionManager` | one server |
/// | `cluster_async::ClusterConnection` | a Cluster |
/// | `aio::MultiplexedConnection` | one server, until the connection drops: it never reconnects |
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a connection that `RedisStore` can use",
    note = "pass `client.get_connection_manager().await?`, or for a Cluster \
            `client.get_async_connection().await?`, from version 1 of the `redis` crate"
)]
pub trait RedisConnection: sealed::Sealed {}

pub(super) use sealed::Connection;

mod sealed {
    pub trait Sealed {
        fn into_connection(self) -> Connection;
    }

    #[derive(Clone)]
    #[expect(missing_debug_implementations, reason = "a connection's address can hold a password")]
    pub enum Connection {
        Managed(super::ConnectionManager),
        Multiplexed(super::MultiplexedConnection),
        Cluster(super::ClusterConnection),
    }
}

macro_rules! connections {
    ($($variant:ident($type:ty)),+) => {$(
        impl RedisConnection for $type {}

        impl sealed::Sealed for $type {
            fn into_connection(self) -> Connection {
                Connection::$variant(self)
            }
        }
    )+};
}

connections!(
    Managed(ConnectionManager),
    Multiplexed(MultiplexedConnection),
    Cluster(ClusterConnection)
);

/// A Lua script that is harmless to run twice.
pub(super) struct Script {
    source: &'static str,
    hash: OnceLock<String>,
}

impl Script {
    pub(super) const fn new(source: &'static str) -> Self {
        Self { source, hash: OnceLock::new() }
    }

    /// The start of a call. Add `keys` keys to it, then the arguments.
    pub(super) fn call(&self, keys: usize) -> Cmd {
        let hash = self.hash.get_or_init(|| redis::Script::new(self.source).get_hash().into());
        let mut call = Cmd::with_capacity(8 + 2 * keys, 144 + 128 * keys);
        call.arg("EVALSHA").arg(hash).arg(keys);
        call
    }

    /// `call` with the source in place of its hash. Unlike `SCRIPT LOAD`, this goes to the one
    /// node that lacks the script, and cannot be undone by a flush before the call is sent again.
    fn with_source(&self, call: &Cmd) -> Cmd {
        let mut eval = redis::cmd("EVAL");
        eval.arg(self.source);
        for argument in call.args_iter().skip(2) {
            if let redis::Arg::Simple(bytes) = argument {
                eval.arg(bytes);
            }
        }
        eval
    }
}

impl Connection {
    pub(super) fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    pub(super) async fn run<T: FromRedisValue>(
        &mut self,
        script: &Script,
        call: &Cmd,
    ) -> Result<T, StoreError> {
        let mut reply = self.send(call).await;
        // The driver learns that a connection has closed only by failing a command on it.
        if reply.as_ref().is_err_and(RedisError::is_connection_dropped) {
            reply = self.send(call).await;
        }
        if reply.as_ref().is_err_and(|error| error.code() == Some("NOSCRIPT")) {
            reply = self.send(&script.with_source(call)).await;
        }
        reply.map_err(store_error)
    }

    async fn send<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Managed(connection) => command.query_async(connection).await,
            Self::Multiplexed(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }
}

fn store_error(error: RedisError) -> StoreError {
    let kind = match error.code() {
        Some("OOM") => StoreErrorKind::Full,
        Some("UNREADABLE" | "WRONGTYPE") => StoreErrorKind::Unreadable,
        _ if error.is_timeout() => StoreErrorKind::TimedOut,
        _ => StoreErrorKind::Unavailable,
    };
    StoreError::new(kind, error)
}
