//! The resources on a broker, as far as the caller may see them.

use std::collections::BTreeSet;

use anyhow::Result;
use mq_client::{Action, Client, ErrorCode, ExchangeBinding, Identity, SubscriptionInfo};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Id, Kind, Resources};
use crate::{
    commands::{all_bindings, all_pages},
    removal::Removal,
};

#[derive(Debug)]
pub struct Live {
    pub me: Identity,
    pub resources: Resources,
}

impl Live {
    pub async fn load(client: &Client) -> Result<Self> {
        let mut live = Self { me: client.whoami().await?, resources: Resources::new() };
        let mut tenants = vec![live.me.tenant.clone()];
        if live.me.grants.iter().any(|grant| grant.action == Action::Admin) {
            let found = all_pages(async |query| {
                client.tenants(query).await.map(|it| (it.tenants, it.next_page))
            })
            .await?;
            tenants = found.iter().map(|it| it.name.clone()).collect();
            found.iter().try_for_each(|it| live.add(Kind::Tenant, &it.name, it))?;
            let principals = all_pages(async |query| {
                client.principals(query).await.map(|it| (it.principals, it.next_page))
            })
            .await?;
            principals.iter().try_for_each(|it| live.add(Kind::Principal, &it.tenant, it))?;
        }
        for tenant in tenants {
            live.load_tenant(&client.in_tenant(&tenant)?, &tenant).await?;
        }
        Ok(live)
    }

    /// Gives the streams of exclusive and auto-delete queues. Those are their clients' own, and no definitions.
    async fn load_amqp(&mut self, client: &Client, tenant: &str) -> Result<BTreeSet<String>> {
        let queues =
            all_pages(async |query| client.queues(query).await.map(|it| (it.queues, it.next_page)))
                .await?;
        let (temporary, lasting): (Vec<_>, Vec<_>) = queues
            .into_iter()
            .partition(|it| it.exclusive || it.auto_delete || it.name.starts_with("amq."));
        lasting.iter().try_for_each(|it| self.add(Kind::Queue, tenant, it))?;
        for exchange in all_pages(async |query| {
            client.exchanges(query).await.map(|it| (it.exchanges, it.next_page))
        })
        .await?
        {
            if !exchange.built_in {
                self.add(Kind::Exchange, tenant, &exchange)?;
            }
            let bindings = if exchange.bindings > 0 {
                all_bindings(client, &exchange.name).await?
            } else {
                Vec::new()
            };
            for binding in bindings.iter().filter(|it| {
                !it.temporary && !it.queue.as_ref().is_some_and(|it| it.starts_with("amq."))
            }) {
                let info = serde_json::to_value(binding)?;
                self.resources.insert(Id::of_binding(tenant, &info), info);
            }
        }
        Ok(temporary.into_iter().map(|it| it.stream).collect())
    }

