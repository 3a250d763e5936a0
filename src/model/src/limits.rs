//! Every fixed limit on what a client may send or ask for.

pub const KIB: u64 = 1024;
pub const MIB: u64 = 1024 * KIB;
pub const GIB: u64 = 1024 * MIB;

pub const DAY_MS: u64 = 24 * 60 * 60 * 1000;
/// As good as no age limit.
pub const CENTURY_MS: u64 = 36_500 * DAY_MS;

pub const NAME_CHARS: usize = 249;
pub const REQUEST_BYTES: u64 = 32 * MIB;
/// One command with its records. The largest request fits, with all that the broker adds to it.
pub const COMMAND_BYTES: u64 = REQUEST_BYTES + 7 * MIB;
pub const BATCH_RECORDS: usize = 10_000;
pub const DEFAULT_RECORD_BYTES: u64 = MIB;
pub const RECORD_BYTES: u64 = 16 * MIB;
/// A key, or all headers, may be this large, or as large as the stream lets a payload be.
pub const HEADERS_BYTES: u64 = 64 * KIB;
/// For `message_id`, `type`, `correlation_id`, `reply_to`, and producer and consumer ids.
pub const LABEL_BYTES: u64 = KIB;
pub const JSON_DEPTH: usize = 128;
/// In a request other than a publish.
pub const JSON_VALUES: usize = 100_000;
pub const HIGHEST_PRIORITY: u8 = 9;

pub const DEFAULT_PAGE_RECORDS: u32 = 100;
pub const PAGE_RECORDS: u32 = 10_000;
pub const PAGE_BYTES: u64 = 8 * MIB;
pub const WAIT_MS: u64 = 5 * 60 * 1000;

pub const PARTITIONS: u32 = 1024;
pub const MIN_SEGMENT_BYTES: u64 = KIB;
pub const SEGMENT_BYTES: u64 = GIB;

pub const GROUPS_PER_STREAM: usize = 10_000;
pub const GROUP_MEMBERS: usize = 10_000;
pub const DEFAULT_LEASE_MS: u64 = 30_000;
pub const MIN_LEASE_MS: u64 = 100;
pub const LEASE_MS: u64 = 24 * 60 * 60 * 1000;

pub const SUBSCRIPTIONS_PER_STREAM: usize = 1000;
/// The highest `max_in_flight`.
pub const IN_FLIGHT: u32 = 100_000;
/// The entries of one queue: records in flight, waiting to retry, or holding a key.
pub const UNSETTLED: usize = 200_000;
/// The same in a queue that is ordered by key, where each key that is delayed has an entry too.
pub const UNSETTLED_KEYS: usize = 1_000_000;
/// Beyond [`UNSETTLED`], what the reasons of those entries may add up to.
pub const REASONS_BYTES: u64 = 200 * MIB;
/// The entries up to which a fair queue takes on its backlog, to see the keys in it.
pub const FAIR_LOOK_AHEAD: usize = 500_000;
/// Jobs of one partition that are rescheduled and not yet due.
pub const NEW_TIMES: usize = 100_000;
/// A router's rules, and the streams that they name.
pub const ROUTES: u64 = 1000;

/// Longer than a subscription's default leases and backoffs together.
pub const DEFAULT_DEDUP_WINDOW_MS: u64 = 15 * 60 * 1000;
/// Message ids and producer sequences that one shard keeps in memory, unless configured otherwise.
pub const DEFAULT_DEDUP_ENTRIES: u64 = 250_000;
/// A producer's sequence is remembered at least this long, whatever the stream's dedup window.
pub const PRODUCER_WINDOW_MS: u64 = 10 * 60 * 1000;

pub const GRANTS: u64 = 256;
pub const KEYS_PER_PRINCIPAL: usize = 32;
/// Routers, taps and so on, each in one tenant.
pub const FLOWS_PER_KIND: usize = 1000;
/// Requests of one proxy that wait for their replies.
pub const CONVERSATIONS: usize = 100_000;
/// Records of one partition that operators have in quarantine.
pub const HELD_RECORDS: u64 = 1000;
/// Holds of one partition, discarded ones included, and also its damaged and its aborted ranges.
pub const MARKS: usize = 10_000;
/// Idempotent Kafka producers that one partition knows.
pub const PRODUCERS: usize = 1000;

pub const TRANSACTION_PARTITIONS: usize = 10_000;
/// Kafka's own default for the longest timeout.
pub const TRANSACTION_MS: u64 = 15 * 60 * 1000;
/// One tenant's, in one shard.
pub const TRANSACTIONAL_IDS: usize = 10_000;
/// An id that is not used for so long is forgotten.
pub const TRANSACTIONAL_ID_MS: u64 = 7 * DAY_MS;

/// Erasures that are under way, and also finished ones that are remembered.
pub const ERASURES: usize = 10_000;
/// With the catalog's, their numbers fit in a byte.
pub const DATA_SHARDS: u32 = 255;

/// In one tenant.
pub const EXCHANGES: usize = 100_000;
pub const BINDINGS: usize = 200_000;
/// The arguments of a queue, an exchange or a binding.
pub const ARGUMENTS_BYTES: u64 = 4 * KIB;
