//! Purges and erasures, between the wire and the model.

use mq_actors::Applied;
use mq_api::{
    ApplyResponse, ErasureKind, ShippedErasure, ShippedErasureState, ShippedPurge, build,
};
use mq_model::{
    ErasureProgress, ErasureRequest, Fingerprint, Name, Offset, Refusal, Selector, Term, Timestamp,
    limits,
};

use crate::{error::ApiError, json::to_time};

/// Of an erasure's unreached targets, as many as another site may add to this one's catalog.
const UNREACHED: usize = 100;

pub fn kind_of(selector: &Selector) -> ErasureKind {
    match selector {
        Selector::Key(_) => ErasureKind::Key,
        Selector::MessageId(..) => ErasureKind::MessageId,
        Selector::Offsets(..) => ErasureKind::Discard,
    }
}

pub(super) fn purge_to_wire((offset, time): (Offset, Timestamp)) -> ShippedPurge {
    build!(ShippedPurge { before_offset: offset.0, before_time: to_time(time) })
}

pub(super) fn purge_from_wire(it: ShippedPurge) -> (Offset, Timestamp) {
    (Offset(it.before_offset), Timestamp(it.before_time.timestamp_millis()))
}

pub(super) fn erasure_to_wire(it: ErasureRequest) -> ShippedErasure {
    let (print, place) = match &it.selector {
        Selector::Key(print) => (Some(print), None),
        Selector::MessageId(print, place) => {
            (Some(print), place.map(|(partition, it)| (partition, it.0, it.0 + 1)))
        }
        Selector::Offsets(partition, range) => {
            (None, Some((*partition, range.start.0, range.end.0)))
        }
    };
    build!(ShippedErasure {
        id: it.id,
        origin: it.origin.to_string(),
        at: to_time(it.at),
        end_offsets: it.ends.iter().map(|it| it.0).collect(),
        kind: kind_of(&it.selector),
        term: print.map_or(0, |it| it.term.0),
        digest: print.map(|it| hex::encode(it.digest)).unwrap_or_default(),
        place,
    })
}

pub(super) fn erasure_from_wire(it: ShippedErasure) -> Result<ErasureRequest, Refusal> {
    let print = || {
        let mut digest = [0; 32];
        let decoded = hex::decode_to_slice(&it.digest, &mut digest);
        decoded
            .map_err(|_| Refusal::Invalid("an erasure's digest must be 64 hex digits".into()))?;
        Ok(Fingerprint { term: Term(it.term), digest })
    };
    Refusal::check_range(
        "the number of an erasure's end_offsets",
        it.end_offsets.len() as u64,
        0..=limits::PARTITIONS.into(),
    )?;
    let selector = match (it.kind, it.place) {
        (ErasureKind::Key, None) => Selector::Key(print()?),
        (ErasureKind::MessageId, place) => {
            Selector::MessageId(print()?, place.map(|it| (it.0, Offset(it.1))))
        }
        (ErasureKind::Discard, Some((partition, start, end)))
            if (1..=limits::HELD_RECORDS).contains(&end.saturating_sub(start)) =>
        {
            Selector::Offsets(partition, Offset(start)..Offset(end))
        }
        _ => return Err(Refusal::Invalid("an erasure's place does not fit its kind".into())),
    };
    Ok(ErasureRequest {
        id: it.id,
        origin: Name::new("stream", &it.origin)?,
        selector,
        at: Timestamp(it.at.timestamp_millis()),
        ends: it.end_offsets.into_iter().map(Offset).collect(),
    })
}

pub fn answer_to_wire(Applied { ends, purge_refusal, erasures }: Applied) -> ApplyResponse {
    let state = |(id, it): (u64, ErasureProgress)| {
        build!(ShippedErasureState {
            id,
            finished_at: it.finished_at.map(to_time),
            unreached: it.unreached
        })
    };
    build!(ApplyResponse {
        end_offsets: ends.iter().map(|it| it.0).collect(),
        purge_refusal,
        erasures: erasures.into_iter().map(state).collect(),
    })
}

pub(super) fn answer_from_wire(answer: ApplyResponse) -> Applied {
    let cut = |text: String| ApiError::invalid(text).0.message;
    let progress = |it: ShippedErasureState| {
        let unreached = it
            .unreached
            .into_iter()
            .take(UNREACHED)
            .map(|(target, cause)| (cut(target), cut(cause)));
        let finished_at = it.finished_at.map(|at| Timestamp(at.timestamp_millis()));
        (
            it.id,
            ErasureProgress {
                unreached: unreached.collect(),
                finished_at,
                ..ErasureProgress::default()
            },
        )
    };
    Applied {
        ends: answer.end_offsets.into_iter().map(Offset).collect(),
        purge_refusal: answer.purge_refusal.map(cut),
        erasures: answer.erasures.into_iter().map(progress).collect(),
    }
}
