use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tower_steady::key::{Key, ToKey};

#[test]
fn one_value_in_other_types_is_one_key() {
    for key in [42u8.to_key(), 42i128.to_key(), b"42".to_key(), Arc::<str>::from("42").to_key()] {
        assert_eq!(key, Key::new("42"));
    }
    let mapped: IpAddr = "::ffff:192.0.2.1".parse().unwrap();
    assert_eq!(Key::new(mapped), Key::new(Ipv4Addr::new(192, 0, 2, 1)));
    assert_eq!(Box::new(Key::scoped("a", 1)).to_key(), Key::scoped("a", 1));
}

#[test]
fn no_split_of_a_text_collides_with_another() {
    let text = "k".repeat(140);
    let mut digests = HashSet::new();
    for (left, right) in (0..=text.len()).map(|at| text.split_at(at)) {
        assert!(digests.insert(Key::scoped(left, right).digest("")));
        assert!(digests.insert(Key::new((left, right)).digest("")));
        assert!(digests.insert(Key::new(right).digest(left)));
    }
}

/// Spelled out byte by byte, because stored records are found through it.
#[test]
fn the_encoding_is_that_of_format_1() {
    let expect = |parts: &[&[u8]]| <[u8; 32]>::from(Sha256::digest(parts.concat()));
    assert_eq!(
        Key::scoped("acct", (7, "x")).digest("ns"),
        expect(&[b"\x03\x02ns", b"\x05\x04acct", b"\x04\x017\x01x"])
    );
    let (longest_plain, digested, long) = ([b'a'; 62], [b'a'; 63], [b'a'; 300]);
    assert_eq!(
        Key::new(longest_plain).digest(""),
        expect(&[b"\x01\x00\x00\x3f\x3e", &longest_plain])
    );
    assert_eq!(
        Key::new(digested).digest(""),
        expect(&[b"\x01\x00\x00\xff", &expect(&[b"\x3f", &digested])])
    );
    assert_eq!(
        Key::scoped(("s", long), 1).digest(""),
        expect(&[b"\x01\x00\xff", &expect(&[b"\x01s\xac\x02", &long]), b"\x02\x011"])
    );
}

#[test]
fn debug_hides_the_key() {
    assert_eq!(format!("{:?}", Key::new("sk_live_1")), "Key { .. }");
}
