//! The schema, and one statement for each rule of `IdempotencyStore`.
//!
//! No statement needs a transaction or a session of its own, so each can run on any connection,
//! also inside a longer transaction. `$1` is the key, `$2` the token, and spans are milliseconds.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::table::Table;

pub(super) const FORMAT: i16 = 1;

/// `now()` would stand still inside a transaction.
const NOW: &str = "statement_timestamp()";

const HELD: &str = "(r.owner = $2 AND $2 <> ALL (r.retired))";

/// The last 16 retired tokens, with this one among them.
const RETIRE: &str = "CASE WHEN $2 = ANY (r.retired) THEN r.retired
    ELSE r.retired[cardinality(r.retired) - 14:] || $2::bytea END";

pub(super) fn schema(table: &Table) -> String {
    let index = table.expiry_index();
    format!(
        "CREATE TABLE IF NOT EXISTS {table} (
    key         bytea PRIMARY KEY,
    format      smallint NOT NULL,
    state       text NOT NULL,
    owner       bytea NOT NULL,
    fingerprint bytea,
    runs        integer NOT NULL,
    rerun       boolean NOT NULL,
    lease_until timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL,
    retired     bytea[] NOT NULL,
    value       bytea
);
CREATE INDEX IF NOT EXISTS {index} ON {table} (expires_at);
"
    )
}

/// `IF NOT EXISTS` fails when two sessions race, so replicas that start together take turns. The
/// lock's number is "steady" in ASCII.
pub(super) fn create_schema(table: &Table) -> SqlStr {
    audited(format!("SELECT pg_advisory_xact_lock(126943754282105); {}", schema(table)))
}

pub(super) struct Statements {
    pub(super) claim: SqlStr,
    pub(super) renew: SqlStr,
    pub(super) complete: SqlStr,
    pub(super) release: SqlStr,
    pub(super) abandon: SqlStr,
    pub(super) lookup: SqlStr,
    pub(super) clear: SqlStr,
    pub(super) delete_expired: SqlStr,
}

impl Statements {
    pub(super) fn on(table: &Table) -> Self {
        let (first_span, second_span) = (after("$3"), after("$4"));
        let running = format!("{HELD} AND r.state = 'running'");
        let renew = format!("lease_until = {first_span}, expires_at = {second_span}");
        let complete = format!("state = 'done', expires_at = {first_span}, value = $4");
        let clear = format!(
            "state = 'released', value = NULL, fingerprint = NULL, rerun = false,
             retired = {RETIRE}, expires_at = {first_span}"
        );
        let unfinished = format!("{HELD} AND r.state IN ('running', 'abandoned')");
        Self {
            claim: claim(table),
            renew: update(table, &running, &renew),
            complete: update(table, &unfinished, &complete),
            release: release(table),
            abandon: update(table, &running, "state = 'abandoned'"),
            lookup: audited(format!("SELECT {} {}", record(), live_row(table))),
            clear: update(table, "r.owner = $2 AND r.state <> 'released'", &clear),
            delete_expired: audited(format!(
                "WITH deleted AS (
                    DELETE FROM {table} WHERE key = ANY (ARRAY(
                        SELECT key FROM {table} WHERE expires_at <= {NOW}
                        ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))
                    RETURNING 1)
                SELECT count(*) FROM deleted"
            )),
        }
    }
}