    async fn load_tenant(&mut self, client: &Client, tenant: &str) -> Result<()> {
        // Before the queues, or a temporary one that is declared in between would look like a plain stream.
        let list =
            async |query: &_| client.streams(query).await.map(|it| (it.streams, it.next_page));
        let streams = all_pages(list).await?;
        let temporary = self.load_amqp(client, tenant).await?;
        let routers = all_pages(async |query| {
            client.routers(query).await.map(|it| (it.routers, it.next_page))
        })
        .await?;
        routers.iter().try_for_each(|it| self.add(Kind::Router, tenant, it))?;
        let taps =
            all_pages(async |query| client.taps(query).await.map(|it| (it.taps, it.next_page)))
                .await?;
        // A tap that expires is temporary, so it is not a definition.
        taps.iter()
            .filter(|it| it.expires_at.is_none())
            .try_for_each(|it| self.add(Kind::Tap, tenant, it))?;
        let detours = all_pages(async |query| {
            client.detours(query).await.map(|it| (it.detours, it.next_page))
        })
        .await?;
        detours.iter().try_for_each(|it| self.add(Kind::Detour, tenant, it))?;
        let proxies = all_pages(async |query| {
            client.proxies(query).await.map(|it| (it.proxies, it.next_page))
        })
        .await?;
        proxies.iter().try_for_each(|it| self.add(Kind::Proxy, tenant, it))?;
        let probes =
            all_pages(async |query| client.probes(query).await.map(|it| (it.probes, it.next_page)))
                .await?;
        probes.iter().try_for_each(|it| self.add(Kind::Probe, tenant, it))?;
        let list =
            async |query: &_| client.schedules(query).await.map(|it| (it.schedules, it.next_page));
        all_pages(list).await?.iter().try_for_each(|it| self.add(Kind::Schedule, tenant, it))?;
        let bridges = all_pages(async |query| {
            client.bridges(query).await.map(|it| (it.bridges, it.next_page))
        })
        .await?;
        bridges.iter().try_for_each(|it| self.add(Kind::Bridge, tenant, it))?;
        // Such a subscription comes and goes with its bridge.
        let is_of_bridge = |it: &SubscriptionInfo| {
            bridges.iter().any(|bridge| {
                (bridge.from_stream.as_ref(), bridge.subscription.as_ref())
                    == (Some(&it.stream), Some(&it.name))
            })
        };
        for stream in streams.into_iter().filter(|it| !temporary.contains(&it.name)) {
            let groups = all_pages(async |query| {
                client.groups(&stream.name, query).await.map(|it| (it.groups, it.next_page))
            })
            .await;
            // Skip a stream that has gone since, or that the caller may only publish to and so can't manage.
            let code =
                groups.as_ref().err().and_then(|it| it.downcast_ref::<mq_client::Error>()?.code());
            if matches!(code, Some(ErrorCode::Forbidden | ErrorCode::StreamNotFound)) {
                continue;
            }
            // A replica and its consumers are defined by their source.
            if stream.replica_of.is_some() {
                continue;
            }
            self.add(Kind::Stream, tenant, &stream)?;
            groups?.iter().try_for_each(|it| self.add(Kind::Group, tenant, it))?;
            let list = async |query: &_| {
                client
                    .subscriptions(&stream.name, query)
                    .await
                    .map(|it| (it.subscriptions, it.next_page))
            };
            all_pages(list)
                .await?
                .iter()
                .filter(|it| !is_of_bridge(it))
                .try_for_each(|it| self.add(Kind::Subscription, tenant, it))?;
        }
        Ok(())
    }

    /// The records that go when `id` is deleted.
    pub(super) fn removed_with(&self, id: &Id) -> Vec<Removal> {
        let Some(info) = self.resources.get(id) else { return Vec::new() };
        let count = |info: &Value, field: &str| info[field].as_u64().unwrap_or(0);
        let subscriptions = self.resources.iter().filter(|(it, info)| {
            it.kind == Kind::Subscription && (*it == id || it.source(info).as_ref() == Some(id))
        });
        let dead_letters = subscriptions.map(|(_, info)| count(info, "dead_letters")).sum();
        // Such a stream keeps a record only while a consumer needs it. A tap holds none.
        let holds_records = id.kind != Kind::Tap
            && id
                .source(info)
                .and_then(|stream| self.resources.get(&stream))
                .is_some_and(|stream| stream["cleanup"] == "acked");
        let backlog = ["lag", "ready", "in_flight", "delayed"].map(|field| count(info, field));
        let removals = [
            Removal::of(
                count(info, "ready") + count(info, "delayed") + count(info, "in_flight"),
                "message",
                |it| it,
            )
            .filter(|_| id.kind == Kind::Queue),
            Removal::of(count(info, "records"), "record", |it| it)
                .filter(|_| id.kind == Kind::Stream),
            Removal::of(dead_letters, "dead letter", |it| it),
            Removal::of(backlog.iter().sum(), "record", |it| {
                format!("up to {it} that wait for it")
            })
            .filter(|_| holds_records),
        ];
        removals.into_iter().flatten().collect()
    }

    fn add(&mut self, kind: Kind, tenant: &str, info: &impl Serialize) -> Result<()> {
        let mut info = serde_json::to_value(info)?;
        // The rest of a push is settings, which are exported as they are.
        info.get_mut("push").and_then(Value::as_object_mut).map(|it| it.remove("obstacle"));
        let text = |field| info[field].as_str().map(str::to_owned);
        let id = Id {
            kind,
            tenant: tenant.to_owned(),
            stream: text("stream").filter(|_| kind.is_in_stream()),
            name: text("name").unwrap_or_default(),
        };
        self.resources.insert(id, info);
        Ok(())
    }
}

pub(super) fn typed<T: DeserializeOwned>(settings: &Value) -> Result<T> {
    Ok(serde_json::from_str(&settings.to_string())?)
}

