use std::fmt;
use std::sync::Arc;

use redis::{Cmd, RedisWrite};
use smallvec::SmallVec;

use super::RedisConnection;
use super::connection::Connection;
use crate::key::Key;

const DEFAULT_PREFIX: &str = "steady";

/// A store for rate limits and for idempotency records. Clones share the connection.
///
/// Every call is one script, on Redis's clock, and every key expires by itself. On a Cluster the
/// rules of one request are checked one after another, unless you set a
/// [`hash_tag`](RedisStoreBuilder::hash_tag).
#[derive(Clone)]
pub struct RedisStore(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) connection: Connection,
    /// Whether one script can reach all the buckets.
    pub(super) buckets_are_together: bool,
    namespace: String,
    bucket_prefix: String,
    record_prefix: String,
}

/// The settings of a [`RedisStore`].
#[derive(Clone)]
#[must_use = "call `build` to get the store"]
pub struct RedisStoreBuilder {
    connection: Connection,
    namespace: String,
    prefix: String,
    hash_tag: Option<String>,
}

impl RedisStore {
    /// A store with the default settings.
    ///
    /// Stores with the same `namespace` share their buckets and records. Give each service its
    /// own, and never change it: the records under the old one would no longer be found.
    pub fn new(connection: impl RedisConnection, namespace: impl Into<String>) -> Self {
        Self::builder(connection, namespace).build()
    }

    /// A store with other settings. The arguments are those of [`new`](Self::new).
    pub fn builder(
        connection: impl RedisConnection,
        namespace: impl Into<String>,
    ) -> RedisStoreBuilder {
        RedisStoreBuilder {
            connection: connection.into_connection(),
            namespace: namespace.into(),
            prefix: DEFAULT_PREFIX.into(),
            hash_tag: None,
        }
    }
}

impl RedisStoreBuilder {
    /// What every key starts with, before a colon (default `steady`), for an ACL or a `SCAN`.
    ///
    /// Like the namespace, it must stay the same for records to be found.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Puts every bucket in the one Cluster slot that `tag` picks.
    ///
    /// The rules of a request are then all-or-nothing in one round trip, as on one server, and one
    /// node carries all the limits. Idempotency records stay spread over the nodes.
    pub fn hash_tag(mut self, tag: impl Into<String>) -> Self {
        self.hash_tag = Some(tag.into());
        self
    }

    /// Makes the store. It sends nothing until it is used.
    #[must_use]
    pub fn build(self) -> RedisStore {
        let prefix = without_braces(self.prefix.strip_suffix(':').unwrap_or(&self.prefix));
        RedisStore(Arc::new(Shared {
            buckets_are_together: self.hash_tag.is_some() || !self.connection.is_cluster(),
            bucket_prefix: match &self.hash_tag {
                Some(tag) => format!("{prefix}:{{limit:{}}}:", without_braces(tag)),
                None => format!("{prefix}:limit:"),
            },
            record_prefix: format!("{prefix}:idempotency:"),
            connection: self.connection,
            namespace: self.namespace,
        }))
    }
}

/// Braces in a key would choose its slot.
fn without_braces(text: &str) -> String {
    text.replace('%', "%25").replace('{', "%7B").replace('}', "%7D")
}

impl Shared {
    pub(super) fn add_bucket_name(&self, call: &mut Cmd, key: &Key) {
        self.add_name(call, &self.bucket_prefix, key);
    }

    pub(super) fn add_record_name(&self, call: &mut Cmd, key: &Key) {
        self.add_name(call, &self.record_prefix, key);
    }

    fn add_name(&self, call: &mut Cmd, prefix: &str, key: &Key) {
        let mut digits = [0; 64];
        hex::encode_to_slice(key.digest(&self.namespace), &mut digits).expect("two for each byte");
        let mut name = SmallVec::<[u8; 128]>::from_slice(prefix.as_bytes());
        name.extend_from_slice(&digits);
        call.write_arg(&name);
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("namespace", &self.0.namespace).finish_non_exhaustive()
    }
}

impl fmt::Debug for RedisStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStoreBuilder")
            .field("namespace", &self.namespace)
            .field("prefix", &self.prefix)
            .field("hash_tag", &self.hash_tag)
            .finish_non_exhaustive()
    }
}
