import type { JSX } from "preact";
import { get, useLoad, v1 } from "../api";
import { plural } from "../format";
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

/** Without an offset it shows the newest records, as of when it was opened. */
export function Browse({ stream }: { stream: Stream }): JSX.Element {
  const { partition = "0", offset } = route.use().query;
  const loaded = useLoad(`${stream.name} ${partition} ${offset}`, 0, async () => {
    const { first_offset = 0, end_offset = 0 } =
      (await get<Stream>(v1(["streams", stream.name]))).offsets[Number(partition)] ?? {};
    const start = offset ?? Math.max(first_offset, end_offset - PAGE_RECORDS);
    return {
      start: Number(start),
      ...(await get<Read>(
        v1(["streams", stream.name, "records"], { partition, start_offset: start, max_records: PAGE_RECORDS }),
      )),
    };
  });
  return (
    <Card>
      <Filters submit="Go">
        <Filter name="partition" label="Partition" options={stream.offsets.map((it) => String(it.partition))} />
        <Filter name="offset" label="From offset" />
      </Filters>
      <Load from={loaded}>
        {({ start, records, next_offset, end_of_stream, diagnostics }) => (
          <>
            <Records
              records={records}
              empty={<Empty command={`mq cli publish ${stream.name} hello`}>There are no records here.</Empty>}
            />
            <footer class="actions">
              {diagnostics.skipped_records > 0 && (
                <span class="note">
                  {plural(diagnostics.skipped_records, "record")} removed, damaged or in quarantine
                </span>
              )}
              <button
                type="button"
                disabled={start <= diagnostics.first_offset}
                onClick={() => refine({ offset: Math.max(diagnostics.first_offset, start - PAGE_RECORDS) })}
              >
                Older
              </button>
              <button
                type="button"
                disabled={end_of_stream && (stream.offsets[Number(partition)]?.end_offset ?? 0) <= next_offset}
                onClick={() => refine({ offset: next_offset })}
              >
                Newer
              </button>
            </footer>
          </>
        )}
      </Load>
    </Card>
  );
}

export function Search({ stream }: { stream: Stream }): JSX.Element {
  const { message_id, correlation_id, type, key, from, page } = route.use().query;
  const loaded = useLoad<Page<"records", Message>>(
    v1(["messages"], {
      stream: stream.name,
      message_id,
      correlation_id,
      type,
      key,
      from,
      page,
      max_records: PAGE_RECORDS,
    }),
    0,
  );
  return (
    <Card>
      <Filters>
        <Filter name="message_id" label="Message id" />
        <Filter name="correlation_id" label="Correlation id" />
        <Filter name="type" label="Type, as in order.*" />
        <Filter name="key" label="Key" />
        <Filter name="from" label="From 2030-01-31T12:00:00Z" />
      </Filters>
      <Load from={loaded}>
        {({ records, next_page }) => (
          <>
            <Records records={records} empty={<Empty>No record matches.</Empty>} />
            <Pager next={next_page} />
          </>
        )}
      </Load>
    </Card>
  );
}
