//! A tenant at a glance: its totals, and what is connected to what.

use chrono::{DateTime, Utc};

queries! {
    pub struct OverviewQuery {
        /// List only what is connected to this stream, however indirectly.
        pub stream: Option<String>,
        /// The same for the stream of this name, or else for every stream, consumer and flow that has
        /// this in its name.
        pub search: Option<String>,
    }
}

setters!(OverviewQuery { ; stream: String, search: String });

responses! {
    /// It has what the caller may see. Two of them give rates.
    pub struct Overview {
        pub at: DateTime<Utc>,
        /// These three are of all streams, listed or not.
        pub stream_count: u64,
        /// Records ever stored.
        pub published: u64,
        pub stored_bytes: u64,
        /// Those with a shard that can't be read now. They are in neither `published` nor `stored_bytes`.
        pub unavailable_streams: u64,
        /// Until publishes are refused, at the pace of the last 10 minutes. `null` while the disk is not filling.
        pub seconds_until_full: Option<f64>,
        /// Those that `links` name, those that are paused, and a few of the largest others.
        pub streams: Vec<StreamFigures>,
        /// The first 20 of `/v1/attention`, over all consumers and flows, listed or not.
        pub attention: crate::Attention,
        /// At most 1,000, those that need attention first.
        pub links: Vec<Link>,
        pub unlisted_links: u64,
        /// The ways through AMQP's exchanges, at most 1,000.
        pub exchange_routes: Vec<ExchangeRoute>,
    }

    /// Bindings, an alternate exchange, or a queue's dead-letter exchange.
    pub struct ExchangeRoute {
        /// Each is `exchange:NAME` or `stream:NAME`.
        pub from: String,
        pub to: String,
    }

    pub struct StreamFigures {
        pub name: String,
        /// Records ever stored.
        pub published: u64,
        pub records: u64,
        /// One of its shards can't be read now, so it has no counts.
        pub unavailable: bool,
        pub paused: bool,
        pub replica_of: Option<String>,
    }

    /// A group, a subscription or a flow.
    pub struct Link {
        /// As the control bus takes it.
        pub target: String,
        /// The one that it reads, or that a detour stands before.
        pub stream: String,
        /// Where it leads, as in `stream:orders.eu` or `site:site-b`.
        pub to: Vec<String>,
        /// As the control bus has it, or `failing` or `stalled`. While it is `unavailable` it has no counts.
        pub state: String,
        /// It rises with each record that it is done with. A seek adds nothing.
        pub passed: u64,
        /// The records that are due and that it is not done with. `null` if that is not known.
        pub lag: Option<u64>,
        pub dead_letters: u64,
        /// Why it is held.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub obstacle: Option<String>,
    }
}
