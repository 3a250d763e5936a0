//! The flags that say which broker to call, and as whom.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, builder::BoolishValueParser};
use mq_client::{Client, ClientOptions, PRINCIPAL_HEADER, TENANT_HEADER};

use crate::values::{self, text_in};

#[derive(Debug, Args)]
#[command(next_help_heading = "Connection")]
pub struct Target {
    /// The broker's address, or those of several nodes with commas between them
    #[arg(
        long,
        global = true,
        env = "MQ_TARGET",
        value_name = "URL",
        default_value = "http://127.0.0.1:9101"
    )]
    target: String,
    /// An API key; other users can see a flag, so prefer the variable or the file
    #[arg(long, global = true, env = "MQ_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// A file that holds the API key; it beats --api-key
    #[arg(long, global = true, env = "MQ_API_KEY_FILE", value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Trust only these PEM certificates to sign the broker's
    #[arg(long, global = true, env = "MQ_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// For mtls: the client's PEM certificate chain
    #[arg(long, global = true, env = "MQ_CLIENT_CERT", value_name = "FILE")]
    client_cert: Option<PathBuf>,
    /// Its PEM private key, unless that is in the same file
    #[arg(long, global = true, env = "MQ_CLIENT_KEY", value_name = "FILE")]
    client_key: Option<PathBuf>,
    /// For trusted-header, from a trusted address: the principal to name
    #[arg(long, global = true, env = "MQ_AS_PRINCIPAL", value_name = "NAME")]
    as_principal: Option<String>,
    /// The header to name it in
    #[arg(long, global = true, env = "MQ_TRUSTED_HEADER", value_name = "NAME", default_value = PRINCIPAL_HEADER)]
    trusted_header: String,
    /// Send the API key without TLS even beyond loopback
    #[arg(long, global = true, env = "MQ_ALLOW_PLAIN_HTTP", value_parser = BoolishValueParser::new())]
    allow_plain_http: bool,
    /// For an administrator: the tenant to act in
    #[arg(long, global = true, env = "MQ_TENANT", value_name = "NAME")]
    pub tenant: Option<String>,
    /// Why a change is made, for the audit log
    #[arg(long, global = true, value_name = "TEXT")]
    pub reason: Option<String>,
    /// How long publish, tail, consume and work keep trying if the broker goes away
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = values::duration)]
    retry_for: Duration,
}

impl Target {
    fn key(&self) -> Result<Option<String>> {
        let key =
            self.api_key_file.as_deref().map(text_in).transpose()?.or_else(|| self.api_key.clone());
        Ok(key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty()))
    }

    pub fn client(&self) -> Result<Client> {
        let mut options = ClientOptions::default()
            .retry_for(self.retry_for)
            .allow_plain_http(self.allow_plain_http);
        if let Some(key) = self.key()? {
            options = options.api_key(key);
        }
        if let Some(path) = &self.ca_cert {
            options = options.ca_certificates(text_in(path)?);
        }
        ensure!(
            self.client_key.is_none() || self.client_cert.is_some(),
            "--client-key needs --client-cert"
        );
        if let Some(path) = &self.client_cert {
            options = options.client_certificate(
                text_in(path)?,
                text_in(self.client_key.as_ref().unwrap_or(path))?,
            );
        }
        if let Some(principal) = &self.as_principal {
            options = options.trusted_header(&self.trusted_header, principal);
        }
        let mut client = Client::with_options(&self.target, options)?;
        if let Some(tenant) = &self.tenant {
            client = client.in_tenant(tenant)?;
        }
        Ok(match &self.reason {
            Some(reason) => client.with_reason(reason)?,
            None => client,
        })
    }

    /// The headers that identify the caller, for a request that is not made through [`Self::client`].
    pub fn headers(&self) -> Result<Vec<(String, String)>> {
        let headers = [
            ("x-api-key", self.key()?),
            (&self.trusted_header, self.as_principal.clone()),
            (TENANT_HEADER, self.tenant.clone()),
        ];
        Ok(headers
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?)))
            .collect())
    }
}
