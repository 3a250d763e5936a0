//! The settings of the archive.

use std::path::PathBuf;

use mq_actors::{AccessKey, ArchiveOptions};
use serde::Deserialize;

use super::expand_home;
use mq_gateway::{FileError, text};

use crate::ServeError;

pub(super) struct ArchiveArgs {
    pub place: Option<String>,
    pub endpoint: Option<reqwest::Url>,
    pub region: Option<String>,
    pub credentials_file: Option<PathBuf>,
    pub uses_role: bool,
}

#[derive(Deserialize)]
struct CredentialsFile {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|it| !it.is_empty())
}

impl ArchiveArgs {
    pub fn resolve(self) -> Result<Option<ArchiveOptions>, ServeError> {
        let Some(rest) = self.place.as_deref().and_then(|place| place.strip_prefix("s3://")) else {
            if self.endpoint.is_some()
                || self.region.is_some()
                || self.credentials_file.is_some()
                || self.uses_role
            {
                return Err(ServeError::Settings(
                    "the --archive-… settings need --archive s3://BUCKET",
                ));
            }
            return match self
                .place
                .as_deref()
                .map(|place| place.strip_prefix("file://").unwrap_or(place))
            {
                Some(path) if path.is_empty() || path.contains("://") => {
                    Err(ServeError::Settings("--archive is s3://BUCKET/PREFIX, or a directory"))
                }
                path => Ok(path.map(|path| ArchiveOptions::Directory(expand_home(path.into())))),
            };
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty()
            || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        {
            return Err(ServeError::Settings(
                "--archive needs a bucket's name, as in s3://BUCKET/PREFIX",
            ));
        }
        Ok(Some(ArchiveOptions::S3 {
            key: self.key()?,
            bucket: bucket.to_owned(),
            prefix: prefix.to_owned(),
            endpoint: self.endpoint.map(|url| url.as_str().trim_end_matches('/').to_owned()),
            region: self.region,
        }))
    }

    /// Without a key the S3 client would ask the cloud's metadata address, so that has to be chosen.
    fn key(&self) -> Result<Option<AccessKey>, ServeError> {
        if let Some(path) = &self.credentials_file {
            // The parser's own message could quote the secret.
            let parse = |bytes| {
                text::parse_toml(bytes).map_err(|_| {
                    "it must be TOML with the strings access_key_id and secret_access_key"
                        .to_owned()
                })
            };
            let file: CredentialsFile = text::read_file(path)
                .map_err(|error| error.to_string())
                .and_then(parse)
                .map_err(|problem| FileError {
                    flag: "--archive-credentials-file",
                    path: path.clone(),
                    problem,
                })?;
            return Ok(Some(AccessKey {
                id: file.access_key_id,
                secret: file.secret_access_key,
                session_token: file.session_token,
            }));
        }
        match variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")) {
            Some((id, secret)) => {
                Ok(Some(AccessKey { id, secret, session_token: variable("AWS_SESSION_TOKEN") }))
            }
            None if self.uses_role => Ok(None),
            None => Err(ServeError::Settings(
                "an S3 archive needs credentials; give --archive-credentials-file, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use the machine's role with --archive-instance-credentials",
            )),
        }
    }
}
