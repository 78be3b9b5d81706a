//! Releasing and clearing, and the tokens that they retire.

use super::{Case, RETENTION, TOMBSTONE, expires_in, fingerprint, has_fingerprint, is};
use crate::idempotency::Ack;
use crate::idempotency::RecordState::{Abandoned, Released, Running};
use crate::testing::conformance::{Checked, equal};

impl Case<'_> {
    pub(super) async fn a_release_frees_the_key(&self) -> Checked {
        let first = self.running().await?;
        self.store.release(&first).await?;
        let record = self.record(&first).await?;
        is(&record, Released, &first, 1)?;
        has_fingerprint(&record, None)?;
        expires_in(&record, TOMBSTONE)?;
        equal("a completion after it", self.complete(&first, b"late").await?, Ack::Stale)?;

        let second = self.rival(&first).with_fingerprint(fingerprint("second"));
        self.store.claim(&second).await?;
        self.store.release(&first).await?;
        let record = self.record(&second).await?;
        is(&record, Running, &second, 2)?;
        equal("whether it is a rerun", record.is_rerun(), false)?;
        has_fingerprint(&record, fingerprint("second"))?;
        expires_in(&record, RETENTION)
    }

    pub(super) async fn a_delayed_claim_cannot_return(&self) -> Checked {
        for (owner, runs) in [(self.fresh(), 0), (self.running().await?, 1)] {
            self.store.release(&owner).await?;
            let record = self.store.claim(&owner).await?;
            is(&record, Released, &owner, runs)?;
            expires_in(&record, TOMBSTONE)?;
        }
        Ok(())
    }

    pub(super) async fn a_release_by_another_frees_nothing(&self) -> Checked {
        let owner = self.running().await?;
        let rival = self.rival(&owner);
        self.store.release(&rival).await?;
        let record = self.record(&owner).await?;
        is(&record, Running, &owner, 1)?;
        has_fingerprint(&record, fingerprint("first"))?;
        expires_in(&record, RETENTION)?;
        // It does retire the rival.
        self.store.release(&owner).await?;
        is(&self.store.claim(&rival).await?, Released, &owner, 1)
    }

    pub(super) async fn sixteen_tokens_stay_retired(&self) -> Checked {
        let first = self.fresh();
        let owners: Vec<_> = (0..20).map(|_| self.rival(&first)).collect();
        for owner in &owners {
            self.store.claim(owner).await?;
            self.store.release(owner).await?;
            self.store.release(owner).await?;
        }
        for owner in &owners[4..] {
            is(&self.store.claim(owner).await?, Released, &owners[19], 20)?;
        }
        Ok(())
    }

    pub(super) async fn a_released_rerun_is_abandoned_again(&self) -> Checked {
        let rerun = self.rerun(&self.lapsed().await?);
        self.store.claim(&rerun).await?;
        self.store.release(&rerun).await?;
        equal("its completion", self.complete(&rerun, b"late").await?, Ack::Stale)?;
        for claim in [self.rival(&rerun), rerun.clone()] {
            let record = self.store.claim(&claim).await?;
            is(&record, Abandoned, &rerun, 2)?;
            has_fingerprint(&record, fingerprint("first"))?;
            expires_in(&record, RETENTION)?;
        }
        // Its token is retired, and is still the one that clears the key.
        self.store.clear(&rerun).await?;
        let record = self.record(&rerun).await?;
        is(&record, Released, &rerun, 2)?;
        equal("whether it is a rerun", record.is_rerun(), false)
    }

    pub(super) async fn a_clear_frees_the_key_in_any_state(&self) -> Checked {
        let done = self.running().await?;
        self.complete(&done, b"kept").await?;
        for owner in [done, self.running().await?, self.lapsed().await?] {
            self.store.clear(&owner).await?;
            equal("the owner's completion", self.complete(&owner, b"late").await?, Ack::Stale)?;
            let record = self.store.claim(&owner).await?;
            is(&record, Released, &owner, 1)?;
            has_fingerprint(&record, None)?;
            expires_in(&record, TOMBSTONE)?;
            let next = self.rival(&owner);
            is(&self.store.claim(&next).await?, Running, &next, 2)?;
        }
        Ok(())
    }

    pub(super) async fn a_repeated_clear_spares_the_next_run(&self) -> Checked {
        let nobody = self.fresh();
        self.store.clear(&nobody).await?;
        self.no_record(&nobody).await?;

        let first = self.running().await?;
        let second = self.rival(&first);
        self.store.clear(&first).await?;
        self.store.claim(&second).await?;
        self.store.clear(&first).await?;
        is(&self.record(&second).await?, Running, &second, 2)
    }
}
