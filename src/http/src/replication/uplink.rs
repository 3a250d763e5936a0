//! A worker's way to its target, over the SDK.

use std::{
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use futures_util::{FutureExt, future::BoxFuture};
use mq_actors::{Applied, Outgoing, ShipError, Uplink};
use mq_client::{Client, ClientOptions, Error, ShipmentSession};
use mq_gateway::text;
use mq_model::{Binding, Name, limits::MIB};

use super::{
    deletions::answer_from_wire,
    shipment::{to_wire, with_bodies},
};
use crate::error::ApiError;

struct Http {
    client: Client,
    target_site: Name,
    session: tokio::sync::Mutex<ShipmentSession>,
}

fn unusable(message: impl ToString) -> ShipError {
    ShipError::new("credentials_unusable", message)
}

/// The error names the setting, and neither the path nor the content.
fn read(setting: &str, path: &str) -> Result<String, ShipError> {
    File::open(path)
        .and_then(|file| io::read_to_string(text::decode(file.take(MIB))))
        .map_err(|error| unusable(format!("cannot read the binding's {setting}: {error}")))
}

pub fn connect(tenant: &Name, binding: &Binding) -> Result<Arc<dyn Uplink>, ShipError> {
    let given = &binding.credentials;
    let mut options = ClientOptions::default().allow_plain_http(given.allow_plain_http);
    if let Some(path) = &given.api_key_file {
        options = options.api_key(read("api_key_file", path)?);
    }
    if let Some(variable) = &given.api_key_env {
        options = options.api_key(std::env::var(variable).map_err(|_| {
            unusable(
                "the variable that the binding's api_key_env names is not set; start mq with it",
            )
        })?);
    }
    if let Some(path) = &given.ca_cert_file {
        options = options.ca_certificates(read("ca_cert_file", path)?);
    }
    if let Some(path) = &given.client_cert_file {
        options = options.client_certificate(
            read("client_cert_file", path)?,
            read("client_key_file", given.client_key_file.as_ref().unwrap_or(path))?,
        );
    }
    let client = Client::with_options(&binding.target_url, options)
        .and_then(|it| it.in_tenant(tenant.as_str()))
        .map_err(unusable)?;
    Ok(Arc::new(Http {
        client,
        target_site: binding.target_site.clone(),
        session: Default::default(),
    }))
}

impl Uplink for Http {
    fn ship(&self, shipment: Outgoing) -> BoxFuture<'_, Result<Applied, ShipError>> {
        async {
            let (request, bodies) = to_wire(shipment, &self.target_site);
            let in_session = self.session.lock().await.apply(&self.client, &request, &bodies).await;
            let outcome = match in_session {
                Some(outcome) => outcome,
                None => self.client.apply_shipment(&with_bodies(request, &bodies)).await,
            };
            match outcome {
                Ok(applied) => Ok(answer_from_wire(applied)),
                Err(Error::Api { code, message, .. }) => {
                    Err(ShipError::new(code.as_str(), ApiError::new(code, message).0.message))
                }
                Err(error) => Err(ShipError::new("unreachable", error)),
            }
        }
        .boxed()
    }
}
