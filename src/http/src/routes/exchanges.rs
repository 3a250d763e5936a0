//! AMQP's exchanges and their bindings.

use std::collections::{BTreeMap, BTreeSet};

use axum::{Json, http::StatusCode};
use mq_api::{
    Arguments, ExchangeBinding, ExchangeBindingInfo, ExchangeBindingList, ExchangeInfo,
    ExchangeList, ExchangeRoute, ExchangeSettings, ListQuery, build,
};
use mq_gateway::{
    Caller,
    amqp::{BindTo, NewBinding},
};
use mq_model::{
    Catalog, Name, Refusal,
    amqp::{self, Destination, ExchangeDef, Table, Value},
};

use super::{Answer, is_sought, page_by_position, put_status};
use crate::extract::{ExchangePath, JsonBody, NoQuery, Query};

const LISTED_ROUTES: usize = 1000;

pub fn to_table(arguments: Option<&Arguments>) -> Table {
    arguments.map(Value::table_from_json).unwrap_or_default()
}

pub fn to_def(
    tenant: Name,
    name: &str,
    settings: &ExchangeSettings,
) -> Result<ExchangeDef, Refusal> {
    let kind = settings.exchange_type.as_deref().unwrap_or("direct");
    Ok(ExchangeDef {
        is_durable: settings.durable.unwrap_or(true),
        is_auto_delete: settings.auto_delete.unwrap_or(false),
        is_internal: settings.internal.unwrap_or(false),
        ..ExchangeDef::new(tenant, name, kind, to_table(settings.arguments.as_ref()))?
    })
}

pub fn to_binding<'a>(
    source: &'a str,
    binding: &'a ExchangeBinding,
) -> Result<NewBinding<'a>, Refusal> {
    let to = match (binding.queue.as_deref(), binding.exchange.as_deref()) {
        (Some(queue), None) => BindTo::Queue(queue),
        (None, Some(exchange)) => BindTo::Exchange(exchange),
        _ => {
            return Err(Refusal::Invalid(
                "a binding leads to a queue or to an exchange; give one of them".into(),
            ));
        }
    };
    let key = binding.routing_key.as_deref().unwrap_or_default();
    amqp::check_short("routing_key", key)?;
    Ok(NewBinding { source, to, key, arguments: to_table(binding.arguments.as_ref()) })
}

fn describe(caller: &Caller, def: &ExchangeDef) -> ExchangeInfo {
    build!(ExchangeInfo {
        name: def.name.to_string(),
        exchange_type: def.type_name().to_owned(),
        durable: def.is_durable,
        auto_delete: def.is_auto_delete,
        internal: def.is_internal,
        arguments: Value::table_to_json(&def.arguments),
        built_in: def.is_built_in(),
        bindings: caller
            .gateway
            .broker
            .with_catalog(|it| it.bindings_from(&def.tenant, &def.name).count() as u64),
    })
}

/// For the flow map. With `streams`, only the ways that lead to those, or from them.
pub fn routes(
    catalog: &Catalog,
    caller: &Caller,
    streams: Option<&BTreeSet<Name>>,
) -> Vec<ExchangeRoute> {
    let stream =
        |name: &str| caller.may_see(name).then(|| format!("stream:{}", amqp::stream_name(name)));
    let exchange =
        |name: &str| (!name.is_empty() && caller.may_see(name)).then(|| format!("exchange:{name}"));
    let (mut sources, mut open) = (BTreeMap::<_, BTreeSet<_>>::new(), Vec::new());
    let mut add = |from: Option<String>, to: Option<String>| {
        from.zip(to)
            .into_iter()
            .for_each(|(from, to)| _ = sources.entry(to).or_default().insert(from))
    };
    for def in catalog.exchanges(caller.tenant()) {
        add(exchange(&def.name), def.alternate().and_then(exchange));
        for binding in catalog.bindings_from(&def.tenant, &def.name) {
            let to = match &binding.destination {
                Destination::Queue(id) => {
                    catalog.stream_by_id(*id).and_then(|it| stream(it.queue_name()))
                }
                Destination::Exchange(name) => exchange(name),
            };
            add(exchange(&def.name), to);
        }
    }
    for def in catalog.streams(caller.tenant(), None) {
        let Some((settings, to)) =
            def.queue_settings().and_then(|it| Some((it, it.dead_letter_exchange.as_deref()?)))
        else {
            continue;
        };
        let to = if to.is_empty() {
            settings.dead_letter_key.as_deref().and_then(stream)
        } else {
            exchange(to)
        };
        open.extend(to.clone().filter(|_| streams.is_some_and(|it| it.contains(&def.name.name))));
        add(stream(def.queue_name()), to);
    }
    match streams {
        Some(names) => open.extend(names.iter().map(|name| format!("stream:{name}"))),
        None => open.extend(sources.keys().rev().cloned()),
    }
    let mut routes = Vec::new();
    while let Some(to) = open.pop().filter(|_| routes.len() < LISTED_ROUTES) {
        for from in sources.remove(&to).into_iter().flatten().take(LISTED_ROUTES - routes.len()) {
            open.extend(from.starts_with("exchange:").then(|| from.clone()));
            routes.push(build!(ExchangeRoute { from, to: to.clone() }));
        }
    }
    routes
}

/// List the exchanges that the caller has a grant on.
#[utoipa::path(get, path = "/v1/exchanges", tag = "amqp", params(ListQuery),
    responses((status = 200, description = "One page", body = ExchangeList)))]
