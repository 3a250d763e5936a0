import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { change, identity, useLoad, v1 } from "../api";
import { remove } from "../commands";
import { time } from "../format";
import { parseAmount, parseGrants, showGrant } from "../input";
import { route } from "../route";
import type { Key, Page, Principal } from "../types";
import { Action, ask, askTwice, REASON, twice } from "../ui/dialog";
import { Badge, Card, Empty, Filter, Filters, Load, Name, Pager, Table } from "../ui/parts";

const grantsOf = (it?: Principal): string => it?.grants.map(showGrant).join(" ") ?? "";

function editPrincipal(old?: Principal): void {
  const viewer = identity.value;
  // The broker's administrator has to say where it goes, since one in `default` can reach everything.
  const own = route.value.query.tenant ?? (viewer?.broker_admin ? "" : viewer?.tenant);
  const identifying = [
    { name: "name", label: "Name" },
    { name: "tenant", label: "Tenant", value: own, hint: "An administrator in default administers the whole broker" },
  ];
  ask({
    title: old ? `Grants of ${old.name} in ${old.tenant}` : "New principal",
    verb: old ? "Save" : "Create",
    fields: [
      ...(old ? [] : identifying),
      {
        name: "grants",
        label: "Grants",
        value: grantsOf(old),
        hint: "As in publish,consume:orders.* observe:* admin",
        isOptional: true,
      },
      REASON,
    ],
    run: async ({ name = old?.name ?? "", tenant = old?.tenant, grants = "", reason }) => {
      const parsed = parseGrants(grants);
      const save = async (reason?: string): Promise<string> => {
        await change(
          "PUT",
          v1(["principals", name]),
          { grants: parsed },
          { reason, tenant, etag: old?.etag, isNew: !old },
        );
        return `${old ? "Saved" : "Created"} ${name} in ${tenant}.`;
      };
      const isAdmin = (all: { action?: string }[] = []): boolean =>
        all.some((it) => it.action?.toLowerCase() === "admin");
      return tenant === "default" && isAdmin(parsed) && !isAdmin(old?.grants)
        ? twice(
            `Make ${name} an administrator of the broker`,
            "It can then read and change everything, in every tenant.",
            name,
            save,
          )
        : save(reason);
    },
  });
}

/** The field takes the focus, so an Enter that comes late does not close the dialog. */
function Secret({ text }: { text: string }): JSX.Element {
  const [note, setNote] = useState("It is shown only this once.");
  const copy = async (): Promise<void> => {
    try {
      await navigator.clipboard.writeText(text);
      setNote("Copied. It is shown only this once.");
    } catch {
      setNote("The browser does not allow that; select the key and copy it.");
    }
  };
  return (
    <div class="field">
      <input
        class="mono"
        aria-label="New key"
        value={text}
        readOnly
        onFocus={(event) => event.currentTarget.select()}
      />
      <div class="actions start">
        <Action onClick={copy}>Copy</Action>
        <span class="note">{note}</span>
      </div>
    </div>
  );
}

function newKey({ name, tenant }: Principal): void {
  ask({
    title: `New key for ${name} in ${tenant}`,
    verb: "Create",
    fields: [{ name: "life", label: "Expires after", value: "90 d", hint: "Never, if left empty", isOptional: true }],
    run: async ({ life }) => {
      const request = { expires_in_ms: life ? parseAmount(life, "duration") : undefined };
      const { key = "" } = await change<Key>("POST", v1(["principals", name, "keys"]), request, { tenant });
      return { title: "Copy the key now", text: <Secret text={key} /> };
    },
  });
}

function Keys({ of: { name, tenant, keys } }: { of: Principal }): JSX.Element {
  const revoke = ({ key_id, created_at }: Key): void =>
    askTwice(
      `Revoke key ${key_id}`,
      `This key of ${name} was made on ${time(created_at)} UTC. Whatever uses it is refused at once.`,
      key_id,
      (reason) =>
        change("DELETE", v1(["principals", name, "keys", key_id]), undefined, { reason, tenant }).then(
          () => `Revoked key ${key_id}.`,
        ),
    );
  const life = ({ expires_at }: Key): JSX.Element =>
    expires_at && Date.parse(expires_at) <= Date.now() ? (
      <Badge state="expired" />
    ) : (
      <span class="note">{expires_at ? `until ${time(expires_at).slice(0, 16)}` : "no expiry"}</span>
    );
  return (
    <ul class="keys">
      {keys.map((it) => (
        <li key={it.key_id}>
          <span class="mono">{it.key_id}</span>
          {life(it)}
          <Action kind="quiet-danger" label={`Revoke key ${it.key_id}`} onClick={() => revoke(it)}>
            Revoke
          </Action>
        </li>
      ))}
    </ul>
  );
}

function Commands({ it }: { it: Principal }): JSX.Element {
  const { name, tenant, etag } = it;
  return (
    <>
      <Action onClick={() => editPrincipal(it)}>Grants</Action>
      <Action onClick={() => newKey(it)}>New key</Action>
      <Action
        kind="quiet-danger"
        onClick={() =>
          remove(`principal:${name}`, `It is in ${tenant}. Its keys go with it.`, ["principals", name], {
            tenant,
            etag,
          })
        }
      >
        Delete
      </Action>
    </>
  );
}

export function Principals(): JSX.Element {
  const { search, page } = route.use().query;
  const empty = search ? (
    <Empty>No principal has that in its name.</Empty>
  ) : (
    <Empty command="mq cli principal create NAME --grant 'publish:orders'">There are no principals.</Empty>
  );
  const actions = (
    <>
      <Filters>
        <Filter name="search" label="Part of a name" />
      </Filters>
      <Action kind="primary" onClick={() => editPrincipal()}>
        New principal
      </Action>
    </>
  );
  return (
    <Load from={useLoad<Page<"principals", Principal>>(v1(["principals"], { search, page }), 5000)}>
      {({ principals, next_page }) => (
        <Card title="Principals and keys" actions={actions}>
          <Table
            rows={principals}
            id={(it) => `${it.tenant}/${it.name}`}
            empty={empty}
            columns={[
              ["Principal", (it) => <Name of={it.name} />, "clip"],
              ["Tenant", (it) => <Name of={it.tenant} />, "clip"],
              ["Grants", grantsOf, "mono fill wrap"],
              ["Keys", (it) => <Keys of={it} />],
              ["Actions", (it) => <Commands it={it} />, "buttons"],
            ]}
          />
          <Pager next={next_page} />
        </Card>
      )}
    </Load>
  );
}
