// Records in a list, and one record in full.

import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { plural, size, time } from "../format";
import { indent } from "../json";
import type { Message } from "../types";
import { ask } from "./dialog";
import { Badge, Facts, MessageLink, Name, Table } from "./parts";

const SHOWN_BYTES = 64 * 1024;

const LISTED_CHARS = 200;

function textOf({ payload, payload_json, payload_base64 }: Message): string {
  return payload_base64 !== undefined ? `base64 ${payload_base64}` : (payload_json ?? payload ?? "(tombstone)");
}

function bytesOf({ payload, payload_json, payload_base64 }: Message): Uint8Array {
  if (payload_base64 !== undefined) return Uint8Array.from(atob(payload_base64), (it) => it.charCodeAt(0));
  return new TextEncoder().encode(payload_json ?? payload ?? "");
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
  const json = record.payload_json;
  const [view, setView] = useState(record.payload_base64 !== undefined ? "Hex" : json === undefined ? "Text" : "JSON");
  const [start, isCut] = [bytes.subarray(0, SHOWN_BYTES), bytes.length > SHOWN_BYTES];
  const views: Record<string, () => { text: string; isCut: boolean }> = {
    ...(json !== undefined && { JSON: () => indent(json, SHOWN_BYTES) }),
    Text: () => ({ text: new TextDecoder("utf-8", { ignoreBOM: true }).decode(start), isCut }),
    Hex: () => ({ text: hex(start), isCut }),
  };
  const shown = views[view]?.();
  const labels = {
    "Message id": <MessageLink id={record.message_id} />,
    "Stored (UTC)": time(record.timestamp),
    Key: record.key,
    Type: record.type,
    "Correlation id": record.correlation_id,
    "Reply to": record.reply_to,
  };
  const headers = Object.entries(record.headers ?? {}).map(([name, value]): [string, string] => [
    `Header ${name}`,
    value,
  ]);
  return (
    <>
      <Facts of={[...Object.entries(labels), ...headers]} />
      <div class="actions start">
        {Object.keys(views).map((name) => (
          <button key={name} type="button" aria-pressed={name === view} onClick={() => setView(name)}>
            {name}
          </button>
        ))}
        <span class="note">
          {size(bytes.length)}
          {bytes.length >= 1024 && ` (${plural(bytes.length, "byte")})`}
          {shown?.isCut && ", of which only the start is shown"}
        </span>
      </div>
      <pre>{shown?.text}</pre>
    </>
  );
}

export function Payload({ record }: { record: Message }): JSX.Element {
  const open = (): void =>
    ask({ title: `Record ${record.partition}:${record.offset}`, text: <Detail record={record} /> });
  return (
    <button type="button" class="payload" onClick={open}>
      {textOf(record).slice(0, LISTED_CHARS) || "(empty)"}
      {textOf(record).length > LISTED_CHARS && "…"}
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
        [
          "Offset",
          (it) => (
            <>
              {`${it.partition}:${it.offset}`} {it.quarantined && <Badge state="quarantined" />}
            </>
          ),
          "mono",
        ],
        ["Stored (UTC)", (it) => time(it.timestamp), "mono"],
        ["Message id", (it) => <MessageLink id={it.message_id} />, "clip"],
        ["Type", (it) => it.type ?? "–", "clip"],
        ["Key", (it) => <Name of={it.key ?? "–"} />, "clip"],
        ["Payload", (it) => <Payload record={it} />, "fill"],
      ]}
    />
  );
}
