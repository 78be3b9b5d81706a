use std::net::SocketAddr;

use http::Request;

use crate::http::server::ClientIp;
use crate::http::server::client_ip::socket_peer;
use crate::rate_limit::{Limiter, Quota};

/// The quick way through the commonest layer: one rule, by address, and no function of the user's.
///
/// Those functions take a request's `Parts`, and taking a request apart copies it twice.
#[derive(Clone)]
pub(super) struct Shortcut {
    client_ip: ClientIp,
    quota: Quota,
}

impl Shortcut {
    pub(super) fn new(client_ip: &ClientIp, quota: Quota) -> Option<Self> {
        (!client_ip.needs_parts()).then(|| Self { client_ip: client_ip.clone(), quota })
    }

    /// A request that it does not admit has spent nothing, and goes the usual way.
    #[inline]
    pub(super) fn admits<B>(&self, request: &Request<B>, limiter: &Limiter) -> bool {
        let Self { client_ip, quota } = self;
        match socket_peer(request.extensions()) {
            // The same key as below. Moving an `IpAddr` about takes as long as finding its bucket.
            Some(SocketAddr::V4(peer)) if !client_ip.trusts((*peer.ip()).into()) => {
                limiter.admit_with_ease(peer.ip(), *quota)
            }
            Some(peer) => limiter
                .admit_with_ease(client_ip.group_behind(peer.ip(), request.headers()), *quota),
            None => false,
        }
    }
}
