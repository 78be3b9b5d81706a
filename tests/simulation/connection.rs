//! A replica's way to the idempotency store.

use std::task::Poll;

use futures::{FutureExt, TryFutureExt};
use tower_steady::http::StoredResponse;
use tower_steady::idempotency::{Ack, Claim, Completion, IdempotencyStore, Record, RecordState};
use tower_steady::key::Key;
use tower_steady::store::StoreFuture;

use crate::cluster::RecordStore;
use crate::journal::Observer;
use crate::replica::Death;

/// A dead process sends nothing, not even from a `drop`.
pub struct Connection {
    pub store: RecordStore,
    pub death: Death,
    pub observer: Observer,
}

impl Connection {
    fn sign_of_life<'a>(&self, claim: &'a Claim) -> &'a Claim {
        let now = self.observer.clock.now();
        self.observer.write(|journal| journal.last_signs_of_life.insert(claim.token(), now));
        claim
    }

    fn send<T: 'static>(
        &self,
        command: impl FnOnce(&RecordStore) -> StoreFuture<T>,
    ) -> StoreFuture<T> {
        match self.death.clone().now_or_never() {
            None => command(&self.store),
            Some(_) => StoreFuture::new(std::future::poll_fn(|_| Poll::Pending)),
        }
    }
}

impl IdempotencyStore<StoredResponse> for Connection {
    fn claim(&self, claim: &Claim) -> StoreFuture<Record<StoredResponse>> {
        let answer = self.send(|store| store.claim(self.sign_of_life(claim)));
        let (observer, sent) = (self.observer.clone(), self.observer.clock.now());
        StoreFuture::new(answer.inspect_ok(move |record| {
            if matches!(record.state(), RecordState::Running) {
                observer.write(|journal| {
                    let silence = sent - journal.last_signs_of_life[&record.owner()];
                    journal.longest_silent_owner = journal.longest_silent_owner.max(silence);
                });
            }
        }))
    }

    fn renew(&self, claim: &Claim) -> StoreFuture<Ack> {
        self.send(|store| store.renew(self.sign_of_life(claim)))
    }

    fn complete(&self, claim: &Claim, completion: Completion<StoredResponse>) -> StoreFuture<Ack> {
        self.send(|store| store.complete(claim, completion))
    }

    fn release(&self, claim: &Claim) -> StoreFuture<()> {
        self.send(|store| store.release(claim))
    }

    fn abandon(&self, claim: &Claim) -> StoreFuture<()> {
        self.send(|store| store.abandon(claim))
    }

    fn lookup(&self, key: &Key) -> StoreFuture<Option<Record<StoredResponse>>> {
        self.send(|store| store.lookup(key))
    }

    fn clear(&self, claim: &Claim) -> StoreFuture<()> {
        self.send(|store| store.clear(claim))
    }
}