/// `$3` is the lease, `$4` the retention, `$5` the fingerprint and `$6` whether to take over.
///
/// A claim that changes nothing, such as a replay, only reads. One that loses a race to a row it
/// could not yet see gives no row, and is sent again.
fn claim(table: &Table) -> SqlStr {
    let gone = format!("r.expires_at <= {NOW}");
    let free = format!("({gone} OR r.state = 'released')");
    let repeated = "(r.state = 'running' AND r.owner = $2)";
    let takes_over = format!(
        "($6 AND {} = 'abandoned' AND r.owner <> $2 AND (r.fingerprint = $5) IS NOT FALSE)",
        reads_as()
    );
    let changes = format!(
        "({gone} OR r.format = {FORMAT} AND $2 <> ALL (r.retired)
            AND (r.state = 'released' OR {repeated} OR {takes_over}))"
    );
    let (record, live_row, lease, retention) =
        (record(), live_row(table), after("$3"), after("$4"));
    audited(format!(
        "WITH unchanged AS (SELECT {record} {live_row} AND NOT {changes}),
        granted AS (
            INSERT INTO {table} AS r
                (key, format, state, owner, fingerprint, runs, rerun, lease_until, expires_at, retired)
            SELECT $1, {FORMAT}, 'running', $2, $5, 1, false, {lease}, {retention}, '{{}}'
            WHERE NOT EXISTS (SELECT FROM unchanged)
            ON CONFLICT (key) DO UPDATE SET
                format = {FORMAT}, state = 'running', owner = $2, value = NULL,
                lease_until = excluded.lease_until, expires_at = excluded.expires_at,
                fingerprint = CASE WHEN {free} THEN $5 WHEN {repeated} THEN r.fingerprint
                    ELSE coalesce(r.fingerprint, $5) END,
                runs = CASE WHEN {gone} THEN 1 WHEN {repeated} THEN r.runs ELSE r.runs + 1 END,
                rerun = CASE WHEN {free} THEN false WHEN {repeated} THEN r.rerun ELSE true END,
                retired = CASE WHEN {gone} THEN excluded.retired ELSE r.retired END
            WHERE {changes}
            RETURNING {record})
        SELECT * FROM unchanged UNION ALL SELECT * FROM granted"
    ))
}

/// `$3` is the life of the tombstone.
fn release(table: &Table) -> SqlStr {
    let gone = format!("r.expires_at <= {NOW}");
    let released = format!("({gone} OR r.state = 'released' OR r.owner = $2 AND NOT r.rerun)");
    let (live_row, tombstone) = (live_row(table), after("$3"));
    audited(format!(
        "WITH retired AS (
            INSERT INTO {table} AS r
                (key, format, state, owner, runs, rerun, lease_until, expires_at, retired)
            VALUES ($1, {FORMAT}, 'released', $2, 0, false, {NOW}, {tombstone}, ARRAY[$2::bytea])
            ON CONFLICT (key) DO UPDATE SET
                format = {FORMAT}, value = NULL,
                state = CASE WHEN {released} THEN 'released' WHEN r.owner = $2 THEN 'abandoned'
                    ELSE r.state END,
                fingerprint = CASE WHEN NOT {released} THEN r.fingerprint END,
                expires_at = CASE WHEN {released} THEN excluded.expires_at ELSE r.expires_at END,
                owner = CASE WHEN {gone} THEN $2 ELSE r.owner END,
                runs = CASE WHEN {gone} THEN 0 ELSE r.runs END,
                rerun = r.rerun AND NOT {gone},
                retired = CASE WHEN {gone} THEN excluded.retired ELSE {RETIRE} END
            WHERE {gone} OR r.format = {FORMAT} AND r.state <> 'done' AND $2 <> ALL (r.retired))
        SELECT r.format, {HELD} AS held {live_row}"
    ))
}

/// Applies `changes` if `condition` holds, and says whether the token held the record. The lock
/// makes both see the row's latest version.
fn update(table: &Table, condition: &str, changes: &str) -> SqlStr {
    let live_row = live_row(table);
    audited(format!(
        "WITH found AS (
            SELECT r.format, {HELD} AS held, {condition} AS applies {live_row} FOR UPDATE),
        changed AS (
            UPDATE {table} AS r SET {changes} FROM found
            WHERE r.key = $1 AND found.format = {FORMAT} AND found.applies)
        SELECT format, held FROM found"
    ))
}

fn live_row(table: &Table) -> String {
    format!("FROM {table} AS r WHERE r.key = $1 AND r.expires_at > {NOW}")
}

fn reads_as() -> String {
    format!(
        "CASE WHEN r.state = 'running' AND r.lease_until <= {NOW} THEN 'abandoned' ELSE r.state END"
    )
}

fn record() -> String {
    format!(
        "r.format, {} AS state, r.owner, r.fingerprint, r.runs, r.rerun, r.value,
        (extract(epoch FROM r.expires_at - {NOW}) * 1000)::bigint AS expires_in",
        reads_as()
    )
}

fn after(millis: &str) -> String {
    format!("{NOW} + {millis} * interval '1 millisecond'")
}

/// The only text in a statement that is not in this file is a [`Table`].
fn audited(sql: String) -> SqlStr {
    AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str()
}
