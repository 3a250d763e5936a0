//! The settings that hold for every protocol.

use clap::ValueEnum;
use ipnet::IpNet;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum AuthMode {
    /// No credentials; only programs on this machine can connect
    #[default]
    InsecureLocal,
    /// A key in Authorization: Bearer or X-API-Key
    ApiKey,
    /// A proxy in --trusted-proxies names the principal in a header
    TrustedHeader,
    /// A client certificate that --trust-file maps to a principal
    Mtls,
}

impl AuthMode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InsecureLocal => "insecure-local",
            Self::ApiKey => "api-key",
            Self::TrustedHeader => "trusted-header",
            Self::Mtls => "mtls",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub auth_mode: AuthMode,
    pub trusted_proxies: Vec<IpNet>,
    /// In which a trusted proxy names the principal.
    pub trusted_header: String,
    pub has_admin_port: bool,
    pub audit_traffic: bool,
    pub exports_spans: bool,
}
