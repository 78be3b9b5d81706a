//! Running a statement through the driver.

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{PgConnection, PgPool, Postgres};

use crate::error::{StoreError, StoreErrorKind};

/// How often one call sends its statement when other writers keep getting in first.
pub(super) const MAX_ATTEMPTS: usize = 16;

const SERIALIZATION_FAILURE: &str = "40001";
const UNDEFINED_TABLE: &str = "42P01";
const DISK_FULL: &str = "53100";

/// A pool that a [`PostgresStore`](super::PostgresStore) can use: the `PgPool` of `sqlx` 0.9. The
/// trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a pool that `PostgresStore` can use",
    note = "pass a `PgPool` from version 0.9 of `sqlx`, by value: its clones share the connections"
)]
pub trait PostgresPool: sealed::Sealed {}

impl PostgresPool for PgPool {}

mod sealed {
    pub trait Sealed {
        fn into_pool(self) -> Pool;
    }

    /// Hides the driver's version from the trait.
    #[derive(Debug)]
    pub struct Pool(pub(in crate::postgres) sqlx::PgPool);

    impl Sealed for sqlx::PgPool {
        fn into_pool(self) -> Pool {
            Pool(self)
        }
    }
}

/// The row that `statement` gives, if any.
///
/// Where a database's default isolation is above read committed, the loser of a race fails and
/// has changed nothing, so it is sent again.
pub(super) async fn fetch(
    connection: &mut PgConnection,
    statement: impl Fn() -> Query<'static, Postgres, PgArguments>,
) -> Result<Option<PgRow>, StoreError> {
    let mut attempts = 1;
    loop {
        match statement().fetch_optional(&mut *connection).await {
            Err(error) if has_code(&error, SERIALIZATION_FAILURE) && attempts < MAX_ATTEMPTS => {
                attempts += 1;
            }
            row => return row.map_err(store_error),
        }
    }
}

fn has_code(error: &sqlx::Error, code: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|found| found == code)
}

pub(super) fn store_error(error: sqlx::Error) -> StoreError {
    let kind = match error {
        sqlx::Error::PoolTimedOut => StoreErrorKind::TimedOut,
        sqlx::Error::ColumnDecode { .. } => StoreErrorKind::Unreadable,
        _ if has_code(&error, DISK_FULL) => StoreErrorKind::Full,
        _ if has_code(&error, UNDEFINED_TABLE) => {
            let fix =
                "call `PostgresStore::create_schema`, or migrate with `PostgresStore::schema`";
            return StoreError::new(StoreErrorKind::Unavailable, format!("{error}: {fix}"));
        }
        _ => StoreErrorKind::Unavailable,
    };
    StoreError::new(kind, error)
}
