use http::HeaderName;
use http::header::AUTHORIZATION;
use tower_steady::http::server::Scope;
use tower_steady::key::Key;

use super::*;

#[test]
fn an_extension_and_a_function_name_the_key_that_an_operator_would_write() {
    let request = head(get("/").extension(42_u64));
    let expected = Some(Key::scoped(42, "k"));
    assert_eq!(Scope::extension::<u64>().key(&request, "k"), expected);
    assert_eq!(Scope::from_fn(|r| r.extensions.get::<u64>().copied()).key(&request, "k"), expected);
    assert_eq!(Scope::extension::<String>().key(&request, "k"), None);
    assert_eq!(Scope::from_fn(|_| None::<u8>).key(&request, "k"), None);
    assert_eq!(Scope::public().key(&request, "k"), Some(Key::new("k")));
    assert_ne!(Scope::from_fn(|_| Some("")).key(&request, "k"), Some(Key::new("k")));
}

#[test]
fn a_credential_is_one_scope_however_its_scheme_is_written() {
    let key = |name: HeaderName, lines: &[&str]| {
        let request = lines.iter().fold(get("/"), |request, line| request.header(&name, *line));
        Scope::header(name).key(&head(request), "k")
    };
    let bearer = key(AUTHORIZATION, &["Bearer abc"]);
    assert!(bearer.is_some());
    assert_eq!(key(AUTHORIZATION, &[" bearer \t abc "]), bearer);
    for other in [&["Bearer ABC"][..], &["Basic abc"], &["abc"], &["Bearer abc", "Bearer d"]] {
        assert_ne!(key(AUTHORIZATION, other), bearer, "{other:?}");
    }
    let api_key = || HeaderName::from_static("x-api-key");
    assert_ne!(key(api_key(), &["A b"]), key(api_key(), &["a b"]));
    assert_eq!((key(AUTHORIZATION, &[]), key(AUTHORIZATION, &[" "])), (None, None));
}

#[test]
fn debug_says_where_the_scope_comes_from() {
    let scopes = [Scope::extension::<u64>(), Scope::header(AUTHORIZATION), Scope::public()];
    let expected =
        r#"[Scope::extension::<u64>(), Scope::header("authorization"), Scope::public()]"#;
    assert_eq!(format!("{scopes:?}"), expected);
}