/// With the exchange that it leads from.
fn to_binding(info: &Value) -> Result<(&str, ExchangeBinding)> {
    let fields = Kind::Binding.settings().iter().map(|it| (*it, info[it].clone()));
    Ok((info["source"].as_str().unwrap_or_default(), typed(&fields.collect())?))
}

pub(super) async fn put(client: &Client, id: &Id, settings: &Value, exists: bool) -> Result<()> {
    let (name, stream) = (&id.name, id.stream.as_deref().unwrap_or_default());
    let tenant = client.in_tenant(&id.tenant)?;
    match id.kind {
        Kind::Tenant => drop(client.put_tenant(name, &typed(settings)?).await?),
        Kind::Principal => drop(tenant.put_principal(name, &typed(settings)?).await?),
        Kind::Stream if exists => drop(tenant.update_stream(name, &typed(settings)?).await?),
        Kind::Stream => drop(tenant.create_stream(name, &typed(settings)?).await?),
        Kind::Group => drop(tenant.group(stream, name).put(&typed(settings)?).await?),
        Kind::Subscription => {
            let info = tenant.subscription(stream, name).put(&typed(settings)?).await?;
            if info.push.is_some_and(|it| it.secret.is_some()) {
                eprintln!(
                    "warning: {stream}/{name} signs with a random secret; give it yours with `mq cli subscription update {stream} {name} --push-secret-file FILE`"
                );
            }
        }
        Kind::Queue => drop(tenant.declare_queue(name, &typed(settings)?).await?),
        Kind::Exchange => drop(tenant.declare_exchange(name, &typed(settings)?).await?),
        Kind::Binding => {
            let (source, binding) = to_binding(settings)?;
            tenant.bind(source, &binding).await?
        }
        Kind::Router => drop(tenant.put_router(name, &typed(settings)?).await?),
        Kind::Tap => drop(tenant.put_tap(name, &typed(settings)?).await?),
        Kind::Detour => drop(tenant.put_detour(name, &typed(settings)?).await?),
        Kind::Proxy => drop(tenant.put_proxy(name, &typed(settings)?).await?),
        Kind::Schedule => drop(tenant.put_schedule(name, &typed(settings)?).await?),
        Kind::Bridge => {
            let info = tenant.put_bridge(name, &typed(settings)?).await?;
            if !exists && info.username.is_some() {
                eprintln!(
                    "warning: bridge {name} has no password; give it one with `mq cli bridge update {name} --password-file FILE`"
                );
            }
        }
        Kind::Probe => drop(tenant.put_probe(name, &typed(settings)?).await?),
    }
    Ok(())
}

pub(super) async fn delete(client: &Client, id: &Id, info: &Value) -> Result<()> {
    let (name, stream) = (&id.name, id.stream.as_deref().unwrap_or_default());
    let tenant = client.in_tenant(&id.tenant)?;
    let outcome = match id.kind {
        Kind::Tenant => client.delete_tenant(name).await,
        Kind::Principal => tenant.delete_principal(name).await,
        Kind::Stream => tenant.delete_stream(name).await,
        Kind::Group => tenant.group(stream, name).delete().await,
        Kind::Subscription => tenant.subscription(stream, name).delete().await,
        Kind::Router => tenant.delete_router(name).await,
        Kind::Tap => tenant.delete_tap(name).await,
        Kind::Detour => tenant.delete_detour(name).await,
        Kind::Proxy => tenant.delete_proxy(name).await,
        Kind::Schedule => tenant.delete_schedule(name).await,
        Kind::Bridge => tenant.delete_bridge(name).await,
        Kind::Probe => tenant.delete_probe(name).await,
        Kind::Queue => tenant.delete_queue(name).await,
        Kind::Exchange => tenant.delete_exchange(name).await,
        Kind::Binding => {
            let (source, binding) = to_binding(info)?;
            tenant.unbind(source, &binding).await
        }
    };
    // A queue goes with its stream, and an auto-delete exchange with its last binding.
    let is_gone = |error: &mq_client::Error| {
        matches!(id.kind, Kind::Queue | Kind::Exchange | Kind::Binding)
            && matches!(error.code(), Some(ErrorCode::StreamNotFound | ErrorCode::ExchangeNotFound))
    };
    Ok(outcome.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })?)
}
