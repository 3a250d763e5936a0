// Records in a list, and one record in full.

import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { size, time } from "../format";
import type { Message } from "../types";
import { ask } from "./dialog";
import { MessageLink, Table } from "./parts";

const SHOWN_BYTES = 64 * 1024;

function textOf({ payload, payload_base64 }: Message): string {
  if (payload_base64 !== undefined) return `base64 ${payload_base64}`;
  return typeof payload === "string" ? payload : payload === null ? "(tombstone)" : JSON.stringify(payload);
}

function bytesOf(record: Message): Uint8Array {
  if (record.payload_base64 !== undefined)
    return Uint8Array.from(atob(record.payload_base64), (it) => it.charCodeAt(0));
  return new TextEncoder().encode(record.payload === null ? "" : textOf(record));
}

function hex(bytes: Uint8Array): string {
  return Array.from({ length: Math.ceil(bytes.length / 16) }, (_, line) => {
    const row = [...bytes.subarray(16 * line, 16 * line + 16)];
    const letters = row.map((byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : ".")).join("");
    return `${(16 * line).toString(16).padStart(6, "0")}  ${row
      .map((byte) => byte.toString(16).padStart(2, "0"))
      .join(" ")
      .padEnd(47)}  ${letters}`;
  }).join("\n");
}

function Detail({ record }: { record: Message }): JSX.Element {
  const bytes = bytesOf(record);
  const [view, setView] = useState(
    record.payload_base64 !== undefined ? "Hex" : typeof record.payload === "string" ? "Text" : "JSON",
  );
  const views: Record<string, () => string> = {
    JSON: () => JSON.stringify(record.payload_base64 ?? record.payload, null, 2).slice(0, SHOWN_BYTES),
    Text: () => new TextDecoder().decode(bytes.subarray(0, SHOWN_BYTES)),
    Hex: () => hex(bytes.subarray(0, SHOWN_BYTES)),
  };
  const labels = {
    "Stored (UTC)": time(record.timestamp),
    Key: record.key,
    Type: record.type,
    "Correlation id": record.correlation_id,
    "Reply to": record.reply_to,
  };
  const headers = Object.entries(record.headers ?? {}).map(([name, value]) => [`Header ${name}`, value]);
  return (
    <>
      <dl class="facts">
        <div>
          <dt>Message id</dt>
          <dd>
            <MessageLink id={record.message_id} />
          </dd>
        </div>
        {[...Object.entries(labels), ...headers]
          .filter(([, value]) => value !== undefined)
          .map(([name, value]) => (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ))}
      </dl>
      <div class="actions start">
        {Object.keys(views).map((name) => (
          <button key={name} type="button" aria-pressed={name === view} onClick={() => setView(name)}>
            {name}
          </button>
        ))}
        <span class="note">
          {size(bytes.length)}
          {bytes.length > SHOWN_BYTES && `, of which the first ${size(SHOWN_BYTES)} are shown`}
        </span>
      </div>
      <pre>{views[view]?.()}</pre>
    </>
  );
}

export function Payload({ record }: { record: Message }): JSX.Element {
  const open = (): void =>
    ask({ title: `Record ${record.partition}:${record.offset}`, text: <Detail record={record} /> });
  return (
    <button type="button" class="payload" onClick={open}>
      {textOf(record).slice(0, 200) || "(empty)"}
    </button>
  );
}

export function Records({ records, empty }: { records: Message[]; empty: JSX.Element }): JSX.Element {
  return (
    <Table
      rows={records}
      id={(it) => `${it.partition}:${it.offset}`}
      empty={empty}
      columns={[
        ["Offset", (it) => `${it.partition}:${it.offset}`, "mono"],
        ["Stored (UTC)", (it) => time(it.timestamp), "mono"],
        ["Message id", (it) => <MessageLink id={it.message_id} />, "clip"],
        ["Type", (it) => it.type ?? "–", "clip"],
        ["Key", (it) => it.key ?? "–", "clip"],
        ["Payload", (it) => <Payload record={it} />, "fill"],
      ]}
    />
  );
}
