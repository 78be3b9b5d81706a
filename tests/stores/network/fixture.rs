//! Format 1 as `fixtures/derive.py` computed it. Bytes are in hex.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use serde::Deserialize;
use tower_steady::key::Key;

use super::NAMESPACE;

#[derive(Deserialize)]
#[allow(dead_code, reason = "each set of features uses its own part")]
pub(crate) struct Fixture {
    digests: BTreeMap<String, String>,
    pub(crate) bucket: BTreeMap<String, String>,
    pub(crate) records: Vec<Record>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(crate) struct Record {
    pub(crate) digest: String,
    pub(crate) format: i16,
    pub(crate) state: String,
    pub(crate) owner: String,
    pub(crate) fingerprint: Option<String>,
    pub(crate) runs: i32,
    pub(crate) rerun: bool,
    /// Milliseconds since 1970.
    pub(crate) lease_until: i64,
    pub(crate) retired: Vec<String>,
    pub(crate) value: Option<String>,
}

pub(crate) fn format_1() -> Fixture {
    serde_json::from_str(include_str!("../fixtures/format_1.json")).unwrap()
}

pub(crate) fn digest(key: &Key) -> String {
    hex::encode(key.digest(NAMESPACE))
}

#[test]
fn keys_are_derived_as_in_format_1() {
    let address: Ipv6Addr = "2001:db8::1".parse().unwrap();
    let derived = [
        ("text", Key::new("order-7")),
        ("scoped number", Key::scoped("acme", -42)),
        ("tuple", Key::new(("a", true, address))),
        ("longest plain", Key::new("x".repeat(62))),
        ("shortest digested", Key::new("x".repeat(63))),
        ("long scope", Key::scoped("y".repeat(300), "k")),
    ];
    let derived = derived.map(|(name, key)| (name.to_owned(), digest(&key)));
    assert_eq!(BTreeMap::from(derived), format_1().digests);
}
