//! Brokers that ask for credentials, and the making of those.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::{Api, Broker};

pub const ADMIN_KEY: &str = "the-key-of-the-first-administrator";

#[derive(Debug)]
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// Both are PEM.
#[derive(Clone, Debug)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

fn params(common_name: &str, san: &[&str]) -> CertificateParams {
    let mut params =
        CertificateParams::new(san.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = params(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, common_name: &str, san: &[&str]) -> Issued {
        let key = KeyPair::generate().unwrap();
        Issued {
            certificate: params(common_name, san).signed_by(&key, &self.0).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }
}

impl Broker {
    /// Starts one in auth mode `api-key`, whose calls are the administrator's.
    pub fn with_keys(args: &[&str]) -> Self {
        let mut broker = Self::guarded("api-key", args);
        broker.launch();
        broker
    }

    /// One in `auth_mode` that has not been launched yet.
    pub fn guarded(auth_mode: &str, args: &[&str]) -> Self {
        let mut broker = Self::stopped(&[&["--auth-mode", auth_mode], args].concat());
        broker.give_file("admin-key-file", format!("{ADMIN_KEY}\n"));
        broker.api = broker.with_key(ADMIN_KEY);
        broker
    }

    /// Writes the file of a flag, under the flag's name.
    pub fn give_file(&mut self, flag: &str, content: impl AsRef<[u8]>) {
        let arg = format!("--{flag}={}", self.write(flag, content));
        self.args.extend((!self.args.contains(&arg)).then_some(arg));
    }

    /// Gives it a certificate from `authority`, or a new one.
    pub fn use_tls(&mut self, authority: &Authority) {
        let issued = authority.issue("broker", &[&self.address.ip().to_string()]);
        self.give_file("tls-cert", issued.certificate);
        self.give_file("tls-key", issued.key);
        (self.api.url, self.api.tls.0) =
            (format!("https://{}", self.address), Some(authority.pem()));
        self.api = self.afresh();
    }
}

impl Api {
    pub fn with_certificate(&self, issued: &Issued) -> Self {
        let mut api = self.anonymous();
        api.tls.1 = Some(format!("{}{}", issued.certificate, issued.key));
        api.afresh()
    }

    /// Creates or changes a principal and its tenant. A grant is written `action:streams`.
    #[track_caller]
    pub fn grant(&self, tenant: &str, name: &str, grants: &[&str]) {
        let grants = grants.iter().map(|grant| grant.split_once(':').unwrap());
        let grants: Vec<_> =
            grants.map(|(action, streams)| json!({"action": action, "streams": streams})).collect();
        assert!(self.call("PUT", &format!("/v1/tenants/{tenant}"), "").status < 300);
        let answer = self.call(
            "PUT",
            &format!("/v1/principals/{name}"),
            json!({"tenant": tenant, "grants": grants}),
        );
        assert!(answer.status < 300, "{}", answer.text);
    }

    /// Gives the key and its id.
    #[track_caller]
    pub fn new_key(&self, principal: &str, request: Value) -> [String; 2] {
        let made = self.post(&format!("/v1/principals/{principal}/keys"), request).is(201);
        ["key", "key_id"].map(|field| made[field].as_str().unwrap().to_owned())
    }

    /// As [`Self::grant`], and gives the calls of that principal.
    #[track_caller]
    pub fn principal(&self, tenant: &str, name: &str, grants: &[&str]) -> Self {
        self.grant(tenant, name, grants);
        self.with_key(&self.new_key(name, json!({}))[0])
    }

    /// `holder` is such as `tenants/a`.
    #[track_caller]
    pub fn set_quotas(&self, holder: &str, quotas: Value) {
        self.call("PUT", &format!("/v1/{holder}"), json!({"quotas": quotas})).is(200);
    }

    /// All audit events that `query` selects.
    #[track_caller]
    pub fn audit(&self, query: &str) -> Vec<Value> {
        let export = self.get(&format!("/v1/audit/export?{query}"));
        assert_eq!(
            (export.status, export.headers["content-type"].to_str().unwrap()),
            (200, "application/x-ndjson")
        );
        let events = export.text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        // How the nodes found each other is no part of a test that also runs on one.
        let is_founding = |it: &Value| {
            it["principal"] == "mq.system" && it["action"].as_str().unwrap().starts_with("cluster.")
        };
        let is_in_company = std::env::var_os("MQ_TEST_NODES").is_some();
        events.filter(|it| !(is_in_company && is_founding(it))).collect()
    }
}
