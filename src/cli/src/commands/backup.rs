//! `mq cli backup`.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use futures_util::TryStreamExt;
use mq_client::Client;
use mq_server::offline;
use serde_json::json;

use crate::output::{self, Output};

#[derive(Debug, Subcommand)]
pub enum BackupCommand {
    /// Save the whole broker, as it is at one moment, while it goes on serving
    Create {
        /// The file to write [default: mq-backup-TIME.tar]
        #[arg(value_name = "FILE")]
        path: Option<PathBuf>,
        /// The same
        #[arg(long = "output", short = 'o', value_name = "FILE", conflicts_with = "path")]
        file: Option<PathBuf>,
    },
    /// Check a backup against its checksums; it needs no broker
    Verify {
        /// The backup
        file: PathBuf,
    },
}

impl BackupCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let (path, files) = match self {
            Self::Verify { file } => offline::check_backup(&file).map(|files| (file, files))?,
            Self::Create { path, file } => {
                let name = chrono::Utc::now().format("mq-backup-%Y%m%dT%H%M%SZ.tar").to_string();
                let path = path.or(file).map_or(PathBuf::from(&name), |path| {
                    if path.is_dir() { path.join(&name) } else { path }
                });
                ensure!(
                    !path.exists(),
                    "{path:?} exists, and a backup replaces nothing; choose another name"
                );
                let draft = path.with_added_extension("partial");
                let outcome = tokio::select! {
                    outcome = download(client, &draft, &path) => outcome,
                    () = crate::interruption()? => Err(anyhow::anyhow!("interrupted")),
                };
                (path, outcome.inspect_err(|_| drop(fs::remove_file(draft)))?)
            }
        };
        let bytes = fs::metadata(&path)?.len();
        output.show(
            &json!({"file": path.to_string_lossy(), "bytes": bytes, "files": files}),
            |_| {
                format!(
                    "{path:?} is a whole backup of {}. Restore it with `mq storage restore`.",
                    output::size(bytes)
                )
            },
        )
    }
}

/// The file gets its name only once it is synced and verified. Gives how many files it holds.
async fn download(client: &Client, draft: &Path, path: &Path) -> Result<usize> {
    let cannot_write = || format!("cannot write {draft:?}");
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(draft)
        .with_context(cannot_write)?;
    let (mut backup, bar) =
        (client.backup().await?, output::progress(None, "{spinner} {bytes}, {bytes_per_sec}"));
    while let Some(piece) =
        backup.try_next().await.context("the backup was cut short; the broker's log may say why")?
    {
        file.write_all(&piece).with_context(cannot_write)?;
        bar.inc(piece.len() as u64);
    }
    file.sync_all().with_context(cannot_write)?;
    let files = offline::check_backup(draft)?;
    fs::rename(draft, path)?;
    File::open(std::path::absolute(path)?.with_file_name("."))
        .and_then(|directory| directory.sync_all())?;
    Ok(files)
}
