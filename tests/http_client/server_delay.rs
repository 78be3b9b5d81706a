use std::time::{Duration, UNIX_EPOCH};

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tower_steady::retry::StopReason;
use tower_steady::testing::MiniExecutor;

use crate::support::{Fields, answered, ms, request, response, retry};

const DATE: (&str, &str) = ("date", "Sun, 06 Nov 1994 08:49:30 GMT");
const OWN_BACKOFF: Duration = ms(100);

fn wait(fields: Fields) -> Duration {
    answered(retry(), request("GET", &[]), response(429, fields)).0[0]
}

#[test]
fn seconds_are_read_as_servers_write_them() {
    for text in ["2", " 2 ", "002", "2.0", "\"2\"", "1, 2", "2,1", "soon, 2", "2s", "2 Seconds"] {
        assert_eq!(wait(&[("retry-after", text)]), ms(2000), "{text}");
    }
    assert_eq!(wait(&[("retry-after", "0.25")]), ms(250));
    assert_eq!(wait(&[("retry-after", "3"), ("retry-after", "1")]), ms(3000));
    assert_eq!(wait(&[("retry-after-ms", "1500"), ("retry-after", "2")]), ms(1500));
    assert_eq!(wait(&[("retry-after-ms", "soon"), ("retry-after", "2")]), ms(2000));
}

#[test]
fn dates_are_read_against_the_servers_own() {
    for text in [
        "Sun, 06 Nov 1994 08:49:37 GMT",
        "Sunday, 06-Nov-94 08:49:37 GMT",
        "Sun Nov  6 08:49:37 1994",
        "sun,  6 NOV 1994 08:49:37 utc",
        "Mon, 06 Nov 1994 08:49:37 +0000",
        "1994-11-06T08:49:37Z",
        "1994-11-06T03:19:37-05:30",
        "Sun, 06 Nov 1994 09:49:37 +0100",
        "Sun, 06 Nov 1994 03:49:37 GMT-0500",
        "6 Nov 1994 08:49:37 GMT",
        "Sun, 06 Nov 1994 08:49:37 GMT, Sun, 06 Nov 1994 08:49:32 GMT",
        "3, Sun, 06 Nov 1994 08:49:37 GMT",
    ] {
        assert_eq!(wait(&[DATE, ("retry-after", text)]), ms(7000), "{text}");
    }
    assert_eq!(wait(&[DATE, ("retry-after", "Sun, 06 Nov 1994 08:49:60 GMT")]), ms(30_000));
}

#[test]
fn a_two_digit_year_is_at_most_fifty_years_ahead() {
    let ending = |date| {
        let fields = [("date", "Tue, 01 Jun 2027 00:00:00 GMT"), ("retry-after", date)];
        answered(retry(), request("GET", &[]), response(503, &fields)).1
    };
    assert_eq!(ending("Friday, 01-Jan-77 00:00:00 GMT"), StopReason::MaxServerDelay);
    assert_eq!(ending("Sunday, 01-Jan-78 00:00:00 GMT"), StopReason::MaxAttempts);
}

