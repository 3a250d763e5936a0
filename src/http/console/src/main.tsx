import { type JSX, render } from "preact";
import { useErrorBoundary } from "preact/hooks";
import { get, hasKey, identity, isOffline, signIn, signOut, useLoad } from "./api";
import { ClusterPage } from "./pages/cluster";
import { ConsumersPage, GroupPage } from "./pages/consumers";
import { ControlPage } from "./pages/control";
import { MapPage } from "./pages/map";
import { OverviewPage } from "./pages/overview";
import { SignInPage } from "./pages/sign-in";
import { StreamPage } from "./pages/stream";
import { StreamsPage } from "./pages/streams";
import { SubscriptionPage } from "./pages/subscription";
import { TracePage } from "./pages/trace";
import { href, route } from "./route";
import { Store } from "./store";
import type { Health, Identity } from "./types";
import { Action, Dialogs } from "./ui/dialog";
import { Badge, Empty, Load, Problem } from "./ui/parts";

const SECTIONS = [
  ["", "Overview"],
  ["map", "Flow map"],
  ["trace", "Trace"],
  ["streams", "Streams"],
  ["consumers", "Consumers"],
  ["cluster", "Cluster"],
  ["control", "Control"],
] as const;
const THEMES = ["auto", "light", "dark"];
const theme = new Store(localStorage.getItem("mq-theme") ?? "auto");

function nextTheme(): void {
  theme.set(THEMES[(THEMES.indexOf(theme.value) + 1) % THEMES.length] ?? "auto");
  localStorage.setItem("mq-theme", theme.value);
}

function View({ parts: [section, first, second, third] }: { parts: string[] }): JSX.Element {
  const [error] = useErrorBoundary();
  if (error) return <Problem>This page met a bug: {String(error)}</Problem>;
  if (section === undefined) return <OverviewPage />;
  if (section === "map") return <MapPage />;
  if (section === "cluster") return <ClusterPage />;
  if (section === "trace") return <TracePage />;
  if (section === "control") return <ControlPage tab={first} />;
  if (section === "streams") return first ? <StreamPage name={first} tab={second} /> : <StreamsPage />;
  if (section !== "consumers") return <Empty>There is no such page.</Empty>;
  if (!first || !third) return <ConsumersPage />;
  return second === "group" ? (
    <GroupPage stream={first} kind="group" name={third} />
  ) : (
    <SubscriptionPage stream={first} kind="subscription" name={third} />
  );
}

/** Health never waits for the disk, so a broker that is this slow has hung. */
const ping = (path: string): Promise<Health> => get(path, { timeoutMs: 3000 });

function Shell({ viewer }: { viewer: Identity }): JSX.Element {
  const [{ parts, query }, { data: health }] = [route.use(), useLoad("/health", 1000, ping)];
  return (
    <div class="shell">
      <aside>
        <button type="button" class="skip" onClick={() => document.querySelector("main")?.focus()}>
          Skip to the page
        </button>
        <a class="brand" href={href([])}>
          <img src="/console/icon.svg" alt="" />
          mq
        </a>
        <nav aria-label="Main">
          {SECTIONS.map(([path, title]) => (
            <a key={path} href={href([path])} aria-current={path === (parts[0] ?? "") ? "page" : undefined}>
              {title}
            </a>
          ))}
        </nav>
        <footer>
          {health && (
            <span class="note">
              Node <Badge state={isOffline.value ? "down" : health.status} />
            </span>
          )}
          <strong>{viewer.principal}</strong>
          <span class="note">
            in {query.tenant ?? viewer.tenant} {query.tenant && <a href={href([], { tenant: null })}>(leave)</a>}
          </span>
          <div class="actions start">
            <Action onClick={nextTheme}>Theme: {theme.value}</Action>
            {hasKey() && <Action onClick={signOut}>Sign out</Action>}
          </div>
        </footer>
      </aside>
      <main tabindex={-1}>
        <View key={`${query.tenant} ${parts.slice(0, 2).join("/")}`} parts={parts} />
      </main>
      <Dialogs />
    </div>
  );
}

function Starting(): JSX.Element {
  return <Load from={useLoad("whoami", 2000, () => signIn())}>{() => null}</Load>;
}

function App(): JSX.Element {
  const [viewer, isAway] = [identity.use(), isOffline.use()];
  document.documentElement.dataset.theme = theme.use();
  return (
    <>
      {isAway && (
        <p class="banner" role="alert">
          The broker does not answer. What you see is out of date; trying again.
        </p>
      )}
      {viewer ? <Shell viewer={viewer} /> : viewer === null ? <SignInPage /> : <Starting />}
    </>
  );
}

addEventListener("keydown", (event) => {
  const search = document.querySelector<HTMLElement>("main input[type=search]");
  if (event.key !== "/" || !search || (event.target as Element).closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.focus();
});

render(<App />, document.body);
