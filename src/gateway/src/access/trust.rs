//! The trust file, which says which client certificate is which principal.

use mq_model::Timestamp;
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use super::identify::PrincipalName;

/// What is read from a certificate.
#[derive(Clone, Debug)]
pub struct Certificate {
    marks: Vec<Mark>,
    pub expires_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Mark {
    Sha256([u8; 32]),
    CommonName(String),
    San(String),
}

impl Certificate {
    pub fn parse(der: &CertificateDer<'_>) -> Option<Self> {
        let (_, parsed) = parse_x509_certificate(der).ok()?;
        let mut marks = vec![Mark::Sha256(Sha256::digest(der).into())];
        let common_names =
            parsed.subject().iter_common_name().filter_map(|name| name.as_str().ok());
        marks.extend(common_names.map(|name| Mark::CommonName(name.to_owned())));
        for name in
            parsed.subject_alternative_name().ok()?.iter().flat_map(|it| &it.value.general_names)
        {
            if let GeneralName::DNSName(text)
            | GeneralName::URI(text)
            | GeneralName::RFC822Name(text) = name
            {
                marks.push(Mark::San((*text).to_owned()));
            }
        }
        Some(Self {
            marks,
            expires_at: Timestamp(parsed.validity().not_after.timestamp().saturating_mul(1000)),
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default, alias = "certificate")]
    certificates: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    principal: String,
    sha256: Option<String>,
    common_name: Option<String>,
    san: Option<String>,
}

#[derive(Debug, Default)]
pub struct Trust(Vec<(Mark, PrincipalName)>);

impl Trust {
    pub fn parse(bytes: Vec<u8>) -> Result<Self, String> {
        let File { certificates } = crate::text::parse_toml(bytes)?;
        let entries = certificates.into_iter().zip(1..);
        let entries = entries.map(|(entry, number)| {
            entry.check().map_err(|flaw| format!("certificate {number}: {flaw}"))
        });
        entries.collect::<Result<_, _>>().map(Self)
    }

    /// By the first entry that matches.
    pub fn principal(&self, certificate: &Certificate) -> Option<&PrincipalName> {
        self.0.iter().find(|(mark, _)| certificate.marks.contains(mark)).map(|(_, name)| name)
    }
}

impl Entry {
    fn check(self) -> Result<(Mark, PrincipalName), String> {
        let mark = match (self.sha256, self.common_name, self.san) {
            (Some(text), None, None) => {
                let mut digest = [0; 32];
                hex::decode_to_slice(text.trim().replace(':', ""), &mut digest)
                    .map_err(|_| "sha256 must be 64 hex digits, with or without colons")?;
                Mark::Sha256(digest)
            }
            (None, Some(name), None) if !name.trim().is_empty() => {
                Mark::CommonName(name.trim().to_owned())
            }
            (None, None, Some(name)) if !name.trim().is_empty() => {
                Mark::San(name.trim().to_owned())
            }
            _ => return Err("give exactly one of common_name, san and sha256".to_owned()),
        };
        Ok((mark, PrincipalName::parse(self.principal.trim()).map_err(|it| it.to_string())?))
    }
}
