use std::any::TypeId;
use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::idempotency::Run;
use crate::key::Key;

const MAX_CHARACTERS: usize = 255;

/// The idempotency key of the request being handled. The layer puts it in the request's
/// extensions. Unless a key is required, take it as an `Option`. `Debug` does not show it.
///
/// ```
/// use axum::Extension;
/// use tower_steady::http::server::IdempotencyKey;
///
/// async fn charge(Extension(key): Extension<IdempotencyKey>) -> String {
///     if key.run().is_rerun() {
///         // An earlier run was abandoned: ask the provider whether it went through.
///     }
///     format!("asked the provider under the key {}", key.derive("charge"))
/// }
/// ```
#[derive(Clone)]
pub struct IdempotencyKey {
    pub(super) text: HeaderValue,
    pub(super) key: Key,
    pub(super) run: Run,
    pub(super) store_type: TypeId,
}

impl IdempotencyKey {
    /// The key as the client chose it, without quotes. Two accounts may choose the same one, so
    /// give a provider [`derive`](Self::derive) instead.
    #[must_use]
    pub fn as_str(&self) -> &str {
        self.text.to_str().expect("a key is printable ASCII")
    }

    /// A key to pass on to a provider, in the form of a UUID.
    ///
    /// It is the same on every run, replica and release, and differs by scope, key and `purpose`.
    /// Give each call that the handler makes its own purpose.
    #[must_use]
    pub fn derive(&self, purpose: &str) -> String {
        let digest = Key::scoped(&self.key, purpose).digest("derived");
        let bytes = std::array::from_fn(|index| digest[index]);
        uuid::Builder::from_custom_bytes(bytes).into_uuid().to_string()
    }

    /// The key with its scope, as the layer's `lookup` and `clear` take it.
    #[must_use]
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Which run this is, and whether it takes over abandoned work.
    #[must_use]
    pub fn run(&self) -> &Run {
        &self.run
    }
}

impl fmt::Debug for IdempotencyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyKey").field("run", &self.run).finish_non_exhaustive()
    }
}

/// The key in the header `name`, or what is wrong with it, worded to follow the header's name.
pub(super) fn read_key(
    headers: &HeaderMap,
    name: &HeaderName,
) -> Result<Option<HeaderValue>, &'static str> {
    let mut found = None::<HeaderValue>;
    for line in headers.get_all(name) {
        let key = read_line(line)?;
        if found.is_some_and(|earlier| earlier != key) {
            return Err("was sent more than once, with different keys");
        }
        found = Some(key);
    }
    Ok(found)
}

/// The draft has a quoted Structured Field string. Stripe's clients, and most others, send it bare.
fn read_line(line: &HeaderValue) -> Result<HeaderValue, &'static str> {
    const NOT_ASCII: &str = "must be printable ASCII";
    let text = line.as_bytes().trim_ascii();
    // With no early exit, the bytes are checked many at a time.
    if !text.iter().fold(true, |all, byte| all & (b' '..=b'~').contains(byte)) {
        return Err(NOT_ASCII);
    }
    let key = if text.starts_with(b"\"") {
        const BAD_QUOTES: &str = "starts with a quote but is not one quoted string";
        let item: sfv::Item = sfv::Parser::new(text).parse().map_err(|_| BAD_QUOTES)?;
        let unquoted = item.bare_item.as_string().ok_or(BAD_QUOTES)?;
        HeaderValue::from_str(unquoted.as_str()).map_err(|_| NOT_ASCII)?
    } else if text.len() == line.len() {
        line.clone()
    } else {
        HeaderValue::from_bytes(text).map_err(|_| NOT_ASCII)?
    };
    match key.len() {
        _ if key.as_bytes().trim_ascii().is_empty() => Err("is empty"),
        ..=MAX_CHARACTERS => Ok(key),
        _ => Err("is longer than 255 characters"),
    }
}
