use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::rig::*;

#[track_caller]
fn stored_as<V: StoredValue + PartialEq + std::fmt::Debug>(value: V, bytes: &[u8]) {
    assert_eq!(value.to_bytes().unwrap(), bytes);
    assert_eq!(V::from_bytes(bytes).unwrap(), value);
}

#[test]
fn common_types_have_fixed_bytes() {
    stored_as((), b"");
    stored_as(true, b"true");
    stored_as(-42_i64, b"-42");
    stored_as(String::from("é\n"), "é\n".as_bytes());
    stored_as(vec![0_u8, 255], &[0, 255]);
    #[cfg(feature = "http")]
    stored_as(bytes::Bytes::from("ab"), b"ab");
    assert!(<()>::from_bytes(b"x").is_err() && u8::from_bytes(b"256").is_err());
}

#[test]
fn arbitrary_bytes_are_text_or_an_error() {
    for seed in 0..500 {
        let mut rng = StdRng::seed_from_u64(seed);
        let bytes: Vec<u8> = (0..rng.random_range(0..4)).map(|_| rng.random()).collect();
        assert_eq!(String::from_bytes(&bytes).ok(), String::from_utf8(bytes).ok(), "seed {seed}");
    }
}

#[cfg(feature = "serde")]
#[test]
fn json_that_does_not_fit_its_type_is_an_error_that_quotes_nothing() {
    stored_as(Json((1, String::from("a"))), br#"[1,"a"]"#);
    let error = Json::<u32>::from_bytes(br#""4242 4242""#).unwrap_err().to_string();
    assert!(error.contains("u32") && !error.contains("4242"), "{error}");
}

#[test]
fn a_claims_spans_stay_within_what_a_store_can_add() {
    let claim = Claim::new(Key::new(1), Token::from_bytes([3; 16]));
    assert_eq!(
        (claim.lease(), claim.retention(), claim.tombstone()),
        (secs(30), secs(86_400), secs(120))
    );
    assert_eq!((claim.token().to_bytes(), claim.rerun_abandoned()), ([3; 16], false));
    let claim = claim.with_lease(Duration::MAX).with_retention(ms(0)).with_tombstone(ms(0));
    assert_eq!((claim.retention(), claim.tombstone()), (ms(1), ms(1)));
    assert_eq!(claim.running_retention(), secs(100 * 365 * 86_400));
}
