use tower::{Layer, service_fn};
use tower_steady::http::server::RateLimitFields::{self, Draft10, XRateLimit};
use tower_steady::http::server::{RateLimitBuilder, RateLimitLayer, Refusal};
use tower_steady::rate_limit::Quota;

use super::*;

fn rules(executor: &MiniExecutor, rules: &[(&'static str, &str)]) -> RateLimitBuilder {
    let builder = RateLimitLayer::builder().clock(executor.clock());
    rules.iter().fold(builder, |builder, (name, quota)| {
        builder.rule(*name, |_: &Parts| Some(()), quota.parse().unwrap())
    })
}

/// The status, `Retry-After` and each line of the fields of `style`.
fn seen<B>(response: &Response<B>, style: RateLimitFields) -> String {
    let names: &[_] = match style {
        Draft10 => &["retry-after", "ratelimit-policy", "ratelimit"],
        _ => &["retry-after", "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"],
    };
    let lines = names.iter().flat_map(|name| response.headers().get_all(*name));
    lines.fold(response.status().as_str().to_owned(), |all, line| {
        all + " | " + line.to_str().unwrap()
    })
}

#[test]
fn the_draft_fields_list_every_rule_on_admits_and_refusals() {
    let executor = MiniExecutor::new();
    let layer =
        rules(&executor, &[("burst", "2/5s"), ("daily", "1000/day")]).fields(Draft10).build();
    let next = || seen(&send(&executor, &layer.layer(hello()), get("/")), Draft10);
    let policy = r#""burst";q=2;w=5, "daily";q=1000;w=86400"#;
    assert_eq!(next(), format!(r#"200 | {policy} | "burst";r=1;t=3, "daily";r=999;t=87"#));
    assert_eq!(next(), format!(r#"200 | {policy} | "burst";r=0;t=3, "daily";r=998;t=87"#));
    assert_eq!(next(), format!(r#"429 | 3 | {policy} | "burst";r=0;t=3, "daily";r=998;t=87"#));
}

#[test]
fn the_x_fields_describe_the_tightest_rule() {
    let executor = MiniExecutor::new();
    let quotas = [("wide", "100/s"), ("soon", "2/s"), ("late", "2/min")];
    let layer = rules(&executor, &quotas).fields(XRateLimit).build();
    let next = || seen(&send(&executor, &layer.layer(hello()), get("/")), XRateLimit);
    assert_eq!(
        [next(), next(), next()],
        ["200 | 2 | 1 | 30", "200 | 2 | 0 | 30", "429 | 30 | 2 | 0 | 30"]
    );
}

#[test]
fn any_quota_and_name_make_a_valid_policy_that_covers_what_remains() {
    let every = |tokens, period| Quota::new(tokens, period).unwrap();
    for (quota, expected) in [
        (every(10, ms(100)), "q=100;w=1"),
        (every(3, ms(1_500)), "q=4;w=2"),
        (Quota::per_minute(60).with_burst(5), "q=60;w=60"),
        (Quota::per_second(10).with_burst(45), "q=50;w=5"),
        (Quota::per_second(1 << 55), "q=999999999999999;w=1"),
    ] {
        let layer = RateLimitLayer::builder().rule(r#"it's "a\b""#, |_: &Parts| Some(()), quota);
        let response =
            send(&MiniExecutor::new(), &layer.fields(Draft10).build().layer(hello()), get("/"));
        assert_eq!(
            header(&response, "ratelimit-policy").unwrap(),
            format!(r#""it's \"a\\b\"";{expected}"#)
        );
        for name in ["ratelimit-policy", "ratelimit"] {
            sfv::Parser::new(header(&response, name).unwrap()).parse::<sfv::List>().unwrap();
        }
    }
}

#[test]
fn stacked_layers_write_one_set_of_fields_whichever_is_outside() {
    for (outer, inner) in [("100/min", "1/min"), ("1/min", "100/min")] {
        let executor = MiniExecutor::new();
        let layer = |quota, style| rules(&executor, &[("same", quota)]).fields(style).build();
        let service = layer(outer, XRateLimit).layer(layer(inner, Draft10).layer(hello()));
        let response = send(&executor, &service, get("/"));
        assert_eq!(seen(&response, Draft10), r#"200 | "same";q=1;w=60 | "same";r=0;t=60"#);
        assert_eq!(seen(&response, XRateLimit), "200 | 1 | 0 | 60");
    }
}

#[test]
fn an_inner_refusal_waits_for_the_outer_tokens_that_it_used_up() {
    let executor = MiniExecutor::new();
    let layer = |rule| rules(&executor, &[rule]).cost(|_| 2).fields(Draft10).build();
    let service = layer(("out", "4/min")).layer(layer(("in", "2/s")).layer(hello()));
    send(&executor, &service, get("/"));
    assert_eq!(
        seen(&send(&executor, &service, get("/")), Draft10),
        r#"429 | 30 | "out";q=4;w=60, "in";q=2;w=1 | "out";r=0;t=15, "in";r=0;t=1"#
    );
    executor.advance(ms(30_000));
    assert_eq!(send(&executor, &service, get("/")).status(), 200);
}

#[test]
fn no_quota_is_advertised_beside_a_refusal_by_a_silent_limit() {
    let executor = MiniExecutor::new();
    let outer = rules(&executor, &[("out", "100/s")]).fields(XRateLimit).build();
    let service = outer.layer(rules(&executor, &[("in", "1/min")]).build().layer(hello()));
    send(&executor, &service, get("/"));
    assert_eq!(seen(&send(&executor, &service, get("/")), XRateLimit), "429 | 60");
}

#[test]
fn fields_from_the_handler_give_way_unless_it_refused() {
    let executor = MiniExecutor::new();
    let layer = rules(&executor, &[("r", "10/s")]).fields(XRateLimit).build();
    for (status, expected) in [(200, "200 | 10 | 9 | 1"), (429, "429 | 0")] {
        let upstream = service_fn(move |_| async move {
            let response = Response::builder().status(status).header("x-ratelimit-remaining", 0);
            Ok(response.body(String::new()).unwrap())
        });
        assert_eq!(seen(&send(&executor, &layer.layer(upstream), get("/")), XRateLimit), expected);
    }
}

#[test]
fn a_request_that_waited_gets_fields_and_one_that_is_not_limited_gets_none() {
    let executor = MiniExecutor::new();
    let builder = rules(&executor, &[("r", "1/2s")]).fields(XRateLimit);
    let next = |layer: &RateLimitLayer| {
        seen(&send(&executor, &layer.layer(hello()), get("/")), XRateLimit)
    };
    let waits = builder.clone().max_wait(ms(5_000)).build();
    assert_eq!([next(&waits), next(&waits)], ["200 | 1 | 0 | 2"; 2]);
    assert_eq!(next(&builder.clone().report_only(true).build()), "200");
    assert_eq!(next(&builder.exempt(|_| true).build()), "200");
}

#[test]
fn an_inner_grpc_pushback_also_waits_for_the_outer_tokens() {
    let executor = MiniExecutor::new();
    let layer = |rule| rules(&executor, &[rule]).fields(Draft10).build();
    let service = layer(("out", "2/min")).layer(layer(("in", "1/s")).layer(hello()));
    let call = || send(&executor, &service, get("/").header("content-type", "application/grpc"));
    assert_eq!(header(&call(), "grpc-status"), None);
    assert_eq!(header(&call(), "grpc-retry-pushback-ms"), Some("30000"));
}

#[test]
fn retry_after_covers_the_outer_tokens_without_fields_too() {
    for (outer, max_wait, expected) in [("2/min", 0, 30), ("2/min", 5, 30), ("3/min", 0, 1)] {
        let executor = MiniExecutor::new();
        let outer = rules(&executor, &[("out", outer)]).max_wait(ms(max_wait)).build();
        let service = outer.layer(rules(&executor, &[("in", "1/s")]).build().layer(hello()));
        send(&executor, &service, get("/"));

        let refused = send(&executor, &service, get("/"));
        assert_eq!(seen(&refused, Draft10), format!("429 | {expected}"));
        let wait = Duration::from_secs(expected);
        assert_eq!(refused.extensions().get::<Refusal>().unwrap().retry_after(), Some(wait));
        executor.advance(wait);
        assert_eq!(send(&executor, &service, get("/")).status(), 200);
    }
}

#[test]
fn retry_after_is_not_raised_by_a_limit_that_only_reports_or_for_a_final_refusal() {
    let executor = MiniExecutor::new();
    let outer = rules(&executor, &[("out", "1/min")]);
    let inner = rules(&executor, &[("in", "1/s")]);

    let service =
        outer.clone().report_only(true).build().layer(inner.clone().build().layer(hello()));
    send(&executor, &service, get("/"));
    assert_eq!(seen(&send(&executor, &service, get("/")), Draft10), "429 | 1");

    let service = outer.build().layer(inner.cost(|_| 2).build().layer(hello()));
    let refused = send(&executor, &service, get("/"));
    assert_eq!(seen(&refused, Draft10), "429");
    assert_eq!(refused.extensions().get::<Refusal>().unwrap().retry_after(), None);
}
