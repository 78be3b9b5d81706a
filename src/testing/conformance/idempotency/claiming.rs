//! Who gets a key, and for how long.

use futures_util::future::try_join_all;

use super::{Case, LEASE, RETENTION, expires_in, fingerprint, has_fingerprint, is};
use crate::idempotency::RecordState::{Abandoned, Done, Released, Running};
use crate::idempotency::{Ack, Claim};
use crate::testing::conformance::{Checked, HOUR, INSTANT, RIVALS, equal};

impl Case<'_> {
    pub(super) async fn the_first_claim_is_granted(&self) -> Checked {
        let owner = self.fresh().with_fingerprint(fingerprint("first"));
        self.no_record(&owner).await?;
        let granted = self.store.claim(&owner).await?;
        let rival =
            self.rival(&owner).with_fingerprint(fingerprint("second")).with_retention(LEASE);
        let refused = self.store.claim(&rival).await?;
        for record in [granted, refused, self.record(&owner).await?] {
            is(&record, Running, &owner, 1)?;
            has_fingerprint(&record, fingerprint("first"))?;
            equal("whether it is a rerun", record.is_rerun(), false)?;
            expires_in(&record, RETENTION)?;
        }
        // A record outlives its lease, however short the retention.
        expires_in(&self.store.claim(&self.fresh().with_retention(INSTANT)).await?, LEASE)
    }

    pub(super) async fn keys_have_their_own_records(&self) -> Checked {
        for key in self.suite.similar_keys() {
            let owner = self.claim_on(key);
            is(&self.store.claim(&owner).await?, Running, &owner, 1)?;
        }
        Ok(())
    }

    /// Sends claims at once, and expects every answer to name the same one of them.
    async fn race(&self, claim: impl Fn() -> Claim, runs: u32) -> Checked<Claim> {
        let mut claims: Vec<_> = (0..RIVALS).map(|_| claim()).collect();
        let answers = try_join_all(claims.iter().map(|claim| self.store.claim(claim))).await?;
        claims.retain(|claim| answers.iter().any(|answer| answer.owner() == claim.token()));
        equal("the number of owners", claims.len(), 1)?;
        answers.iter().try_for_each(|answer| is(answer, Running, &claims[0], runs))?;
        Ok(claims.remove(0))
    }

    pub(super) async fn one_of_many_claims_wins(&self) -> Checked {
        let first = self.fresh();
        for runs in 1..=4 {
            let winner = self.race(|| self.rival(&first), runs).await?;
            self.store.release(&winner).await?;
        }
        Ok(())
    }

    pub(super) async fn one_of_many_reruns_wins(&self) -> Checked {
        let first = self.lapsed().await?;
        self.race(|| self.rerun(&first), 2).await.map(drop)
    }

    pub(super) async fn a_repeated_claim_is_a_renewal(&self) -> Checked {
        let owner = self.lapsed().await?.with_retention(HOUR * 5);
        for record in [self.store.claim(&owner).await?, self.record(&owner).await?] {
            is(&record, Running, &owner, 1)?;
            expires_in(&record, HOUR * 5)?;
        }
        self.complete(&owner, b"kept").await?;
        is(&self.store.claim(&owner).await?, Done(b"kept".into()), &owner, 1)
    }

    pub(super) async fn a_lapsed_lease_is_abandoned_and_not_free(&self) -> Checked {
        let owner = self.lapsed().await?;
        is(&self.store.claim(&self.rival(&owner)).await?, Abandoned, &owner, 1)?;
        let record = self.record(&owner).await?;
        is(&record, Abandoned, &owner, 1)?;
        expires_in(&record, RETENTION)
    }

    pub(super) async fn only_the_owner_renews(&self) -> Checked {
        let nobody = self.fresh();
        equal("a renewal of no record", self.store.renew(&nobody).await?, Ack::Stale)?;
        self.no_record(&nobody).await?;

        let owner = self.lapsed().await?.with_retention(HOUR * 5);
        equal("a rival's renewal", self.store.renew(&self.rival(&owner)).await?, Ack::Stale)?;
        is(&self.record(&owner).await?, Abandoned, &owner, 1)?;
        equal("the owner's renewal", self.store.renew(&owner).await?, Ack::Accepted)?;
        let record = self.store.claim(&self.rerun(&owner)).await?;
        is(&record, Running, &owner, 1)?;
        expires_in(&record, HOUR * 5)
    }

    pub(super) async fn a_rerun_takes_over_abandoned_work_only(&self) -> Checked {
        let first = self.running().await?;
        let second = self.rerun(&first);
        is(&self.store.claim(&second).await?, Running, &first, 1)?;
        self.store.abandon(&first).await?;
        for _delivery in 0..2 {
            let record = self.store.claim(&second).await?;
            is(&record, Running, &second, 2)?;
            equal("whether it is a rerun", record.is_rerun(), true)?;
            has_fingerprint(&record, fingerprint("first"))?;
        }
        self.complete(&second, b"kept").await?;
        is(&self.store.claim(&self.rerun(&first)).await?, Done(b"kept".into()), &second, 2)
    }

    pub(super) async fn a_rerun_needs_the_same_fingerprint(&self) -> Checked {
        let first = self.fresh();
        self.store.claim(&first).await?;
        self.store.abandon(&first).await?;
        let asking = |request| self.rerun(&first).with_fingerprint(fingerprint(request));
        // A record with no fingerprint takes that of its rerun.
        let (second, third) = (asking("a"), asking("a"));
        is(&self.store.claim(&second).await?, Running, &second, 2)?;
        self.store.abandon(&second).await?;
        is(&self.store.claim(&asking("b")).await?, Abandoned, &second, 2)?;
        is(&self.store.claim(&third).await?, Running, &third, 3)
    }

    pub(super) async fn an_expired_record_is_gone(&self) -> Checked {
        let (running, done, released) =
            (self.fresh(), self.running().await?, self.running().await?);
        self.store.claim(&running.clone().with_lease(INSTANT).with_retention(INSTANT)).await?;
        self.complete(&done.clone().with_retention(INSTANT), b"kept").await?;
        self.store.release(&released.clone().with_tombstone(INSTANT)).await?;
        let released_again = self.running().await?;
        self.complete(&released_again.clone().with_retention(INSTANT), b"kept").await?;
        self.suite.pause().await;

        for owner in [running, done, released] {
            self.no_record(&owner).await?;
            equal("a renewal", self.store.renew(&owner).await?, Ack::Stale)?;
            equal("a completion", self.complete(&owner, b"late").await?, Ack::Stale)?;
            let record = self.store.claim(&owner.clone().with_fingerprint(None)).await?;
            is(&record, Running, &owner, 1)?;
            has_fingerprint(&record, None)?;
        }
        let rival = self.rival(&released_again);
        self.store.release(&rival).await?;
        is(&self.record(&rival).await?, Released, &rival, 0)
    }
}
