//! Checking and describing bindings, and taking over those of the config file.

use mq_actors::{Activity, Broker, BrokerError, FlowStatus, clock};
use mq_api::{BindingInfo, BindingSettings, WorkerError, WorkerState, build};
use mq_model::{Author, Binding, Credentials, FlowDef, Name, NewFlow, Refusal, Role, Routes, Rule};
use serde_json::json;

use crate::json::to_time;

/// Gives the stream too. `site` is the broker's own.
pub fn to_binding(settings: &BindingSettings, site: &str) -> Result<(Name, Binding), Refusal> {
    let invalid = |message: &str| Err(Refusal::Invalid(message.into()));
    let plain = |url: &reqwest::Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none()
    };
    let Some(url) = reqwest::Url::parse(settings.target_url.trim()).ok().filter(plain) else {
        return invalid(
            "target_url is such as https://mq.example.com:9101, with no user, password or query; a key goes in api_key_file or api_key_env",
        );
    };
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_local =
        host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
    let BindingSettings {
        api_key_file,
        api_key_env,
        ca_cert_file,
        client_cert_file,
        client_key_file,
        ..
    } = settings.clone();
    let it = Credentials {
        api_key_file,
        api_key_env,
        ca_cert_file,
        client_cert_file,
        client_key_file,
        allow_plain_http: settings.allow_plain_http == Some(true),
    };
    let texts = [
        &it.api_key_file,
        &it.api_key_env,
        &it.ca_cert_file,
        &it.client_cert_file,
        &it.client_key_file,
    ];
    texts.into_iter().flatten().chain([&settings.target_url]).try_for_each(|text| {
        Refusal::check_label("a binding's path, variable or url", text.as_bytes())
    })?;
    settings
        .max_bytes_per_second
        .map_or(Ok(()), |rate| Refusal::check_range("max_bytes_per_second", rate, 1..=u64::MAX))?;
    let is_plain = url.scheme() == "http";
    match () {
        () if it.api_key_file.is_some() && it.api_key_env.is_some() => {
            invalid("give api_key_file or api_key_env, not both")
        }
        () if it.client_key_file.is_some() && it.client_cert_file.is_none() => {
            invalid("client_key_file needs client_cert_file")
        }
        () if is_plain && (it.ca_cert_file.is_some() || it.client_cert_file.is_some()) => {
            invalid("certificates are given, so target_url must start with https://")
        }
        () if is_plain && !is_local && !it.allow_plain_http => invalid(
            "records would cross the network unencrypted; use https://, or accept that with allow_plain_http",
        ),
        () => Ok((
            Name::new("stream", &settings.stream)?,
            Binding {
                source_site: Name::new(
                    "source_site",
                    settings.source_site.as_deref().unwrap_or(site),
                )?,
                target_site: Name::new("target_site", &settings.target_site)?,
                target_url: settings.target_url.trim().to_owned(),
                credentials: it,
                max_bytes_per_second: settings.max_bytes_per_second,
                is_from_config: false,
            },
        )),
    }
}

