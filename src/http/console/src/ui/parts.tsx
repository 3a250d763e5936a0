// What all pages are made of. Users' text only ever reaches the page as text nodes.

import type { ComponentChildren, JSX } from "preact";
import { useState } from "preact/hooks";
import { get, type Loaded, reload, v1 } from "../api";
import { words } from "../format";
import { href, hrefOf, refine, route } from "../route";
import type { Page } from "../types";

type Children = { children?: ComponentChildren };

const TONES: [string, RegExp][] = [
  ["good", /^(ok|running|enabled|acked|committed|passed|drained|done|finished|leader|up)$/],
  [
    "bad",
    /^(critical|failing|dead|failed|held|stalled|conflict|parked|missing|corrupt|damaged|denied|dead_lettered|rejected|lost|down|leaderless|unavailable)$/,
  ],
  [
    "warn",
    /^(warning|purged|discarded|erased|aborted|degraded|paused|throttled|retrying|restarting|late|nacked|lease_expired|expired|quarantined|quota_exceeded|no_consumer|under_replicated|draining|leaving|catching_up|starting)$/,
  ],
];

export const toneOf = (state: string): string => TONES.find(([, pattern]) => pattern.test(state))?.[0] ?? "plain";

export const Badge = ({ state }: { state: string }): JSX.Element => (
  <span class={`badge ${toneOf(state)}`}>{words(state)}</span>
);

