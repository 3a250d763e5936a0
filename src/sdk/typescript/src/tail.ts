import { createParser, type EventSourceMessage } from "eventsource-parser";
import { MqError, SkippedError, toError } from "./errors.js";
import { Message } from "./records.js";
import { Backoff, segment, SOUND_MS, type Transport, withQuery } from "./transport.js";
import type { ErrorBody, Filter, Record } from "./types.js";

/** The broker sends a comment every 15 seconds. */
const SILENCE_MS = 40_000;

export interface TailOptions {
  partition?: number;
  startOffset?: number;
  startTime?: Date;
  filter?: Filter;
  /** It ends the tail. */
  signal?: AbortSignal;
  /** Is told of records that were passed over. Without it, that ends the tail with the error. */
  onSkipped?: (error: SkippedError) => void;
}

export async function* tail<T>(transport: Transport, stream: string, options: TailOptions): AsyncGenerator<Message<T>> {
  const { partition, startOffset, startTime, filter, signal, onSkipped } = options;
  const query = { partition, start_offset: startOffset, start_time: startTime?.toISOString(), filter };
  const path = withQuery(`/v1/streams/${segment(stream)}/tail`, query);
  let [lastId, backoff] = ["", new Backoff(transport.retryForMs)];
  while (!signal?.aborted) {
    const [url, abort, events] = [transport.url, new AbortController(), [] as EventSourceMessage[]];
    const [parser, decoder] = [createParser({ onEvent: (it) => events.push(it) }), new TextDecoder()];
    const hangUp = () => abort.abort(new Error("it has fallen silent"));
    const inTime = async <R>(work: Promise<R>): Promise<R> => {
      const timer = setTimeout(hangUp, SILENCE_MS);
      try {
        return await work;
      } catch (cause) {
        throw cause instanceof MqError ? cause : transport.failure(url, cause);
      } finally {
        clearTimeout(timer);
      }
    };
    let openedAt = Infinity;
    signal?.addEventListener("abort", hangUp);
    try {
      const headers: { [name: string]: string } = lastId ? { "last-event-id": lastId } : {};
      const response = await inTime(transport.open(url, path, { headers, signal: abort.signal }));
      if (!response.body || !response.headers.get("content-type")?.startsWith("text/event-stream")) {
        throw transport.refusal(url, response.status, "");
      }
      [lastId, openedAt] = [response.headers.get("mq-tail-position") ?? lastId, performance.now()];
      for (let [reader, start] = [response.body.getReader(), ""]; ;) {
        const { value } = await inTime(reader.read());
        if (!value) throw transport.failure(url, "the tail has ended");
        const text = decoder.decode(value, { stream: true });
        // A position that is too long for a header comes as an id without data, which the parser drops.
        lastId ||= /^id: ?(.+)\n/m.exec((start += text))?.[1] ?? "";
        parser.feed(text);
        for (const { event, id, data } of events.splice(0)) {
          lastId = id ?? lastId;
          if (event === "error") throw toError((JSON.parse(data) as ErrorBody).error);
          if (event === "gap") {
            const error = new SkippedError(JSON.parse(data) as { partition: number; skipped_records: number });
            if (!onSkipped) throw error;
            onSkipped(error);
          } else if (data && (event ?? "message") === "message") {
            yield new Message<T>(JSON.parse(data) as Record);
          }
        }
      }
    } catch (error) {
      if (performance.now() - openedAt >= SOUND_MS) backoff = new Backoff(transport.retryForMs);
      if (!signal?.aborted && !(await backoff.allowsRetry(error))) throw error;
    } finally {
      signal?.removeEventListener("abort", hangUp);
      hangUp();
    }
  }
}
