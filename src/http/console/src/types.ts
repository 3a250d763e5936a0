// The parts of the API's answers that the console reads. `/v1/openapi.json` has them whole.

export interface Identity {
  principal: string;
  tenant: string;
  grants: Grant[];
  broker_admin: boolean;
}
export interface Grant {
  action: string;
  streams: string;
  all_tenants?: boolean;
}
export interface Concern {
  severity: string;
  kind: string;
  target: string;
  message: string;
  since?: string;
}
export type Attention = Page<"concerns", Concern> & { total: number };
export interface Health {
  status: string;
  node_id: string;
  site: string;
  storage: { free_bytes: number; problems: { kind: string; file?: string; message: string }[] };
  actors: { restarts: number; parked: string[] };
  probes: { built_in: string; failing: string[] };
  release: { version: string };
  cluster?: { nodes: number; nodes_up: number; under_replicated_shards: number; leaderless_shards: number };
}
export interface ClusterNode {
  node_id: string;
  state: string;
  url: string;
  address: string;
  rack?: string;
  replicas: number;
  leads: number;
  problem?: string;
}
export interface Shard {
  shard: number;
  state: string;
  leader: string | null;
  term: number;
  elections: number;
  partitions: number;
  replicas: { node_id: string; state: string }[];
}
export interface Cluster {
  cluster_id?: string;
  node_id: string;
  settled: boolean;
  under_replicated_partitions: number;
  leaderless_partitions: number;
  nodes: ClusterNode[];
  shards: Shard[];
}
export interface StreamFigures {
  name: string;
  published: number;
  records: number;
  unavailable: boolean;
  paused: boolean;
  replica_of: string | null;
}
export interface Link {
  target: string;
  stream: string;
  to: string[];
  state: string;
  passed: number;
  lag: number | null;
  dead_letters: number;
  obstacle?: string;
}
export interface Overview {
  at: string;
  stream_count: number;
  published: number;
  stored_bytes: number;
  unavailable_streams: number;
  seconds_until_full: number | null;
  streams: StreamFigures[];
  links: Link[];
  unlisted_links: number;
  exchange_routes: ExchangeRoute[];
}
export interface ExchangeRoute {
  from: string;
  to: string;
}
export interface Exchange {
  name: string;
  type: string;
  arguments: Record<string, unknown>;
  built_in: boolean;
  bindings: number;
}
export interface ExchangeBinding {
  queue: string | null;
  exchange: string | null;
  routing_key: string;
  arguments: Record<string, unknown>;
}
export interface AmqpQueue {
  name: string;
  stream: string;
  type: string;
  arguments: Record<string, unknown>;
  consumers: number;
  ready: number;
  in_flight: number;
}
export interface Stream {
  etag: string;
  name: string;
  paused: boolean;
  partitions: number;
  records: number;
  stored_bytes: number;
  retention: { max_age_ms: number; max_bytes: number };
  when_full: string;
  cleanup: string;
  dedup_window_ms: number;
  max_record_bytes: number;
  protected: boolean;
  replica_of: string | null;
  tiering: { enabled: boolean; max_age_ms: number };
  offsets: { partition: number; first_offset: number; end_offset: number }[];
  holders: { component: string; bytes: number; share: number }[];
}
export interface Erasure {
  id: number | null;
  kind: string;
  state: string;
  started_at: string;
  records: number;
  dead_letters: number;
  streams: { stream: string }[];
  pending: { target: string; reason: string }[];
  unreached: { target: string; reason: string }[];
}
export interface Transaction {
  id: string;
  state: string;
  principal: string;
  started_at: string | null;
  aborted_by?: string;
  streams: { stream: string }[];
}
export interface Message {
  stream?: string;
  partition: number;
  offset: number;
  timestamp: string;
  message_id: string;
  key?: string;
  type?: string;
  correlation_id?: string;
  reply_to?: string;
  headers?: Record<string, string>;
  quarantined?: boolean;
  /** Text, or `null` for a tombstone and beside `payload_json`. */
  payload?: string | null;
  payload_json?: string;
  payload_base64?: string;
}
export interface Place {
  component: string;
  stream: string;
  partition: number;
  offset: number;
}
export interface Step extends Place {
  step: string;
  at: string;
  principal?: string;
  consumer_id?: string;
  attempt?: number;
  reason?: string;
}
export interface Fate extends Place {
  fate: string;
  at: string | null;
  reason: string;
  waiting_for?: string;
  until?: string;
}
export interface History {
  message_id: string;
  steps: Step[];
  records: Fate[];
  fates: Fate[];
}
export interface Tap {
  to_stream: string;
  filter: object;
  sample: number;
  include_payload: boolean;
  expires_at?: string | null;
}
export interface RetentionPlan {
  removed_records: number;
  removed_bytes: number;
  consumers: { component: string; unread_records: number }[];
}
export interface Segment {
  partition: number;
  first_offset: number;
  end_offset: number;
  last_time: string;
  records: number;
  bytes: number;
  checksum: string;
  location: string;
}
export interface Quarantined {
  id: string;
  kind: string;
  offset: number;
  end_offset: number;
  at: string;
  component: string;
  reason: string;
  message_id?: string;
}
export interface Group {
  state: string;
  paused: boolean;
  lag: number;
  lost: number;
  members: { consumer_id: string; partitions: number[]; lease_remaining_ms: number }[];
  partitions: { partition: number; next_offset: number; end_offset: number; lag: number }[];
}
export interface Subscription {
  state: string;
  dead_lettered: number;
  dead_letter_end_offsets: number[];
  retrying: number;
  paused: boolean;
  ready: number;
  in_flight: number;
  delayed: number;
  dead_letters: number;
  acked: number;
  lost: number;
  holds_records: boolean;
  oldest_age_ms: number | null;
  consumers: { consumer_id: string; in_flight: number }[];
  cancelled: number;
  fair_by_key: boolean;
  max_in_flight_per_key: number;
  push?: { url: string; concurrency: number; timeout_ms: number; obstacle: string | null };
}
export interface Job {
  message_id: string;
  state: string;
  partition: number;
  offset: number;
  deliver_at: string | null;
  key: string | null;
  type: string | null;
}
export interface Bridge {
  name: string;
  url: string;
  topics: string[];
  to_stream: string | null;
  from_stream: string | null;
  state: string;
  obstacle: string | null;
  connected: boolean;
  messages: number;
  lag: number;
}
export interface Delivery {
  state: string;
  partition: number;
  offset: number;
  message_id?: string;
  consumer_id?: string;
  attempt: number;
  age_ms: number;
  reason?: string;
}
export interface DeadLetter {
  id: string;
  attempts: number;
  reason: string;
  dead_lettered_at: string;
  record: Message;
}
export interface Component {
  target: string;
  state: string;
  restarts: number;
  mailbox_depth: number;
  depth: number;
  rate?: { records: number; period_ms: number };
}
export interface Schedule {
  name: string;
  stream: string;
  cron: string | null;
  timezone: string | null;
  every_ms: number | null;
  state: string;
  obstacle: string | null;
  last_time: string | null;
  next_times: string[];
}

