//! A detour's steps. They run before anything of a publish is proposed, so switching a detour on
//! or off can't lose or double a record, and a publisher that waits for its answers keeps its order.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{FutureExt, StreamExt, stream};
use jsonschema::{PatternOptions, Validator};
use mq_model::{
    Check, Detour, FlowDef, Hop, Offset, OnFailure, PartitionBatch, Refusal, Step, StreamDef,
    Webhook, amqp,
    format::{Headers, Payload, Record},
    limits,
};
use mq_store::clock;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::core::Core;

/// How many records of a batch are with the webhook at once.
const CONCURRENT_RECORDS: usize = 8;
/// What the batches of one publish may grow to. It leaves room for the rest of a command.
const SCREENED_BYTES: u64 = limits::REQUEST_BYTES + 4 * limits::MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Publish,
    /// A flow's copy. It has no publisher to reject it to, so a failing record is quarantined.
    Copy,
}

/// Since the actor started.
#[derive(Debug, Default, serde::Serialize, Deserialize)]
pub struct DetourCounts {
    pub passed: AtomicU64,
    pub rewritten: AtomicU64,
    pub failed: AtomicU64,
    pub rejected: AtomicU64,
    pub quarantined: AtomicU64,
}

impl DetourCounts {
    pub(crate) fn sum<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let sum = |count: fn(&Self) -> &AtomicU64| {
            all.clone().map(|it| count(it).load(Relaxed)).sum::<u64>().into()
        };
        Self {
            passed: sum(|it| &it.passed),
            rewritten: sum(|it| &it.rewritten),
            failed: sum(|it| &it.failed),
            rejected: sum(|it| &it.rejected),
            quarantined: sum(|it| &it.quarantined),
        }
    }
}

/// Patterns run in linear time, and a `$ref` to anything outside the schema is refused.
pub fn compile_schema(schema: &str) -> Result<Validator, Refusal> {
    Refusal::check_size("a schema", schema.len(), 64 * limits::KIB)?;
    let schema = serde_json::from_str(schema).map_err(|error| error.to_string());
    let built = schema.and_then(|it| {
        jsonschema::options()
            .with_pattern_options(PatternOptions::regex())
            .build(&it)
            .map_err(|error| error.to_string())
    });
    built.map_err(|cause| {
        Refusal::Invalid(format!("this is not a JSON Schema that stands by itself: {cause}"))
    })
}

/// A payload's bytes, and the constructor of its [`Payload`] variant.
type OwnedPayload = (Vec<u8>, fn(&[u8]) -> Payload<'_>);

/// JSON as a payload, in which a string stands for text.
pub(super) fn to_payload(json: &str) -> OwnedPayload {
    match serde_json::from_str::<Option<String>>(json) {
        Ok(Some(text)) => (text.into(), |bytes| Payload::Text(bytes)),
        Ok(None) => (Vec::new(), |_| Payload::Null),
        Err(_) => (json.into(), |bytes| Payload::Json(bytes)),
    }
}

/// What webhooks have replaced so far.
#[derive(Default)]
struct Rewrite {
    payload: Option<OwnedPayload>,
    record_type: Option<String>,
    headers: Option<BTreeMap<String, String>>,
}

impl Rewrite {
    fn of<'a>(&'a self, record: &Record<'a>, buffer: &'a mut Vec<u8>) -> Record<'a> {
        let pairs = self
            .headers
            .as_ref()
            .map(|all| all.iter().map(|(name, value)| (name.as_str(), Some(value.as_bytes()))));
        Record {
            payload: self.payload.as_ref().map_or(record.payload, |(bytes, kind)| kind(bytes)),
            record_type: self.record_type.as_deref().or(record.record_type),
            headers: pairs.map_or(record.headers, |pairs| Headers::encode(pairs, buffer)),
            ..*record
        }
    }
}

/// A webhook's answer.
#[derive(Default, Deserialize)]
struct Verdict {
    action: Option<String>,
    reason: Option<String>,
    payload: Option<Box<RawValue>>,
    payload_base64: Option<String>,
    #[serde(rename = "type")]
    record_type: Option<String>,
    headers: Option<BTreeMap<String, String>>,
}

/// One revision of a detour, ready to run.
pub(super) struct Screen {
    pub def: Arc<FlowDef>,
    detour: Detour,
    /// One for each check: the compiled schema, if the check validates.
    validators: Vec<Option<Result<Validator, Refusal>>>,
    counts: Arc<DetourCounts>,
}

impl Screen {
    pub fn new(def: &Arc<FlowDef>, detour: &Detour, counts: &Arc<DetourCounts>) -> Self {
        let compile = |check: &Check| {
            if let Check::Validate(schema) = check { Some(compile_schema(schema)) } else { None }
        };
        Self {
            def: Arc::clone(def),
            validators: detour.checks.iter().map(compile).collect(),
            detour: detour.clone(),
            counts: Arc::clone(counts),
        }
    }

