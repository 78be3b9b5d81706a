//! Completing and abandoning.

use super::{Case, RETENTION, expires_in, fingerprint, has_fingerprint, is};
use crate::idempotency::RecordState::{Abandoned, Done, DoneWithoutValue, Running};
use crate::idempotency::{Ack, Completion};
use crate::testing::conformance::{Checked, HOUR, INSTANT, equal};

impl Case<'_> {
    pub(super) async fn a_value_comes_back_byte_for_byte(&self) -> Checked {
        let every_byte = (0..=u8::MAX).cycle().take(100_000).collect();
        for value in [Some(every_byte), Some(Vec::new()), None] {
            let owner = self.running().await?;
            let ack = self.store.complete(&owner, Completion::new(value.clone())).await?;
            equal("the completion", ack, Ack::Accepted)?;
            for record in [self.store.claim(&self.rival(&owner)).await?, self.record(&owner).await?]
            {
                is(&record, value.clone().map_or(DoneWithoutValue, Done), &owner, 1)?;
                has_fingerprint(&record, fingerprint("first"))?;
            }
        }
        Ok(())
    }

    pub(super) async fn the_first_completion_wins(&self) -> Checked {
        let owner = self.running().await?;
        self.complete(&owner, b"first").await?;
        let late = owner.with_lease(INSTANT).with_retention(INSTANT).with_tombstone(INSTANT);
        equal("a second completion", self.complete(&late, b"second").await?, Ack::Accepted)?;
        equal("a renewal", self.store.renew(&late).await?, Ack::Accepted)?;
        self.store.abandon(&late).await?;
        self.store.release(&late).await?;
        equal("a third completion", self.complete(&late, b"third").await?, Ack::Accepted)?;
        let record = self.record(&late).await?;
        is(&record, Done(b"first".into()), &late, 1)?;
        expires_in(&record, RETENTION)
    }

    pub(super) async fn a_late_completion_is_accepted(&self) -> Checked {
        let abandoned = self.running().await?;
        self.store.abandon(&abandoned).await?;
        for owner in [abandoned, self.lapsed().await?] {
            equal("the completion", self.complete(&owner, b"late").await?, Ack::Accepted)?;
            is(&self.record(&owner).await?, Done(b"late".into()), &owner, 1)?;
        }
        Ok(())
    }

    pub(super) async fn a_replaced_owner_changes_nothing(&self) -> Checked {
        let stale = self.lapsed().await?;
        let owner = self.rerun(&stale);
        self.store.claim(&owner).await?;
        equal("its completion", self.complete(&stale, b"stale").await?, Ack::Stale)?;
        equal("its renewal", self.store.renew(&stale).await?, Ack::Stale)?;
        self.store.abandon(&stale).await?;
        self.store.release(&stale).await?;
        is(&self.record(&owner).await?, Running, &owner, 2)
    }

    pub(super) async fn a_completion_restarts_the_retention(&self) -> Checked {
        let owner = self.running().await?.with_retention(HOUR * 5);
        self.complete(&owner, b"kept").await?;
        expires_in(&self.record(&owner).await?, HOUR * 5)
    }

    pub(super) async fn only_running_work_is_abandoned(&self) -> Checked {
        let nobody = self.fresh();
        self.store.abandon(&nobody).await?;
        self.no_record(&nobody).await?;

        let owner = self.running().await?.with_retention(HOUR * 5).with_rerun_abandoned(true);
        self.store.abandon(&owner).await?;
        // Neither a delayed renewal nor a delayed claim undoes it.
        equal("a renewal", self.store.renew(&owner).await?, Ack::Accepted)?;
        let record = self.store.claim(&owner).await?;
        is(&record, Abandoned, &owner, 1)?;
        expires_in(&record, RETENTION)
    }
}