export interface Probe {
  name: string;
  stream: string;
  expect_stream: string;
  state: string;
  status: string;
  results: { at: string; message_id: string; latency_ms: number | null; last_step?: string }[];
}
export interface Replication {
  workers: {
    name: string;
    stream: string;
    target_site: string;
    state: string;
    lag_records: number | null;
    lag_seconds: number | null;
    last_success_at: string | null;
    last_error: { at: string; message: string } | null;
  }[];
  targets: { stream: string; source_site: string; promoted_at: string | null }[];
}
export interface Tenant {
  etag: string;
  name: string;
  quotas: Record<string, number>;
  usage: Record<string, number>;
}
export interface Key {
  key_id: string;
  key?: string;
  created_at: string;
  expires_at: string | null;
}
export interface Principal {
  etag: string;
  name: string;
  tenant: string;
  grants: Grant[];
  keys: Key[];
}
export interface AuditEvent {
  offset: number;
  at: string;
  principal: string | null;
  tenant: string | null;
  action: string;
  target: string;
  outcome: string;
  code?: string;
  reason?: string;
  log: string;
  route: string;
  address?: string;
  detail?: object;
  requests?: number;
  records?: number;
}
export interface AuditPage {
  events: AuditEvent[];
  next_offset: number;
  end_of_log: boolean;
  end_offset: number;
}
export type Page<Field extends string, Entry> = Record<Field, Entry[]> & { next_page: string | null };