    /// Screens the batches of one publish, and returns them with their rewrites and hops.
    pub async fn pass_all(
        &self,
        core: &Core,
        to: &StreamDef,
        mut batches: Vec<PartitionBatch>,
        arrival: Arrival,
    ) -> Result<Vec<PartitionBatch>, Refusal> {
        let mut room = SCREENED_BYTES;
        for batch in &mut batches {
            self.pass(core, to, (batch, &mut room), arrival).await?;
        }
        Ok(batches)
    }

    async fn pass(
        &self,
        core: &Core,
        to: &StreamDef,
        (batch, room): (&mut PartitionBatch, &mut u64),
        arrival: Arrival,
    ) -> Result<(), Refusal> {
        let (body, malformed) =
            (batch.append.body.clone(), |_| Refusal::Invalid("the batch is malformed".into()));
        let records = body
            .checked_records()
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .map_err(malformed)?;
        let mut rebuilt = body.rebuilder().map_err(malformed)?;
        let examinations =
            (0..records.len()).map(|index| self.examine(core, to, &records[index].1).boxed());
        let (mut outcomes, mut buffer) =
            (stream::iter(examinations).buffered(CONCURRENT_RECORDS), Vec::new());
        for (_, record) in &records {
            let Some((rewrite, failure)) = outcomes.next().await.flatten() else {
                rebuilt.push(record);
                continue;
            };
            let (step, counter) = match (failure, self.detour.on_failure) {
                (None, _) => (Step::Detoured { failure: None }, &self.counts.passed),
                (failure, OnFailure::Pass) => (Step::Detoured { failure }, &self.counts.failed),
                (Some(reason), OnFailure::Reject) if arrival == Arrival::Publish => {
                    self.counts.rejected.fetch_add(1, Relaxed);
                    return Err(Refusal::DetourRejected(self.def.name.clone(), reason));
                }
                (Some(reason), _) => (Step::Quarantined { reason }, &self.counts.quarantined),
            };
            counter.fetch_add(1, Relaxed);
            let (quarantined, mut hops) =
                (matches!(step, Step::Quarantined { .. }), Hop::all_of(record));
            let (component, stream) = (self.def.name.clone(), to.name.name.clone());
            hops.push(Hop {
                step,
                component,
                stream,
                partition: batch.partition,
                offset: Offset(0),
                stored_at: clock::now(),
                by: None,
            });
            let kept = if quarantined { *record } else { rewrite.of(record, &mut buffer) };
            let envelope = (kept.headers != record.headers)
                .then(|| amqp::after_rewrite(record, kept.headers))
                .flatten();
            let (hops, envelope) = (Hop::encode(&hops), envelope.as_deref().or(kept.envelope));
            let index = rebuilt.push(&Record { hops: Some(&hops), envelope, quarantined, ..kept });
            batch.append.quarantined.extend((quarantined && !record.hidden).then_some(index));
            if rebuilt.bytes() as u64 > *room {
                return Err(Refusal::TooLarge(format!(
                    "detour '{}' makes these records larger than {SCREENED_BYTES} bytes together; publish fewer at a time",
                    self.def.name
                )));
            }
        }
        *room = room.saturating_sub(rebuilt.bytes() as u64);
        batch.append.body = rebuilt.finish();
        Ok(())
    }

