use tower::BoxError;

/// A value that a network store can keep as bytes.
///
/// Records outlive a deployment, so a new version of your type must read what the old one wrote.
/// A store reports a failure in either direction as
/// [`Unreadable`](crate::error::StoreErrorKind::Unreadable), and the work does not run again.
///
/// | Type | Bytes |
/// |---|---|
/// | `String`, `Vec<u8>`, `Bytes` | themselves |
/// | integers, `bool` | the decimal text, `true` or `false` |
/// | `()` | none |
/// | `Json<T>` (feature `serde`) | the JSON of `T` |
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be kept in a network store",
    note = "wrap it in `tower_steady::idempotency::Json` (feature `serde`), or implement \
            `tower_steady::idempotency::StoredValue`"
)]
pub trait StoredValue: Sized {
    /// The bytes to store.
    ///
    /// # Errors
    ///
    /// If this value has no stored form. The error is logged, so leave the value out of it.
    fn to_bytes(&self) -> Result<Vec<u8>, BoxError>;

    /// The value that was stored as `bytes`.
    ///
    /// # Errors
    ///
    /// If they are not the bytes of such a value. It must not panic.
    fn from_bytes(bytes: &[u8]) -> Result<Self, BoxError>;
}

impl StoredValue for Vec<u8> {
    fn to_bytes(&self) -> Result<Vec<u8>, BoxError> {
        Ok(self.clone())
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(bytes.to_vec())
    }
}

#[cfg(feature = "http")]
impl StoredValue for bytes::Bytes {
    fn to_bytes(&self) -> Result<Vec<u8>, BoxError> {
        Ok(self.to_vec())
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(Self::copy_from_slice(bytes))
    }
}

impl StoredValue for () {
    fn to_bytes(&self) -> Result<Vec<u8>, BoxError> {
        Ok(Vec::new())
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, BoxError> {
        if bytes.is_empty() { Ok(()) } else { Err("expected no bytes for `()`".into()) }
    }
}

macro_rules! as_text {
    ($($type:ty),+) => {$(
        impl StoredValue for $type {
            fn to_bytes(&self) -> Result<Vec<u8>, BoxError> {
                Ok(self.to_string().into_bytes())
            }

            fn from_bytes(bytes: &[u8]) -> Result<Self, BoxError> {
                Ok(str::from_utf8(bytes)?.parse()?)
            }
        }
    )+};
}

as_text!(String, bool, u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

/// Keeps any serde type in a network store, as JSON. `Debug` does not show it.
///
/// ```
/// use tower_steady::idempotency::{Json, StoredValue};
///
/// let bytes = Json(vec![1, 2]).to_bytes()?;
/// assert_eq!(bytes, b"[1,2]");
/// assert_eq!(Json::from_bytes(&bytes).ok(), Some(Json(vec![1, 2])));
/// # Ok::<(), tower::BoxError>(())
/// ```
#[cfg(feature = "serde")]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Json<T>(pub T);

#[cfg(feature = "serde")]
crate::util::opaque_debug!(Json<T>);

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> StoredValue for Json<T> {
    fn to_bytes(&self) -> Result<Vec<u8>, BoxError> {
        Ok(serde_json::to_vec(&self.0)?)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, BoxError> {
        // serde's own message quotes the stored data, which must stay out of logs.
        serde_json::from_slice(bytes).map(Self).map_err(|error| {
            let expected = std::any::type_name::<T>();
            format!("the value is not the JSON of a `{expected}` (column {})", error.column())
                .into()
        })
    }
}