/** Those without a value are left out. */
export const Facts = ({ of }: { of: [name: string, value: ComponentChildren][] }): JSX.Element => (
  <dl class="facts">
    {of
      .filter(([, value]) => value !== undefined)
      .map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
  </dl>
);

const END_CHARS = 12;

/** Where there is no room, it is cut in the middle, since long names and ids mostly differ at their end. */
export function Name({ of }: { of: string }): JSX.Element {
  const letters = [...of];
  return letters.length <= 2 * END_CHARS ? (
    <span>{of}</span>
  ) : (
    <span class="cut" title={of}>
      <span>{letters.slice(0, -END_CHARS).join("")}</span>
      {letters.slice(-END_CHARS).join("")}
    </span>
  );
}

export const Target = ({ of }: { of: string }): JSX.Element => (
  <a href={hrefOf(of)} aria-label={of}>
    <Name of={of} />
  </a>
);
export const MessageLink = ({ id }: { id?: string }): JSX.Element =>
  id ? (
    <a class="mono" href={href(["trace"], { id })} aria-label={id}>
      <Name of={id} />
    </a>
  ) : (
    <span>–</span>
  );
export const Problem = ({ children }: Children): JSX.Element => (
  <p class="problem" role="alert">
    {children}
  </p>
);

export function Header({ title, note, children }: Children & { title: string; note?: ComponentChildren }): JSX.Element {
  document.title = `${title} · mq`;
  return (
    <header class="page-header">
      <h1>{title}</h1>
      <div class="note">{note}</div>
      <div class="actions">{children}</div>
    </header>
  );
}

export function Card({
  title,
  actions,
  children,
}: Children & { title?: string; actions?: ComponentChildren }): JSX.Element {
  return (
    <section class="card">
      {title && (
        <header>
          <h2>{title}</h2>
          <div class="actions">{actions}</div>
        </header>
      )}
      {children}
    </section>
  );
}

export function Stats({ of }: { of: [string, ComponentChildren][] }): JSX.Element {
  return (
    <dl class="stats">
      {of.map(([label, value]) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

export function Empty({ command, children }: Children & { command?: string }): JSX.Element {
  return (
    <div class="empty">
      <p>{children}</p>
      {command && <code>{command}</code>}
    </div>
  );
}

/** Shows the wait, the error, or what `children` makes of the data. */
export function Load<T>({
  from,
  children,
}: {
  from: Loaded<T>;
  children: (data: T) => ComponentChildren;
}): JSX.Element {
  if (from.error?.code === "forbidden")
    return (
      <div class="empty" role="alert">
        <strong>You don't have the rights for this.</strong>
        <p>{from.error.message}</p>
      </div>
    );
  if (from.error) return <Problem>{from.error.message}</Problem>;
  return from.data === undefined ? (
    <p class="empty" aria-busy="true">
      Loading…
    </p>
  ) : (
    <div class="contents">{children(from.data)}</div>
  );
}

/** A title, what a row shows, and a class such as `number`. */
export type Column<T> = [string, (row: T) => ComponentChildren, string?];

export function Table<T>({
  rows,
  columns,
  id,
  empty,
}: {
  rows: T[];
  columns: Column<T>[];
  id: (row: T) => string | number;
  empty?: JSX.Element;
}): JSX.Element {
  if (!rows.length && empty) return empty;
  return (
    <div class="scroll">
      <table>
        <thead>
          <tr>
            {columns.map(([title, , kind]) => (
              <th key={title} scope="col" class={kind}>
                {title}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr key={id(row)}>
              {columns.map(([title, show, kind]) => (
                <td key={title} class={kind}>
                  {show(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

export function Tabs({ base, tabs, current }: { base: string[]; tabs: string[]; current: string }): JSX.Element {
  return (
    <nav class="tabs" aria-label="Sections">
      {tabs.map((tab) => (
        <a key={tab} href={href([...base, tab])} aria-current={tab === current ? "page" : undefined}>
          {tab}
        </a>
      ))}
    </nav>
  );
}

/** `name` is the parameter that holds the page. */
export function Pager({
  next,
  name = "page",
  children,
}: Children & { next: string | null; name?: string }): JSX.Element | null {
  const isFirst = !route.use().query[name];
  return isFirst && !next ? null : (
    <footer class="actions">
      {children && <span class="note">{children}</span>}
      <button type="button" disabled={isFirst} onClick={() => refine({ [name]: null })}>
        First page
      </button>
      <button type="button" disabled={!next} onClick={() => refine({ [name]: next })}>
        Next page
      </button>
    </footer>
  );
}

export const valuesOf = (form: HTMLFormElement): Record<string, string> =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)]));

/** A form whose fields are this view's parameters. */
export function Filters({ children, submit = "Search" }: Children & { submit?: string }): JSX.Element {
  const onSubmit = (event: SubmitEvent): void => {
    event.preventDefault();
    const typed = Object.entries(valuesOf(event.currentTarget as HTMLFormElement));
    const before = location.hash;
    refine({ page: null, before: null, ...Object.fromEntries(typed.map(([name, it]) => [name, it.trim()])) });
    if (location.hash === before) reload();
  };
  return (
    <form class="filters" key={location.hash} onSubmit={onSubmit}>
      {children}
      <button type="submit">{submit}</button>
    </form>
  );
}

/** A filter that suggests the streams that have the typed text in their names. */
export function StreamFilter({ name, label }: { name: string; label: string }): JSX.Element {
  const [names, setNames] = useState<string[]>([]);
  const suggest = (event: Event): void => {
    const input = event.currentTarget as HTMLInputElement;
    const search = input.value;
    get<Page<"streams", { name: string }>>(v1(["streams"], { search, max_records: 20 })).then(
      ({ streams }) => input.value === search && setNames(streams.map((it) => it.name)),
      () => setNames([]),
    );
  };
  return (
    <>
      <input
        type="search"
        name={name}
        list="suggestions"
        autocomplete="off"
        aria-label={label}
        placeholder={label}
        defaultValue={route.value.query[name]}
        spellcheck={false}
        onFocus={suggest}
        onInput={suggest}
      />
      <datalist id="suggestions">
        {names.map((it) => (
          <option key={it} value={it} />
        ))}
      </datalist>
    </>
  );
}

export function Filter({ name, label, options }: { name: string; label: string; options?: string[] }): JSX.Element {
  const value = route.value.query[name] ?? "";
  if (!options)
    return (
      <input type="search" name={name} aria-label={label} placeholder={label} defaultValue={value} spellcheck={false} />
    );
  return (
    <select name={name} aria-label={label}>
      {options.map((it) => (
        <option key={it} value={it} selected={it === value}>
          {it ? `${label}: ${words(it)}` : `Any ${label.toLowerCase()}`}
        </option>
      ))}
    </select>
  );
}