    /// Gives what was rewritten and why it failed, or `None` if the record is not for this detour.
    async fn examine(
        &self,
        core: &Core,
        to: &StreamDef,
        record: &Record<'_>,
    ) -> Option<(Rewrite, Option<String>)> {
        self.def.routes.matches(record).filter(|_| !record.quarantined)?;
        let (mut rewrite, mut buffer) = (Rewrite::default(), Vec::new());
        for (check, validator) in self.detour.checks.iter().zip(&self.validators) {
            let now = rewrite.of(record, &mut buffer);
            let outcome = match (check, validator) {
                (Check::Webhook(webhook), _) => match self.ask(core, webhook, &now).await {
                    Ok(Some(verdict)) => self.apply(verdict, &mut rewrite, record, to),
                    other => other.map(drop),
                },
                (_, Some(validator)) => validator
                    .as_ref()
                    .map_err(Refusal::to_string)
                    .and_then(|it| validate(it, now.payload)),
                _ => {
                    let (detour, stream, bytes) = (
                        self.def.name.as_str(),
                        to.name.name.as_str(),
                        now.payload.as_bytes().len(),
                    );
                    tracing::info!(detour, stream, message_id = ?now.message_id, r#type = ?now.record_type, bytes, "a record passed a detour");
                    Ok(())
                }
            };
            if let Err(mut reason) = outcome {
                reason.truncate(reason.floor_char_boundary(limits::LABEL_BYTES as usize));
                return Some((rewrite, Some(reason)));
            }
        }
        Some((rewrite, None))
    }

    /// Calls the webhook. Returns its answer if that rewrites the record, and an error if it refuses.
    async fn ask(
        &self,
        core: &Core,
        webhook: &Webhook,
        record: &Record<'_>,
    ) -> Result<Option<Verdict>, String> {
        if let Some(cause) = core.with_catalog(|catalog| catalog.lack_of_grant(&self.def)) {
            return Err(format!("the webhook was not called, since {cause}"));
        }
        let text = String::from_utf8_lossy;
        let headers: BTreeMap<_, _> = record
            .headers
            .iter()
            .map(|(name, value)| (name, text(value.unwrap_or_default())))
            .collect();
        let labels = json!({"message_id": record.message_id, "key": record.key.map(text), "type": record.record_type, "correlation_id": record.correlation_id, "headers": headers, "test": record.hidden});
        let payload = match record.payload {
            Payload::Null => r#""payload":null"#.to_owned(),
            Payload::Text(bytes) => format!(r#""payload":{}"#, json!(text(bytes))),
            Payload::Json(bytes) => format!(r#""payload":{}"#, text(bytes)),
            Payload::Bytes(bytes) => {
                format!(r#""payload_base64":"{}""#, BASE64_STANDARD.encode(bytes))
            }
        };
        let (FlowDef { tenant, name, routes, .. }, labels) = (&*self.def, labels.to_string());
        let request = format!(
            r#"{{"tenant":"{tenant}","detour":"{name}","stream":"{}","record":{{{payload},{}}}"#,
            routes.source,
            &labels[1..]
        );
        let (status, body) = core.webhooks.post(webhook, request).await?;
        let parsed = if body.trim_ascii().starts_with(b"{") {
            serde_json::from_slice(&body).ok()
        } else {
            Some(Verdict::default())
        };
        let refusal = |it: Option<Verdict>| {
            it.and_then(|it| it.reason).unwrap_or_else(|| "it gave no reason".into())
        };
        let verdict = match parsed {
            parsed if !status.is_success() => {
                return Err(format!(
                    "the webhook answered {}: {}",
                    status.as_u16(),
                    refusal(parsed)
                ));
            }
            parsed => parsed.ok_or("the webhook's answer is not the JSON that a detour takes")?,
        };
        match verdict.action.as_deref().map(str::to_ascii_lowercase).as_deref() {
            None | Some("accept") => Ok(None),
            Some("rewrite") => Ok(Some(verdict)),
            Some("refuse" | "reject") => {
                Err(format!("the webhook refused it: {}", refusal(Some(verdict))))
            }
            Some(_) => Err("the webhook's action must be accept, refuse or rewrite".into()),
        }
    }

    fn apply(
        &self,
        verdict: Verdict,
        rewrite: &mut Rewrite,
        record: &Record<'_>,
        to: &StreamDef,
    ) -> Result<(), String> {
        let bytes = verdict
            .payload_base64
            .map(|text| BASE64_STANDARD.decode(text))
            .transpose()
            .map_err(|_| "the webhook's payload_base64 is not base64")?;
        let as_bytes: fn(&[u8]) -> Payload<'_> = |bytes| Payload::Bytes(bytes);
        let payload = verdict
            .payload
            .map(|json| to_payload(json.get()))
            .or(bytes.map(|bytes| (bytes, as_bytes)));
        let new = Rewrite { payload, record_type: verdict.record_type, headers: verdict.headers };
        let mut buffer = Vec::new();
        let rewritten = new.of(record, &mut buffer);
        let size = Refusal::check_size(
            "its payload",
            rewritten.payload.as_bytes().len(),
            to.config.max_record_bytes,
        );
        size.and(to.config.check_labels(&rewritten))
            .map_err(|refusal| format!("the webhook's rewrite is refused: {refusal}"))?;
        self.counts.rewritten.fetch_add(1, Relaxed);
        let old = std::mem::take(rewrite);
        *rewrite = Rewrite {
            payload: new.payload.or(old.payload),
            record_type: new.record_type.or(old.record_type),
            headers: new.headers.or(old.headers),
        };
        Ok(())
    }
}

/// The reason names the field, and quotes no value. Text that holds a JSON object or array is taken as that.
fn validate(validator: &Validator, payload: Payload<'_>) -> Result<(), String> {
    let parsed = serde_json::from_slice::<Value>(payload.as_bytes());
    let value = match (payload, parsed) {
        (Payload::Null, _) => Value::Null,
        (Payload::Text(_), Ok(value @ (Value::Object(_) | Value::Array(_))))
        | (Payload::Json(_) | Payload::Bytes(_), Ok(value)) => value,
        (Payload::Text(text), _) => String::from_utf8_lossy(text).into(),
        (_, Err(_)) => return Err("the payload is not JSON that can be validated".into()),
    };
    validator
        .validate(&value)
        .map_err(|error| format!("payload{}: {}", error.instance_path(), error.masked()))
}
