// A tail that samples. It asks for the newest few records twice a second, so no stream is too fast for it.

import type { JSX } from "preact";
import { useRef, useState } from "preact/hooks";
import { get, useLoad, v1 } from "../api";
import { count } from "../format";
import type { Message, Stream } from "../types";
import { Action } from "../ui/dialog";
import { Card, Empty, Load } from "../ui/parts";
import { Records } from "../ui/records";

const KEPT_RECORDS = 100;

interface Seen {
  /** Where each partition ended when the tail was opened. */
  starts: number[];
  records: Message[];
  arrived: number;
}

async function follow(name: string, seen: Seen): Promise<Seen> {
  const { offsets } = await get<Stream>(v1(["streams", name]));
  const ends = offsets.map((it) => it.end_offset);
  const arrived = ends.reduce((sum, end, partition) => sum + end - (seen.starts[partition] ?? 0), 0);
  if (arrived === seen.arrived) return seen;
  const query = { stream: name, newest_first: "true", max_records: Math.min(Math.max(arrived, 1), KEPT_RECORDS) };
  const { records } = await get<{ records: Message[] }>(v1(["messages"], query));
  const isNew = (it: Message): boolean =>
    it.offset >= (seen.starts[it.partition] ?? 0) && it.offset < (ends[it.partition] ?? 0);
  // A stream that empties as it is acked no longer has what was shown a moment ago.
  const all = new Map([...seen.records, ...records.filter(isNew)].map((it) => [`${it.partition}:${it.offset}`, it]));
  const newest = [...all.values()].sort(
    (first, second) => second.timestamp.localeCompare(first.timestamp) || second.offset - first.offset,
  );
  return { ...seen, arrived, records: newest.slice(0, KEPT_RECORDS) };
}

export function Tail({ stream }: { stream: Stream }): JSX.Element {
  const [isFrozen, setFrozen] = useState(false);
  const seen = useRef<Seen>({ starts: stream.offsets.map((it) => it.end_offset), records: [], arrived: 0 });
  const loaded = useLoad(stream.name, isFrozen ? 0 : 500, async (name) => {
    if (!isFrozen) seen.current = await follow(name, seen.current);
    return seen.current;
  });
  const note = (
    <span class="note">
      {count(loaded.data?.arrived)} arrived. {count(loaded.data?.records.length)} of the newest are shown.
    </span>
  );
  return (
    <Card
      title="Live"
      actions={
        <>
          {note}
          <Action onClick={() => setFrozen(!isFrozen)}>{isFrozen ? "Follow" : "Freeze"}</Action>
        </>
      }
    >
      <Load from={loaded}>
        {({ records }) => (
          <Records
            records={records}
            empty={
              <Empty command={`mq cli publish ${stream.name} hello`}>
                {loaded.data?.arrived ? "They were test messages, or are gone already." : "Waiting for records."}
              </Empty>
            }
          />
        )}
      </Load>
    </Card>
  );
}
