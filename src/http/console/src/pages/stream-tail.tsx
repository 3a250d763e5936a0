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
const PARTITIONS_A_TURN = 8;

interface Seen {
  ends: number[];
  records: Message[];
  arrived: number;
}

async function follow(name: string, seen: Seen): Promise<Seen> {
  const { offsets } = await get<Stream>(v1(["streams", name]));
  const grown = offsets
    .map((it) => ({ ...it, fresh: it.end_offset - (seen.ends[it.partition] ?? it.end_offset) }))
    .filter((it) => it.fresh > 0);
  const chosen = [...grown].sort(() => Math.random() - 0.5).slice(0, PARTITIONS_A_TURN);
  const pages = await Promise.all(
    chosen.map(async ({ partition, end_offset, fresh }) => {
      const max_records = Math.min(fresh, Math.ceil(KEPT_RECORDS / 2 / chosen.length));
      const page = await get<{ records: Message[] }>(
        v1(["streams", name, "records"], { partition, start_offset: end_offset - max_records, max_records }),
      );
      return page.records.filter((it) => it.offset < end_offset);
    }),
  );
  const newest = pages
    .flat()
    .sort((first, second) => second.timestamp.localeCompare(first.timestamp) || second.offset - first.offset);
  return {
    ends: offsets.map((it) => it.end_offset),
    records: [...newest, ...seen.records].slice(0, KEPT_RECORDS),
    arrived: grown.reduce((sum, it) => sum + it.fresh, seen.arrived),
  };
}

export function Tail({ stream }: { stream: Stream }): JSX.Element {
  const [isFrozen, setFrozen] = useState(false);
  const seen = useRef<Seen>({ ends: stream.offsets.map((it) => it.end_offset), records: [], arrived: 0 });
  const loaded = useLoad(stream.name, isFrozen ? 0 : 500, async (name) => {
    if (!isFrozen) seen.current = await follow(name, seen.current);
    return seen.current;
  });
  const note = (
    <span class="note">{count(loaded.data?.arrived)} arrived. The newest are shown; a fast stream is sampled.</span>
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
            empty={<Empty command={`mq cli publish ${stream.name} hello`}>Waiting for records.</Empty>}
          />
        )}
      </Load>
    </Card>
  );
}
