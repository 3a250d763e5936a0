import { change, get, v1 } from "../api";
import { exactly, parseAmount, parseWhole, plural, size } from "../format";
import type { RetentionPlan, Stream } from "../types";
import { ask, type Question, REASON } from "../ui/dialog";
import { Problem } from "../ui/parts";

export function publish(stream: string): void {
  const optional = (name: string, label: string) => ({ name, label, isOptional: true });
  ask({
    title: `Publish to ${stream}`,
    verb: "Publish",
    fields: [
      { name: "payload", label: "Payload", isLong: true, isOptional: true },
      { name: "format", label: "Format", options: ["Text", "JSON", "Base64"] },
      optional("key", "Key"),
      optional("type", "Type"),
      optional("message_id", "Message id"),
      optional("correlation_id", "Correlation id"),
      { ...optional("headers", "Headers"), hint: "As in region=eu, attempt=1" },
    ],
    run: async ({ payload = "", format, headers = "", ...labels }) => {
      if (format === "JSON") JSON.parse(payload);
      const pairs = headers
        .split(",")
        .filter((it) => it.trim())
        .map((it) => it.trim().split(/=(.*)/s, 2));
      if (pairs.some((it) => it.length < 2)) throw new Error("Give each header as name=value.");
      const rest = JSON.stringify({
        ...Object.fromEntries(Object.entries(labels).filter(([, value]) => value)),
        headers: Object.fromEntries(pairs),
      });
      // JSON goes as it was typed, digit for digit.
      const body = `{"${format === "Base64" ? "payload_base64" : "payload"}":${format === "JSON" ? payload : JSON.stringify(payload)},${rest.slice(1)}`;
      const { partition, offset, message_id } = await change<{ partition: number; offset: number; message_id: string }>(
        "POST",
        v1(["streams", stream, "records"]),
        body,
      );
      return `Stored at ${partition}:${offset} as ${message_id}.`;
    },
  });
}

function review(stream: string, settings: object, plan: RetentionPlan): Question {
  return {
    title: "Review the change",
    verb: "Save",
    isDangerous: plan.removed_records > 0,
    fields: [REASON],
    text: (
      <>
        <p>
          {plan.removed_records
            ? `These limits remove ${plural(plan.removed_records, "record")} (${size(plan.removed_bytes)}) at once.`
            : "These limits remove no record now."}
        </p>
        {plan.consumers.map((it) => (
          <Problem key={it.component}>
            {it.component} loses {plural(it.unread_records, "unread record")}.
          </Problem>
        ))}
      </>
    ),
    run: async ({ reason }) => {
      await change("PATCH", v1(["streams", stream]), settings, reason);
      return `Saved the settings of ${stream}.`;
    },
  };
}

export function editSettings(stream: Stream): void {
  const { name, retention, tiering } = stream;
  ask({
    title: `Settings of ${name}`,
    verb: "Review",
    fields: [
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
    ],
    run: async ({ age = "", bytes = "", when_full, partitions = "", dedup = "", record = "", archive, guard }) => {
      const limits = { max_age_ms: parseAmount(age, "duration"), max_bytes: parseAmount(bytes, "size") };
      const settings = {
        retention: limits,
        when_full,
        partitions: parseWhole(partitions, "Partitions"),
        dedup_window_ms: parseAmount(dedup, "duration"),
        max_record_bytes: parseAmount(record, "size"),
        tiering: archive ? { max_age_ms: parseAmount(archive, "duration") } : { enabled: false },
        protected: guard === "yes",
      };
      return review(name, settings, await get(v1(["streams", name, "retention", "dry-run"], { ...limits, when_full })));
    },
  });
}
