//! Setting records aside, and releasing or discarding them.

use mq_actors::{Cause, Quarantined, clock};
use mq_api::{QuarantineRequest, Released, build};
use mq_model::{Hold, Offset};

use crate::{Error, OpenStream};

impl OpenStream {
    /// Makes consumers skip a range of records, which by default is one record of partition 0.
    pub async fn quarantine(&self, request: &QuarantineRequest) -> Result<Quarantined, Error> {
        let (caller, partition, start) =
            (&self.caller, request.partition.unwrap_or(0), Offset(request.offset));
        let (end_offset, at) = (request.end_offset.map_or(start.plus(1), Offset), clock::now());
        let reason = request.reason.clone().or_else(|| caller.reason.clone()).unwrap_or_default();
        let hold = Hold {
            end_offset,
            by: caller.principal().name.clone(),
            reason,
            at,
            is_discarded: false,
        };
        let event = caller.author(request).event;
        self.broker()
            .quarantine()
            .hold(&self.stream, (partition, start), hold.clone(), event)
            .await?;
        let cause = Cause::Operator(hold);
        Ok(Quarantined { partition, offsets: start..end_offset, cause, at, message_id: None })
    }

    /// Releases or discards the quarantined range that starts at `offset`. Gives the offset at
    /// which consumers get it.
    pub async fn end_quarantine(
        &self,
        (partition, offset): (u32, u64),
        discards: bool,
    ) -> Result<Offset, Error> {
        let author = self.caller.author(&build!(Released { partition, offset }));
        let (by, place) =
            ((self.caller.principal().name.clone(), author), (partition, Offset(offset)));
        Ok(self.broker().quarantine().end(&self.stream, place, by, discards).await?)
    }
}