#[test]
fn without_a_date_our_own_clock_is_used() {
    let then = MiniExecutor::new().clock().wall_time() + ms(9000);
    assert_eq!(wait(&[("retry-after", &httpdate::fmt_http_date(then))]), ms(9000));
    let unix_time = then.duration_since(UNIX_EPOCH).unwrap().as_secs().to_string();
    assert_eq!(
        wait(&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", &unix_time)]),
        ms(9000)
    );
}

#[test]
fn an_exhausted_quota_names_the_delay_in_every_dialect() {
    let date = ("date", "Sun, 09 Sep 2001 01:46:40 GMT");
    let none_left = ("x-ratelimit-remaining", "0");
    let dialects: [Fields; 18] = [
        &[("retry-after-ms", "5000, 5000")],
        &[("ratelimit", "\"default\";r=0;t=5.0")],
        &[("ratelimit", "\"default\";r=0;t=5;pk=:cHsdsRa894==:")],
        &[("x-ratelimit-remaining", "0, 0"), ("x-ratelimit-reset", "5, 2")],
        &[("x-ratelimit-remaining", "70, 0"), ("x-ratelimit-reset", "3600, 5")],
        &[none_left, ("x-ratelimit-reset", "2"), ("x-ratelimit-reset", "5")],
        &[("ratelimit", "\"default\";r=0;t=5")],
        &[("ratelimit", "\"default\"; A=0; W=5;pk=:QUJD:")],
        &[("ratelimit", "\"a\";r=0;t=2, \"b;r=0;t=9\";r=4;t=50"), ("ratelimit", "\"c\";r=0;t=5")],
        &[("ratelimit", "limit=100, remaining=0, reset=5")],
        &[("ratelimit-remaining", "0"), ("ratelimit-reset", "5")],
        &[("x-rate-limit-remaining", "0.0"), ("x-rate-limit-reset", "5")],
        &[("x-ratelimit-remaining-tokens", "0"), ("x-ratelimit-reset-tokens", "0m5s")],
        &[none_left, ("x-ratelimit-reset", "5")],
        &[none_left, date, ("x-ratelimit-reset", "1000000005")],
        &[none_left, date, ("x-ratelimit-reset", "1000000005000")],
        &[none_left, date, ("x-ratelimit-reset", "Sun, 09 Sep 2001 01:46:45 GMT")],
        &[none_left, ("x-ratelimit-reset", "50"), ("retry-after", "5")],
    ];
    for fields in dialects {
        assert_eq!(wait(fields), ms(5000), "{fields:?}");
    }
    assert_eq!(wait(&[("ratelimit", "\"default\";r=1;t=5")]), OWN_BACKOFF);
    assert_eq!(wait(&[("x-ratelimit-remaining", "1"), ("x-ratelimit-reset", "5")]), OWN_BACKOFF);
}

#[test]
fn nonsense_zero_and_the_past_fall_back_to_our_backoff() {
    let past = "Sun, 06 Nov 1994 08:00:00 GMT";
    let no_such_day = "Sun, 31 Nov 1994 08:49:37 GMT";
    for text in ["", "0", "-5", "NaN", "inf", "1e3", "1.2.3", "soon", "é", past, no_such_day] {
        assert_eq!(wait(&[DATE, ("retry-after", text)]), OWN_BACKOFF, "{text}");
    }
}

#[test]
fn a_delay_over_the_limit_ends_the_retries_however_large() {
    for text in ["61", "18446744073709551616", &"9".repeat(400)] {
        let ended = answered(retry(), request("GET", &[]), response(503, &[("retry-after", text)]));
        assert_eq!(ended, (vec![], StopReason::MaxServerDelay), "{text}");
    }
}

#[test]
fn arbitrary_fields_never_panic_or_undercut_the_backoff() {
    let names = ["retry-after", "retry-after-ms", "date", "ratelimit", "x-ratelimit-reset"];
    let pieces = [
        "0",
        "7",
        "99",
        "9999",
        "18446744073709551615",
        ".",
        "-",
        ", ",
        " ",
        "\"",
        "é",
        "y",
        "ns",
        "Sun, ",
        "06 Nov ",
        "Nov 6 ",
        "08:49:37 ",
        "GMT",
        "\"a\"",
        ";r=0",
        ";t=",
        "remaining=0,reset=",
        "2001-09-09T01:46:",
        "Z",
        "+",
        "-0500",
    ];
    for seed in 0..3000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let values = names
            .map(|_| (0..seed % 7).map(|_| *pieces.choose(&mut rng).unwrap()).collect::<String>());
        let mut fields: Vec<_> = names.into_iter().zip(values.iter().map(String::as_str)).collect();
        fields.push(("x-ratelimit-remaining", "0"));
        let run = || answered(retry(), request("GET", &[]), response(429, &fields)).0;
        let waits = std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("seed {seed}"));
        assert!(waits.iter().all(|wait| (OWN_BACKOFF..=ms(60_000)).contains(wait)), "seed {seed}");
    }
}

#[test]
fn any_date_reads_as_httpdate_wrote_it() {
    for seed in 0..300 {
        let seconds = rand::Rng::next_u32(&mut StdRng::seed_from_u64(seed));
        let now = UNIX_EPOCH + Duration::from_secs(seconds.into());
        let [date, later] = [now, now + ms(45_000)].map(httpdate::fmt_http_date);
        assert_eq!(wait(&[("date", &date), ("retry-after", &later)]), ms(45_000), "seed {seed}");
    }
}
