//! The checks that the routes make of a definition, for a file that has not been sent yet.

use mq_api::{
    BridgeSettings, DetourSettings, ExchangeBinding, ExchangeSettings, GroupSettings,
    PrincipalSettings, ProbeSettings, ProxySettings, QueueSettings, RouterSettings,
    ScheduleSettings, StreamSettings, SubscriptionSettings, TapSettings, TenantSettings,
};
use mq_model::{Name, Refusal, StreamConfig, amqp, limits, queue::QueueConfig};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Answer, bridges, detours, exchanges, principals, probes, proxies, queues, routers, schedules,
    streams, subscriptions, taps,
};
use crate::json;

/// Parses JSON with the API's leniency and its messages. `what` names it.
pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, String> {
    json::parse(what, bytes).map_err(|error| error.0.message)
}

pub fn check_name(kind: &str, name: &str) -> Result<(), String> {
    let checked = match kind {
        "group" => Name::of_group(name).map(drop),
        "queue" => queues::to_def(name, &QueueSettings::default()).map(drop),
        "exchange" if name.starts_with(amqp::RESERVED_PREFIX) => {
            return Err("names that start with amq. are the broker's own".into());
        }
        "exchange" | "binding" => Refusal::check_label("the name", name.as_bytes())
            .and(amqp::check_short("the name", name)),
        _ => Name::check(kind, name),
    };
    checked.map_err(|refusal| refusal.to_string())
}

/// Gives the settings as the SDK would send them.
fn checked<T: DeserializeOwned + Serialize>(
    settings: &Value,
    check: impl FnOnce(T) -> Answer<()>,
) -> Result<Value, String> {
    let settings: T = parse("it", settings.to_string().as_bytes())?;
    let plain = serde_json::to_value(&settings).map_err(|error| error.to_string())?;
    check(settings).map(|()| plain).map_err(|error| error.0.message)
}

pub fn tenant(settings: &Value) -> Result<Value, String> {
    checked(settings, |_: TenantSettings| Ok(()))
}

pub fn principal(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: PrincipalSettings| Ok(principals::to_patch(&it).map(drop)?))
}

pub fn stream(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: StreamSettings| {
        Ok(StreamConfig::created(&streams::to_patch(it)).map(drop)?)
    })
}

pub fn group(settings: &Value) -> Result<Value, String> {
    let check = |ms| Refusal::check_range("lease_ms", ms, limits::MIN_LEASE_MS..=limits::LEASE_MS);
    checked(settings, |it: GroupSettings| Ok(it.lease_ms.map_or(Ok(()), check)?))
}

pub fn subscription(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: SubscriptionSettings| {
        let mut patch = subscriptions::to_patch(it)?;
        patch.push.take().map(|it| it.applied_to(None)).transpose()?;
        Ok(QueueConfig::patched(None, patch).map(drop)?)
    })
}

pub fn router(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: RouterSettings| Ok(routers::to_draft(&it).map(drop)?))
}

pub fn tap(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: TapSettings| Ok(taps::to_draft(&it).map(drop)?))
}

/// Its steps come back as a broker describes them.
pub fn detour(settings: &Value) -> Result<Value, String> {
    let mut steps = Value::Null;
    let mut plain = checked(settings, |it: DetourSettings| {
        if let mq_model::Role::Detour(detour) = detours::to_draft(&it)?.role {
            steps = detour.checks.iter().map(detours::show_check).collect();
        }
        Ok(())
    })?;
    plain["steps"] = steps;
    Ok(plain)
}

pub fn proxy(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: ProxySettings| Ok(proxies::to_draft("proxy", &it).map(drop)?))
}

pub fn probe(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: ProbeSettings| Ok(probes::to_draft(&it).map(drop)?))
}

pub fn schedule(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: ScheduleSettings| Ok(schedules::to_draft(&it).map(drop)?))
}

pub fn bridge(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: BridgeSettings| Ok(bridges::to_draft(&it).map(drop)?))
}

/// The name of the stream that is this queue.
pub fn stream_of_queue(name: &str) -> String {
    amqp::stream_name(name).to_string()
}

pub fn queue(name: &str, settings: &Value) -> Result<Value, String> {
    checked(settings, |it: QueueSettings| Ok(queues::to_def(name, &it)?.check_kind()?))
}

pub fn exchange(name: &str, settings: &Value) -> Result<Value, String> {
    checked(settings, |it: ExchangeSettings| {
        Ok(exchanges::to_def(Name::default_tenant(), name, &it).map(drop)?)
    })
}

pub fn binding(settings: &Value) -> Result<Value, String> {
    checked(settings, |it: ExchangeBinding| Ok(exchanges::to_binding("", &it).map(drop)?))
}
