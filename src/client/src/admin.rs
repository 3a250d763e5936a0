//! One call for each route about tenants, principals, keys, the audit log and diagnostics.

use bytes::BytesMut;
use futures_util::{StreamExt, stream};
use mq_api::{
    AuditPage, AuditQuery, DiagnosticsQuery, ErrorBody, Identity, KeyInfo, KeyList, KeyRequest,
    ListQuery, PrincipalInfo, PrincipalList, PrincipalSettings, TenantInfo, TenantList,
    TenantSettings,
};
use reqwest::Method;

use crate::{Client, Error, events::event_stream};

event_stream! {
    /// Audit events, each the very line of JSON that its hash was taken of.
    AuditExport of String
}

impl Client {
    pub async fn whoami(&self) -> Result<Identity, Error> {
        self.transport.call(Method::GET, &["v1", "whoami"]).answer().await
    }

    /// Creates a tenant, or replaces its quotas.
    pub async fn put_tenant(
        &self,
        tenant: &str,
        settings: &TenantSettings,
    ) -> Result<TenantInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "tenants", tenant]).json(settings).answer().await
    }

    pub async fn tenant(&self, tenant: &str) -> Result<TenantInfo, Error> {
        self.transport.call(Method::GET, &["v1", "tenants", tenant]).answer().await
    }

    pub async fn tenants(&self, query: &ListQuery) -> Result<TenantList, Error> {
        self.transport.call(Method::GET, &["v1", "tenants"]).query(query).answer().await
    }

    /// It must have no streams, routers or principals.
    pub async fn delete_tenant(&self, tenant: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "tenants", tenant]).send().await.map(drop)
    }

    /// Creates a principal, or replaces the given fields and keeps its keys.
    pub async fn put_principal(
        &self,
        principal: &str,
        settings: &PrincipalSettings,
    ) -> Result<PrincipalInfo, Error> {
        self.transport
            .call(Method::PUT, &["v1", "principals", principal])
            .json(settings)
            .answer()
            .await
    }

    pub async fn principal(&self, principal: &str) -> Result<PrincipalInfo, Error> {
        self.transport.call(Method::GET, &["v1", "principals", principal]).answer().await
    }

    pub async fn principals(&self, query: &ListQuery) -> Result<PrincipalList, Error> {
        self.transport.call(Method::GET, &["v1", "principals"]).query(query).answer().await
    }

    pub async fn delete_principal(&self, principal: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "principals", principal]).send().await.map(drop)
    }

    /// Creates an API key. Only this response contains the `key` itself.
    pub async fn create_key(
        &self,
        principal: &str,
        request: &KeyRequest,
    ) -> Result<KeyInfo, Error> {
        self.transport
            .call(Method::POST, &["v1", "principals", principal, "keys"])
            .json(request)
            .answer()
            .await
    }

    pub async fn keys(&self, principal: &str) -> Result<KeyList, Error> {
        self.transport.call(Method::GET, &["v1", "principals", principal, "keys"]).answer().await
    }

    pub async fn revoke_key(&self, principal: &str, key_id: &str) -> Result<(), Error> {
        self.transport
            .call(Method::DELETE, &["v1", "principals", principal, "keys", key_id])
            .send()
            .await
            .map(drop)
    }

    pub async fn audit_events(&self, query: &AuditQuery) -> Result<AuditPage, Error> {
        self.transport.call(Method::GET, &["v1", "audit", "events"]).query(query).answer().await
    }

    /// A bundle for whoever helps with the broker. It holds no payload and no secret.
    pub async fn diagnostics(&self, query: &DiagnosticsQuery) -> Result<serde_json::Value, Error> {
        self.transport.call(Method::GET, &["v1", "diagnostics"]).query(query).answer().await
    }

    pub async fn export_audit(&self, query: &AuditQuery) -> Result<AuditExport, Error> {
        let response = self
            .transport
            .call(Method::GET, &["v1", "audit", "export"])
            .query(query)
            .endless()
            .send()
            .await?;
        let lines = stream::try_unfold(
            (self.clone(), response, BytesMut::new()),
            |(client, mut response, mut unread)| async {
                loop {
                    if let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                        let line =
                            String::from_utf8_lossy(&unread.split_to(end + 1)[..end]).into_owned();
                        return match line
                            .starts_with("{\"error\"")
                            .then(|| serde_json::from_str::<ErrorBody>(&line))
                        {
                            Some(Ok(body)) => Err(body.error.into()),
                            _ => Ok(Some((line, (client, response, unread)))),
                        };
                    }
                    match response.chunk().await.map_err(|error| client.transport.failed(&error))? {
                        Some(chunk) => unread.extend_from_slice(&chunk),
                        None => return Ok(None),
                    }
                }
            },
        );
        Ok(AuditExport(lines.fuse().boxed()))
    }
}
