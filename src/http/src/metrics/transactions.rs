//! The metrics of a tenant's transactions.

use mq_actors::{Broker, clock};
use mq_model::Name;

use super::Page;

pub async fn add(page: &mut Page, broker: &Broker, tenant: &Name) {
    let Ok((totals, under_way)) = broker.transactions().count(tenant).await else { return };
    let labels = [("tenant", tenant.as_str())];
    for (outcome, count) in [("committed", totals.committed), ("aborted", totals.aborted)] {
        let labels = [labels[0], ("outcome", outcome)];
        page.add("mq_transactions_total", "Transactions that have ended.", &labels, count);
    }
    page.add("mq_transactions_open", "Transactions that are under way.", &labels, under_way.len());
    let age_ms = under_way.into_iter().min().map_or(0, |it| clock::now().ms_since(it));
    let help = "Age of the oldest open transaction. Consumers of its partitions wait for it.";
    page.add("mq_transaction_oldest_seconds", help, &labels, age_ms as f64 / 1000.0);
}
