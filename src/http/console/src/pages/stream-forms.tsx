import { change, get, toApiError, v1 } from "../api";
import { count, exactly, plural, size } from "../format";
import { parseAmount, parseHeaders, parseWhole } from "../input";
import type { RetentionPlan, Stream } from "../types";
import { ask, type Field, type Question, REASON, type Values } from "../ui/dialog";
import { Problem } from "../ui/parts";

interface Receipt {
  partition: number;
  offset: number;
  message_id: string;
  duplicate: boolean;
  quarantined: boolean;
}

/** The last publish that may have been stored without an answer. Sent again, it is the same producer's batch. */
let unanswered: { request: string; producer: string } | undefined;

async function store(stream: string, record: string): Promise<string> {
  const request = `${stream} ${record}`;
  if (unanswered?.request !== request)
    unanswered = { request, producer: `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}` };
  const body = `{"records":[${record}],"producer":{"id":"${unanswered.producer}","sequence":0}}`;
  const { records } = await change<{ records: [Receipt] }>("POST", v1(["streams", stream, "records", "batch"]), body);
  unanswered = undefined;
  const [{ partition, offset, message_id, duplicate, quarantined }] = records;
  const place = `at ${partition}:${offset} as ${message_id}`;
  if (duplicate) return `Nothing new was stored: the stream had it already, ${place}.`;
  return quarantined ? `A detour put it in quarantine, ${place}.` : `Stored ${place}.`;
}

export function publish(stream: string): void {
  const optional = (name: string, label: string): Field => ({ name, label, isOptional: true });
  ask({
    title: `Publish to ${stream}`,
    verb: "Publish",
    fields: [
      { ...optional("payload", "Payload"), isLong: true, isExact: true },
      { name: "format", label: "Format", options: ["Text", "JSON", "Base64"] },
      optional("key", "Key"),
      optional("type", "Type"),
      optional("message_id", "Message id"),
      optional("correlation_id", "Correlation id"),
      { ...optional("headers", "Headers"), hint: "One to a line, as in region=eu", isLong: true },
    ],
    run: async ({ payload = "", format, headers = "", ...labels }) => {
      try {
        if (format === "JSON") JSON.parse(payload);
      } catch (error) {
        throw new Error(`The payload is not JSON: ${toApiError(error).message}`);
      }
      const rest = JSON.stringify({
        ...Object.fromEntries(Object.entries(labels).filter(([, value]) => value)),
        headers: parseHeaders(headers),
      });
      // JSON goes as it was typed, digit for digit.
      const content =
        format === "Base64"
          ? `"payload_base64":${JSON.stringify(payload.replace(/\s/g, ""))}`
          : `"payload":${format === "JSON" ? payload : JSON.stringify(payload)}`;
      return store(stream, `{${content},${rest.slice(1)}`);
    },
  });
}

function review({ name, etag }: Stream, changed: string[], settings: object, plan?: RetentionPlan): Question {
  const removed = plan?.removed_records ?? 0;
  // A stream goes on filling and ageing while this is read.
  const most = removed + Math.floor(removed / 10);
  return {
    title: "Review the change",
    verb: "Save",
    isDangerous: removed > 0,
    fields: [REASON],
    text: (
      <>
        {changed.map((it) => (
          <p key={it}>{it}</p>
        ))}
        {plan && (
          <p>
            {removed
              ? `These limits remove ${plural(removed, "record")} (${size(plan.removed_bytes)}) at once.`
              : "These limits remove no record now."}{" "}
            If that has become more than {count(most)} by the time you save, nothing is changed.
          </p>
        )}
        {plan?.consumers.map((it) => (
          <Problem key={it.component}>
            {it.component} loses {plural(it.unread_records, "unread record")}.
          </Problem>
        ))}
      </>
    ),
    run: async ({ reason }) => {
      await change("PATCH", v1(["streams", name], { max_removed_records: plan && most }), settings, { reason, etag });
      return `Saved the settings of ${name}.`;
    },
  };
}

function toSettings({ age, bytes, when_full, partitions, dedup, record, archive, guard }: Values) {
  const amount = (text: string | undefined, kind: "size" | "duration"): number | undefined =>
    text === undefined ? undefined : parseAmount(text, kind);
  return {
    retention:
      (age ?? bytes) === undefined
        ? undefined
        : { max_age_ms: amount(age, "duration"), max_bytes: amount(bytes, "size") },
    when_full,
    partitions: partitions === undefined ? undefined : parseWhole(partitions, "Partitions"),
    dedup_window_ms: amount(dedup, "duration"),
    max_record_bytes: amount(record, "size"),
    tiering:
      archive === undefined ? undefined : archive ? { max_age_ms: amount(archive, "duration") } : { enabled: false },
    protected: guard === undefined ? undefined : guard === "yes",
  };
}

export function editSettings(stream: Stream): void {
  const { name, retention, tiering } = stream;
  const fields: Field[] = [
    { name: "age", label: "Age limit", value: exactly(retention.max_age_ms, "duration") },
    { name: "bytes", label: "Size limit", value: exactly(retention.max_bytes, "size"), hint: "For each partition" },
    { name: "when_full", label: "When full", value: stream.when_full, options: ["drop_oldest", "reject"] },
    { name: "partitions", label: "Partitions", value: String(stream.partitions), hint: "It can only grow" },
    { name: "dedup", label: "Dedup window", value: exactly(stream.dedup_window_ms, "duration") },
    { name: "record", label: "Largest payload", value: exactly(stream.max_record_bytes, "size") },
    {
      name: "archive",
      label: "Archive after",
      value: tiering.enabled ? exactly(tiering.max_age_ms, "duration") : "",
      hint: "Never, if left empty",
      isOptional: true,
    },
    {
      name: "guard",
      label: "Protected from purge, erasure and delete",
      value: stream.protected ? "yes" : "no",
      options: ["no", "yes"],
    },
  ];
  ask({
    title: `Settings of ${name}`,
    verb: "Review",
    fields,
    run: async (values) => {
      const changed = fields.filter((it) => values[it.name] !== it.value);
      if (!changed.length) return "Nothing was changed.";
      const settings = toSettings(Object.fromEntries(changed.map((it) => [it.name, values[it.name]])));
      const limits = { ...settings.retention, when_full: settings.when_full };
      const plan =
        settings.retention || settings.when_full
          ? await get<RetentionPlan>(v1(["streams", name, "retention", "dry-run"], limits))
          : undefined;
      const lines = changed.map((it) => `${it.label}: ${it.value || "none"} → ${values[it.name] || "none"}`);
      return review(stream, lines, settings, plan);
    },
  });
}
