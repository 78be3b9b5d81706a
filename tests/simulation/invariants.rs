//! The promises, checked against the journal of a run.

use std::collections::BTreeMap;
use std::time::Duration;

use http::StatusCode;
use tower_steady::rate_limit::Quota;
use tower_steady::time::Instant;

use crate::bank;
use crate::client::{RETRIES_PER_SECOND, RETRY_PERCENT};
use crate::journal::{Answer, Order, Traffic};
use crate::scenario::{
    ACCOUNT_QUOTA, FALLBACK_QUOTA, LEASE, MAX_ATTEMPTS, PACE, STORE_DELAY, STORE_LATENESS,
};
use crate::world::Run;

pub fn check(run: &Run) {
    no_effect_happened_twice(run);
    every_success_matches_an_effect(run);
    successes_for_one_order_are_identical(run);
    no_outcome_is_unknown_without_a_cause(run);
    no_key_is_held_for_a_silent_owner(run);
    lookups_got_their_own_answers(run);
    for traffic in &run.journal.accounts {
        no_limit_was_exceeded(run, traffic);
        retries_stayed_within_their_budget(run, traffic);
    }
    for (what, count) in &run.leftovers {
        assert_eq!(*count, 0, "{what} are left at the end");
    }
}

fn times_in(orders: &[Order], order: Order) -> usize {
    orders.iter().filter(|&&other| other == order).count()
}

fn charges(run: &Run, status: StatusCode) -> impl Iterator<Item = &Answer> {
    run.journal.answers.iter().filter(move |answer| answer.is_charge && answer.status == status)
}

/// Whether the order's work may be abandoned, given what was done to the run.
fn may_be_abandoned(run: &Run, order: Order) -> bool {
    run.scenario.can_lose_work() || run.journal.in_doubt.contains(&order)
}

fn may_run_again(run: &Run, order: Order) -> bool {
    run.scenario.reruns_abandoned && may_be_abandoned(run, order)
}

/// Where the user opted in to re-running, each further effect needs a run that was told so.
fn no_effect_happened_twice(run: &Run) {
    for &order in &run.journal.effects {
        let reruns =
            if may_run_again(run, order) { times_in(&run.journal.reruns, order) } else { 0 };
        let effects = times_in(&run.journal.effects, order);
        assert!(effects <= 1 + reruns, "{order:?} was charged {effects} times");
    }
}

fn every_success_matches_an_effect(run: &Run) {
    for answer in charges(run, StatusCode::CREATED) {
        let matches = |(id, &order): (usize, &Order)| {
            order == answer.order
                && answer.body == bank::receipt(id, order)
                && answer.location.as_ref().is_some_and(|path| *path == *format!("/charges/{id}"))
        };
        assert!(run.journal.effects.iter().enumerate().any(matches), "no effect for {answer:?}");
    }
}

fn successes_for_one_order_are_identical(run: &Run) {
    let mut first = BTreeMap::new();
    for answer in charges(run, StatusCode::CREATED).filter(|a| !may_run_again(run, a.order)) {
        let first = *first.entry(answer.order).or_insert(answer);
        assert_eq!((&first.body, &first.location), (&answer.body, &answer.location));
    }
}

/// Refusing everything would keep the other promises, so this one says when we may not.
fn no_outcome_is_unknown_without_a_cause(run: &Run) {
    for answer in charges(run, StatusCode::INTERNAL_SERVER_ERROR) {
        assert!(may_be_abandoned(run, answer.order), "unknown with no cause: {answer:?}");
    }
    for answer in &run.journal.answers {
        let possible = [200, 201, 402, 409, 429, 500, 503, 504];
        assert!(possible.contains(&answer.status.as_u16()), "unexpected {answer:?}");
    }
}

/// Otherwise a key whose owner died would answer "still running" for ever.
fn no_key_is_held_for_a_silent_owner(run: &Run) {
    let in_transit =
        if run.scenario.store_faults.is_empty() { Duration::ZERO } else { STORE_LATENESS };
    let silence = run.journal.longest_silent_owner;
    assert!(
        silence <= LEASE + in_transit + 2 * STORE_DELAY,
        "a key was held {silence:?} for nobody"
    );
}

fn lookups_got_their_own_answers(run: &Run) {
    for answer in run.journal.answers.iter().filter(|answer| answer.status == StatusCode::OK) {
        assert_eq!(answer.body, bank::quote(answer.order.account, &bank::rates_path(answer.order)));
    }
}

fn allowance(quota: Quota, span: Duration) -> u128 {
    u128::from(quota.burst())
        + span.as_nanos() * u128::from(quota.tokens()) / quota.period().as_nanos()
}

/// Each pass was decided at some moment between its two instants, which are in order of the second.
fn check_every_span(what: &str, passes: &[(Instant, Instant)], limit: impl Fn(Duration) -> u128) {
    for &(start, _) in passes {
        let inside = passes.iter().filter(|&&(from, _)| from >= start);
        for (count, &(_, end)) in (1..).zip(inside) {
            assert!(count <= limit(end - start), "{count} {what} in {:?}", end - start);
        }
    }
}

fn no_limit_was_exceeded(run: &Run, traffic: &Traffic) {
    let fell_back =
        run.scenario.falls_back_locally && run.journal.tally.count("limits: fell_back") > 0;
    let local_buckets = if fell_back { run.journal.starts as u128 } else { 0 };
    check_every_span("admitted", &traffic.admitted, |span| {
        allowance(ACCOUNT_QUOTA, span) + local_buckets * allowance(FALLBACK_QUOTA, span)
    });
    let sent: Vec<_> = traffic.attempts.iter().map(|&(at, _)| (at, at)).collect();
    check_every_span("sent", &sent, |span| allowance(PACE, span));
}

fn retries_stayed_within_their_budget(run: &Run, traffic: &Traffic) {
    let mut attempts = vec![0; traffic.calls.len()];
    let mut retries = 0.0;
    for &(at, call) in &traffic.attempts {
        attempts[call] += 1;
        assert!(attempts[call] <= MAX_ATTEMPTS, "a call made {} attempts", attempts[call]);
        if attempts[call] > 1 {
            retries += 1.0;
            let calls = traffic.calls.iter().filter(|&&began| began <= at).count();
            let budget = f64::from(run.scenario.retry_reserve)
                + f64::from(RETRIES_PER_SECOND) * (at - traffic.calls[0]).as_secs_f64()
                + (calls as u32 * RETRY_PERCENT) as f64 / 100.0;
            assert!(retries <= budget, "{retries} retries on a budget of {budget}");
        }
    }
}
