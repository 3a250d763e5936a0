import type { JSX } from "preact";
import { get, useLoad, v1 } from "../api";
import { plural } from "../format";
import { parsePlace, parseTime } from "../input";
import { refine, route } from "../route";
import type { Message, Page, Stream } from "../types";
import { Card, Empty, Filter, Filters, Load, Pager } from "../ui/parts";
import { Records } from "../ui/records";

const PAGE_RECORDS = 50;

interface Read {
  records: Message[];
  next_offset: number;
  end_of_stream: boolean;
  diagnostics: { first_offset: number; skipped_records: number };
}

/** Of all partitions or of one, as of when it was opened. */
function Newest({ stream }: { stream: Stream }): JSX.Element {
  const { partition, before, page } = route.use().query;
  const query = {
    stream: stream.name,
    partition,
    before_offset: before,
    page,
    newest_first: "true",
    max_records: PAGE_RECORDS,
  };
  const loaded = useLoad<Page<"records", Message>>(v1(["messages"], query), 0, undefined, Math.min(stream.records, 1));
  const where = before || page ? "no older records" : partition ? `no records in partition ${partition}` : "no records";
  return (
    <Load from={loaded}>
      {({ records, next_page }) => (
        <>
          <Records
            records={records}
            empty={
              <Empty command={`mq cli publish ${stream.name} hello`}>
                There are {where}
                {stream.records > 0 && !partition && !page && ", apart from test messages"}.
              </Empty>
            }
          />
          <Pager next={next_page}>The newest come first</Pager>
        </>
      )}
    </Load>
  );
}

function FromOffset({ stream, text }: { stream: Stream; text: string }): JSX.Element {
  const chosen = route.use().query.partition;
  const loaded = useLoad(`${stream.name} ${chosen} ${text}`, 0, async () => {
    const { partition = 0, offset } = parsePlace(text, chosen);
    const query = { partition, start_offset: offset, max_records: PAGE_RECORDS };
    return { partition, offset, ...(await get<Read>(v1(["streams", stream.name, "records"], query))) };
  });
  return (
    <Load from={loaded}>
      {({ partition, offset, records, next_offset, end_of_stream, diagnostics }) => (
        <>
          {records[0] && records[0].offset !== offset && (
            <p class="line note">{`Consumers get no record at ${partition}:${offset}. These follow it.`}</p>
          )}
          <Records
            records={records}
            empty={<Empty>{`Consumers get no records from ${partition}:${offset} on.`}</Empty>}
          />
          <footer class="actions">
            {diagnostics.skipped_records > 0 && (
              <span class="note">
                {plural(diagnostics.skipped_records, "record")} removed, damaged or in quarantine
              </span>
            )}
            <button
              type="button"
              disabled={offset <= diagnostics.first_offset}
              onClick={() => refine({ partition, before: offset, offset: null })}
            >
              Older
            </button>
            <button
              type="button"
              disabled={end_of_stream && (stream.offsets[partition]?.end_offset ?? 0) <= next_offset}
              onClick={() => refine({ partition, offset: next_offset })}
            >
              Newer
            </button>
          </footer>
        </>
      )}
    </Load>
  );
}

export function Browse({ stream }: { stream: Stream }): JSX.Element {
  const { offset } = route.use().query;
  return (
    <Card>
      <Filters submit="Go">
        <Filter
          name="partition"
          label="Partition"
          options={["", ...stream.offsets.map((it) => String(it.partition))]}
        />
        <Filter name="offset" label="From offset, as in 0:5" />
      </Filters>
      {offset ? <FromOffset stream={stream} text={offset} /> : <Newest stream={stream} />}
    </Card>
  );
}

export function Search({ stream }: { stream: Stream }): JSX.Element {
  const { message_id, correlation_id, type, key, from, page } = route.use().query;
  const loaded = useLoad(location.hash, 0, async () => {
    const query = { message_id, correlation_id, type, key, from: from && parseTime(from), page };
    return get<Page<"records", Message>>(
      v1(["messages"], { ...query, stream: stream.name, max_records: PAGE_RECORDS }),
    );
  });
  return (
    <Card>
      <Filters>
        <Filter name="message_id" label="Message id" />
        <Filter name="correlation_id" label="Correlation id" />
        <Filter name="type" label="Type, as in order.*" />
        <Filter name="key" label="Key" />
        <Filter name="from" label="From a time in UTC, or 15m" />
      </Filters>
      <Load from={loaded}>
        {({ records, next_page }) => (
          <>
            <Records records={records} empty={<Empty>No record that the stream has now matches.</Empty>} />
            <Pager next={next_page} />
          </>
        )}
      </Load>
    </Card>
  );
}
