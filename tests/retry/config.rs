use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::json;
use tower_steady::retry::{Jitter, RetryPolicy};

use crate::support::ms;

#[test]
fn toml_json_and_yaml_give_the_same_policy() {
    let expected = RetryPolicy::new()
        .max_attempts(5)
        .exponential(ms(250), ms(120_000))
        .jitter(Jitter::Equal)
        .max_elapsed(ms(90_000))
        .max_server_delay(ms(1500));
    let toml = "max_attempts = 5\nbase_delay = '250ms'\nmax_delay = '2m'\njitter = 'equal'\n\
                max_elapsed = '1m 30s'\nmax_server_delay = '1.5s'";
    let yaml = "max_attempts: '5'\nbase_delay: 250 MS\nmax_delay: 2 Minutes\njitter: Equal\n\
                max_elapsed: 90s\nmax_server_delay: ' 1500ms '";
    let json = json!({"max_attempts": 5, "base_delay": "0.25s", "max_delay": "2min", "jitter": "EQUAL",
                      "max_elapsed": "90 seconds", "max_server_delay": "1s 500ms"});
    assert_eq!(toml::from_str::<RetryPolicy>(toml).unwrap(), expected);
    assert_eq!(serde_yaml_ng::from_str::<RetryPolicy>(yaml).unwrap(), expected);
    assert_eq!(serde_json::from_value::<RetryPolicy>(json).unwrap(), expected);
}

#[test]
fn missing_fields_keep_their_defaults() {
    let load = |text| toml::from_str::<RetryPolicy>(text).unwrap();
    let default = RetryPolicy::new;
    assert_eq!(load(""), default());
    assert_eq!(load("base_delay = '5s'"), default().exponential(ms(5000), ms(5000)));
    assert_eq!(load("max_delay = '1s'"), default().exponential(ms(100), ms(1000)));
    assert_eq!(load("constant_delay = 0"), default().constant(ms(0)));
    assert_eq!(load("delays = ['1s', '5ms']"), default().delays([ms(1000), ms(5)]));
}

#[test]
fn a_wrong_value_or_an_unknown_field_is_named() {
    for (text, named) in [
        (r#"{"max_atempts": 3}"#, "unknown field `max_atempts`"),
        (r#"{"max_attempts": 0}"#, "invalid max_attempts: \"0\""),
        (r#"{"max_attempts": -1}"#, "invalid max_attempts: \"-1\""),
        (r#"{"max_attempts": 2.5}"#, "invalid max_attempts: \"2.5\""),
        (r#"{"base_delay": 250}"#, "invalid base_delay: \"250\""),
        (r#"{"base_delay": "10s"}"#, "longer than max_delay"),
        (r#"{"max_elapsed": "soon"}"#, "invalid max_elapsed: \"soon\""),
        (r#"{"max_delay": {"secs": 1}}"#, "invalid max_delay"),
        (r#"{"jitter": true}"#, "invalid jitter: \"true\""),
        (r#"{"delays": []}"#, "invalid delays"),
        (r#"{"delays": ["1s", "-2s"]}"#, "invalid delays: \"-2s\""),
        (r#"{"delays": ["1s"], "max_delay": "2s"}"#, "choose one of"),
        (r#"{"constant_delay": "1s", "base_delay": "2s"}"#, "choose one of"),
    ] {
        let error = serde_json::from_str::<RetryPolicy>(text).unwrap_err().to_string();
        assert!(error.contains(named), "{text}: {error}");
    }
}

#[test]
fn any_text_is_a_duration_or_an_error_that_names_the_field() {
    let pieces = [
        "1",
        "0",
        "18446744073709551615",
        "999999999",
        ".",
        "-",
        " ",
        "s",
        "ns",
        "y",
        "M",
        "µ",
        "\n",
    ];
    for seed in 0..3000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let text: String = (0..seed % 8).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
        let load = || serde_json::from_value::<RetryPolicy>(json!({ "max_elapsed": text }));
        let result = std::panic::catch_unwind(load).unwrap_or_else(|_| panic!("seed {seed}"));
        assert!(
            result.err().is_none_or(|error| error.to_string().contains("max_elapsed")),
            "seed {seed}"
        );
    }
}