pub async fn describe(broker: &Broker, def: &FlowDef, status: &FlowStatus) -> BindingInfo {
    let Some(binding) = def.binding() else { return BindingInfo::default() };
    let (worker, source) =
        (&status.report.worker, broker.stream(&def.stream(&def.routes.source)).ok());
    let failure =
        worker.last_error.as_ref().filter(|_| worker.failures > 0).map(|(_, error)| error);
    let is_conflict = failure.is_some_and(|error| error.is_conflict());
    // A stream that is made again starts with no lag, although the replica is not its copy.
    let source =
        source.filter(|it| !is_conflict && worker.last_success.is_none_or(|(_, id)| id == it.id));
    let state = match () {
        () if def.control.is_paused => WorkerState::Paused,
        () if is_conflict => WorkerState::Conflict,
        () if status.report.obstacle.is_some() => WorkerState::Retrying,
        () if source.is_none() || worker.last_success.is_none() => WorkerState::Connecting,
        () => WorkerState::Running,
    };
    let mut lag = None;
    if let Some(source) = source.filter(|_| state != WorkerState::Connecting || status.lag > 0) {
        let oldest = broker.flows().oldest_unpassed(def, &source).await.filter(|_| status.lag > 0);
        lag = Some((status.lag, oldest.map_or(0.0, |at| clock::now().ms_since(at) as f64 / 1e3)));
    }
    let given = &binding.credentials;
    let credentials = [
        ("api_key", given.api_key_file.is_some() || given.api_key_env.is_some()),
        ("client_certificate", given.client_cert_file.is_some()),
    ];
    let last_error = worker.last_error.clone().map(|(at, it)| {
        build!(WorkerError { at: to_time(at), code: it.code, message: it.message })
    });
    build!(BindingInfo {
        etag: crate::etag::of(def.version),
        name: def.name.to_string(),
        stream: def.routes.source.to_string(),
        source_site: binding.source_site.to_string(),
        target_site: binding.target_site.to_string(),
        target_url: binding.target_url.clone(),
        credentials: credentials
            .iter()
            .filter(|(_, is_given)| *is_given)
            .map(|(kind, _)| (*kind).to_owned())
            .collect(),
        max_bytes_per_second: binding.max_bytes_per_second,
        from_config: binding.is_from_config,
        state,
        lag_records: lag.unzip().0,
        lag_seconds: lag.unzip().1,
        shipped_records: status.totals.copied,
        lost: status.totals.lost,
        last_success_at: worker.last_success.map(|(at, _)| to_time(at)),
        last_error,
    })
}

/// A binding of the config file, whose source site may be left to the broker's.
#[derive(Clone, Debug)]
pub struct Configured {
    pub tenant: Name,
    pub name: Name,
    pub settings: BindingSettings,
}

/// Makes the bindings that come from the config file those that it has now.
pub async fn adopt_configured(
    broker: &Broker,
    configured: &[Configured],
    site: &str,
) -> Result<(), (Name, BrokerError)> {
    let by = |action, tenant: &Name, name: &Name| Author {
        event: Activity::of_broker(action, Some(tenant), format!("replication:{name}"))
            .to_entry(clock::now(), &json!({"reason": "the config file"})),
        ..Author::default()
    };
    let known: Vec<_> = broker.with_catalog(|catalog| {
        catalog
            .flows()
            .filter(|it| it.binding().is_some_and(|binding| binding.is_from_config))
            .cloned()
            .collect()
    });
    for def in known.iter().filter(|def| {
        configured.iter().all(|it| (&it.tenant, &it.name) != (&def.tenant, &def.name))
    }) {
        broker
            .flows()
            .delete(def, by("binding.delete", &def.tenant, &def.name))
            .await
            .map_err(|error| (def.name.clone(), error))?;
    }
    for Configured { tenant, name, settings } in configured.iter().cloned() {
        let (source, binding) =
            to_binding(&settings, site).map_err(|refusal| (name.clone(), refusal.into()))?;
        let routes = Routes {
            source,
            rules: vec![Rule { filter: Default::default(), to: Vec::new() }],
            unmatched: None,
        };
        let role = Role::Replication(Box::new(Binding { is_from_config: true, ..binding }));
        if !known.iter().any(|it| {
            (&it.tenant, &it.name, &it.routes, &it.role) == (&tenant, &name, &routes, &role)
        }) {
            let by = by("binding.put", &tenant, &name);
            let new = NewFlow {
                tenant,
                name: name.clone(),
                routes,
                role,
                starts_at_latest: false,
                expires_at: None,
                per_second: None,
                maker: mq_model::PrincipalId::BUILT_IN,
            };
            broker.flows().put(new, by).await.map_err(|error| (name, error))?;
        }
    }
    Ok(())
}
