//! `mq cli health`, `attention` and `overview`.

use anyhow::{Result, ensure};
use mq_client::{
    Attention, AttentionQuery, Client, Concern, Health, HealthStatus, Link, OverviewQuery, build,
};

use crate::output::{self, Output};

pub async fn health(client: &Client, output: Output) -> Result<()> {
    let health = client.health().await?;
    output.show(&health, describe)?;
    ensure!(health.status == HealthStatus::Ok, "the broker's status is {}", health.status);
    Ok(())
}

fn describe(health: &Health) -> String {
    let summary = output::fields([
        ("status", health.status.to_string()),
        ("node", format!("{} in site {}", health.node_id, health.site)),
        ("version", health.release.version.clone()),
        (
            "auth mode",
            format!(
                "{}, {} TLS",
                health.security.auth_mode,
                if health.security.tls { "with" } else { "without" }
            ),
        ),
        (
            "storage",
            format!("{}, {} free", health.storage.status, output::size(health.storage.free_bytes)),
        ),
        ("restarts", health.actors.restarts.to_string()),
    ]);
    let storage = health
        .storage
        .problems
        .iter()
        .map(|it| [it.kind.clone(), it.file.clone().unwrap_or_default(), it.message.clone()]);
    let parked = health
        .actors
        .parked
        .iter()
        .map(|it| ["parked".to_owned(), it.clone(), "it kept crashing".to_owned()]);
    let reload = health.security.reload_failed.then(|| {
        ["reload_failed", "", "a certificate, trust or key file is unusable; see the log"]
            .map(str::to_owned)
    });
    let cluster = health.cluster.iter().filter(|it| it.is_degraded()).map(|it| {
        let detail = format!("{} of {} nodes are up, with {} shards leaderless, {} stalled and {} under-replicated; see `mq cli cluster status`", it.nodes_up, it.nodes, it.leaderless_shards, it.stalled_shards, it.under_replicated_shards);
        ["cluster".to_owned(), String::new(), detail]
    });
    let problems: Vec<_> = storage
        .chain(cluster)
        .chain(parked)
        .chain(reload)
        .chain(
            health.probes.failing.iter().map(|it| ["probe".to_owned(), String::new(), it.clone()]),
        )
        .collect();
    match problems.is_empty() {
        true => summary,
        false => {
            format!("{summary}\n\n{}", output::table(["PROBLEM", "WHERE", "DETAIL"], problems))
        }
    }
}

pub async fn attention(client: &Client, output: Output, search: Option<String>) -> Result<()> {
    let concerns = super::all_pages(async |page| {
        let query = build!(AttentionQuery {
            search: search.clone(),
            page: page.page.clone(),
            max_records: page.max_records
        });
        client.attention(&query).await.map(|it| (it.concerns, it.next_page))
    });
    let concerns = concerns.await?;
    output.show(&build!(Attention { total: concerns.len() as u64, concerns }), describe_attention)
}

fn describe_attention(it: &Attention) -> String {
    let row = |it: &Concern| {
        [it.severity.to_string(), it.kind.clone(), it.target.clone(), it.message.clone()]
    };
    let table = output::table(["SEVERITY", "WHAT", "WHERE", "DETAIL"], it.concerns.iter().map(row));
    match it.total - it.concerns.len() as u64 {
        _ if it.total == 0 => "Nothing needs attention.".to_owned(),
        0 => table,
        more => format!("{table}\nAnd {more} more; see `mq cli attention`."),
    }
}

pub async fn overview(client: &Client, output: Output, stream: Option<String>) -> Result<()> {
    output.show(&client.overview(&build!(OverviewQuery { stream })).await?, |it| {
        let row = |link: &Link| {
            [
                link.stream.clone(),
                link.target.clone(),
                link.to.join(" "),
                link.state.clone(),
                output::or_dash(link.lag),
            ]
        };
        let uncounted = match it.unavailable_streams {
            0 => String::new(),
            count => format!(", apart from {count} that can't be read now"),
        };
        let totals = format!(
            "{}, holding {}{uncounted}.",
            output::count(it.stream_count, "stream"),
            output::size(it.stored_bytes)
        );
        let unlisted = match it.unlisted_links {
            0 => String::new(),
            more => format!("\nAnd {more} more; name a stream to see its own."),
        };
        format!(
            "{totals}\n\n{}\n\n{}{unlisted}",
            describe_attention(&it.attention),
            output::table(["STREAM", "READ BY", "TO", "STATE", "LAG"], it.links.iter().map(row))
        )
    })
}
