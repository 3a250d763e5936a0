//! `mq cli diagnostics`.

use std::path::PathBuf;

use anyhow::{Error, Result, ensure};
use clap::Subcommand;
use mq_client::{Client, DiagnosticsQuery, build};
use serde_json::json;

use crate::output::{self, Output};

#[derive(Debug, Subcommand)]
pub enum DiagnosticsCommand {
    /// Write health, settings, metrics, definitions, recent audit events and errors as JSON
    Collect {
        /// A name for the bundle, such as a ticket's
        #[arg(long, value_name = "ID")]
        bundle_id: Option<String>,
        /// The file to write [default: standard output]
        #[arg(long = "output", short = 'o', value_name = "FILE")]
        file: Option<PathBuf>,
        /// Collect from the data directory of a broker that is stopped
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
        /// Also replace the names of tenants, streams and all else that users named
        #[arg(long)]
        anonymize: bool,
        /// Always refused
        #[arg(long)]
        include_payloads: bool,
    },
}

impl DiagnosticsCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let Self::Collect { bundle_id, file, data_dir, anonymize, include_payloads } = self;
        ensure!(
            !include_payloads,
            "--include-payloads is refused: a bundle is made to be sent to others, and payloads are your users' data; \
             read the records that you need with `mq cli read`, which is authorized and audited"
        );
        let query = build!(DiagnosticsQuery { bundle_id, anonymize: Some(anonymize) });
        let bundle = match data_dir {
            Some(directory) => {
                mq_http::collect_offline(&directory, &query).await.map_err(Error::msg)?
            }
            None => client.diagnostics(&query).await?,
        };
        output::to_file(file.as_deref(), &format!("{bundle:#}\n"))?;
        let Some(path) = file.filter(|path| path != "-") else { return Ok(()) };
        let summary = json!({"bundle_id": bundle["bundle_id"], "output": path.to_string_lossy(), "redaction": bundle["redaction"]});
        output.show(&summary, |_| format!("Wrote {path:?}. It holds no payloads and no secrets; its \"redaction\" says what was left out."))
    }
}