pub async fn list_exchanges(
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Answer<Json<ExchangeList>> {
    let mut all = caller.gateway.broker.with_catalog(|it| it.exchanges(caller.tenant()));
    all.retain(|it| caller.may_see(&it.name) && is_sought(&query, &it.name));
    let (page, next_page) = page_by_position(&query, all)?;
    Ok(Json(build!(ExchangeList {
        exchanges: page.iter().map(|it| describe(&caller, it)).collect(),
        next_page
    })))
}

/// Describe an exchange.
#[utoipa::path(get, path = "/v1/exchanges/{exchange}", tag = "amqp",
    responses((status = 200, description = "The exchange", body = ExchangeInfo)))]
pub async fn get_exchange(
    caller: Caller,
    ExchangePath(name): ExchangePath,
    _: NoQuery,
) -> Answer<Json<ExchangeInfo>> {
    Ok(Json(describe(&caller, &*caller.exchange(&name)?)))
}

/// Create an exchange, or confirm that it exists as given.
#[utoipa::path(put, path = "/v1/exchanges/{exchange}", tag = "amqp", request_body = ExchangeSettings,
    responses((status = 201, description = "Created", body = ExchangeInfo), (status = 200, description = "It exists", body = ExchangeInfo)))]
pub async fn put_exchange(
    caller: Caller,
    ExchangePath(name): ExchangePath,
    _: NoQuery,
    JsonBody(settings): JsonBody<ExchangeSettings>,
) -> Answer<(StatusCode, Json<ExchangeInfo>)> {
    let is_new =
        caller.declare_exchange(to_def(caller.tenant().clone(), &name, &settings)?).await?;
    Ok((put_status(is_new), Json(describe(&caller, &*caller.exchange(&name)?))))
}

/// Delete an exchange with its bindings. The messages that it has routed stay.
#[utoipa::path(delete, path = "/v1/exchanges/{exchange}", tag = "amqp", responses((status = 204, description = "Deleted")))]
pub async fn delete_exchange(
    caller: Caller,
    ExchangePath(name): ExchangePath,
    _: NoQuery,
) -> Answer<StatusCode> {
    caller.delete_exchange(&name, false).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the bindings from an exchange to what the caller has a grant on.
#[utoipa::path(get, path = "/v1/exchanges/{exchange}/bindings", tag = "amqp", params(ListQuery),
    responses((status = 200, description = "One page", body = ExchangeBindingList)))]
pub async fn list_exchange_bindings(
    caller: Caller,
    ExchangePath(name): ExchangePath,
    Query(query): Query<ListQuery>,
) -> Answer<Json<ExchangeBindingList>> {
    let source = caller.exchange(&name)?;
    let mut all = caller.gateway.broker.with_catalog(|catalog| {
        Vec::from_iter(catalog.bindings_from(&source.tenant, &source.name).map(|it| {
            match it.destination {
                Destination::Queue(id) => (it.clone(), catalog.stream_by_id(id).cloned()),
                Destination::Exchange(_) => (it.clone(), None),
            }
        }))
    });
    all.retain(|(binding, stream)| {
        let to = match &binding.destination {
            Destination::Exchange(name) => name,
            Destination::Queue(_) => stream.as_ref().map_or("", |it| it.queue_name()),
        };
        caller.may_see(to) && is_sought(&query, to)
    });
    let (page, next_page) = page_by_position(&query, all)?;
    let bindings = page.into_iter().map(|(binding, stream)| {
        build!(ExchangeBindingInfo {
            source: name.clone(),
            queue: stream.as_ref().map(|it| it.queue_name().to_owned()),
            exchange: if let Destination::Exchange(name) = &binding.destination {
                Some(name.to_string())
            } else {
                None
            },
            routing_key: binding.key.to_string(),
            arguments: Value::table_to_json(&binding.arguments),
            temporary: stream.is_some_and(|it| it.is_temporary()),
        })
    });
    Ok(Json(build!(ExchangeBindingList { bindings: bindings.collect(), next_page })))
}

/// Bind a queue, a stream or another exchange to an exchange.
///
/// The caller needs `consume` on the exchange and both `manage` and `publish` on what is bound.
#[utoipa::path(post, path = "/v1/exchanges/{exchange}/bind", tag = "amqp", request_body = ExchangeBinding,
    responses((status = 204, description = "It is bound")))]
pub async fn bind(
    caller: Caller,
    ExchangePath(name): ExchangePath,
    _: NoQuery,
    JsonBody(binding): JsonBody<ExchangeBinding>,
) -> Answer<StatusCode> {
    caller.set_binding(to_binding(&name, &binding)?, true, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove the binding that has exactly these fields.
#[utoipa::path(post, path = "/v1/exchanges/{exchange}/unbind", tag = "amqp", request_body = ExchangeBinding,
    responses((status = 204, description = "Removed")))]
pub async fn unbind(
    caller: Caller,
    ExchangePath(name): ExchangePath,
    _: NoQuery,
    JsonBody(binding): JsonBody<ExchangeBinding>,
) -> Answer<StatusCode> {
    match caller.set_binding(to_binding(&name, &binding)?, false, None).await? {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(crate::error::ApiError::new(
            mq_api::ErrorCode::BindingNotFound,
            "the exchange has no such binding; list its bindings",
        )),
    }
}
