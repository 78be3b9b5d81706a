//! Which requests are the same request.

use http::header::UPGRADE;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method, Uri};
use http_body::Body as HttpBody;
use smallvec::SmallVec;

use crate::key::{KeyWriter, ToKey};

/// Whether the request only reads, and its head says all that it asks.
pub(super) fn may_share(request: &Parts, body: &impl HttpBody) -> bool {
    matches!(request.method, Method::GET | Method::HEAD)
        && (body.is_end_stream() || body.size_hint().exact() == Some(0))
        && !request.headers.contains_key(UPGRADE)
}

/// The layers that a request has been through. One that is on both a router and its route meets
/// the request twice, and must not make it wait for itself.
#[derive(Clone, Default)]
pub(super) struct SeenBy(pub(super) SmallVec<[usize; 2]>);

/// Everything that two requests of one scope must have in common.
pub(super) struct Identity<'a> {
    pub(super) request: &'a Parts,
    pub(super) original_uri: &'a Uri,
    pub(super) ignored: &'a [HeaderName],
}

impl ToKey for Identity<'_> {
    fn write_key(&self, out: &mut KeyWriter) {
        self.request.method.as_str().write_key(out);
        for uri in [self.original_uri, &self.request.uri] {
            let authority = uri.authority().map_or("", |authority| authority.as_str());
            let target = uri.path_and_query().map_or("", |target| target.as_str());
            (uri.scheme_str().unwrap_or(""), authority, target).write_key(out);
        }
        let headers = self.request.headers.iter();
        let mut fields: SmallVec<[_; 24]> =
            headers.filter(|(name, _)| !self.ignored.contains(name)).collect();
        // The order of one field's lines has meaning, and the order of the fields has none.
        fields.sort_by_key(|(name, _)| name.as_str());
        for (name, value) in fields {
            (name.as_str(), value).write_key(out);
        }
    }
}

/// The only fields in which the requests of one flight can differ.
pub(super) fn ignored_fields(headers: &HeaderMap, ignored: &[HeaderName]) -> HeaderMap {
    let mut fields = HeaderMap::new();
    for (name, value) in headers.iter().filter(|(name, _)| ignored.contains(name)) {
        fields.append(name, value.clone());
    }
    fields
}
