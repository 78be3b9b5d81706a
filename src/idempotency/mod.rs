//! Work that runs once for each key.

mod claim;
mod record;
mod store;
mod value;

pub use claim::{Claim, Fingerprint, Token};
pub use record::{Record, RecordState};
pub use store::{Ack, Completion, IdempotencyStore};
#[cfg(feature = "serde")]
pub use value::Json;
pub use value::StoredValue;
