import type { JSX } from "preact";
import { change, identity, useLoad, v1 } from "../api";
import { remove } from "../commands";
import { count, parseAmount, parseWhole, size, time, words } from "../format";
import { href, route } from "../route";
import type { Key, Page, Principal, Tenant } from "../types";
import { Action, ask, askTwice, REASON } from "../ui/dialog";
import { Card, Empty, Filter, Filters, Load, Pager, Table } from "../ui/parts";

function editQuotas({ name, quotas, usage }: Tenant): void {
  ask({
    title: `Quotas of ${name}`,
    verb: "Save",
    text: "One that is left empty has no limit.",
    fields: [
      ...Object.keys(usage).map((quota) => ({
        name: quota,
        label: words(quota),
        value: String(quotas[quota] ?? ""),
        isOptional: true,
      })),
      REASON,
    ],
    run: async ({ reason, ...given }) => {
      const limits = Object.entries(given).flatMap(([quota, text]) =>
        text ? [[quota, parseWhole(text, words(quota))]] : [],
      );
      await change("PUT", v1(["tenants", name]), { quotas: Object.fromEntries(limits) }, reason);
      return `Saved the quotas of ${name}.`;
    },
  });
}

function TenantCard({ tenant }: { tenant: Tenant }): JSX.Element {
  const show = (quota: string, value: number): string => (quota.includes("bytes") ? size(value) : count(value));
  const actions = identity.value?.broker_admin && (
    <>
      <a class="button" href={href([], { tenant: tenant.name })}>
        Open
      </a>
      <Action onClick={() => editQuotas(tenant)}>Quotas</Action>
    </>
  );
  const rows = Object.entries(tenant.usage).map(([quota, used]) => ({ quota, used, limit: tenant.quotas[quota] }));
  return (
    <Card title={tenant.name} actions={actions}>
      <Table
        rows={rows}
        id={(it) => it.quota}
        columns={[
          ["Quota", (it) => words(it.quota)],
          [
            "Use",
            ({ quota, used, limit }) =>
              limit !== undefined && (
                <meter
                  aria-label={words(quota)}
                  value={used}
                  max={limit}
                  low={0.7 * limit}
                  high={0.9 * limit}
                  optimum={0}
                />
              ),
            "fill",
          ],
          ["Used", (it) => show(it.quota, it.used), "number"],
          ["Limit", (it) => (it.limit === undefined ? "none" : show(it.quota, it.limit)), "number"],
        ]}
      />
    </Card>
  );
}

export function Tenants(): JSX.Element {
  const { search, page } = route.use().query;
  const create = (): void =>
    ask({
      title: "New tenant",
      verb: "Create",
      fields: [{ name: "name", label: "Name" }],
      run: ({ name = "" }) => change("PUT", v1(["tenants", name]), {}).then(() => `Created ${name}.`),
    });
  return (
    <Load from={useLoad<Page<"tenants", Tenant>>(v1(["tenants"], { search, page, max_records: 12 }))}>
      {({ tenants, next_page }) => (
        <>
          <div class="actions">
            <Filters>
              <Filter name="search" label="Part of a name" />
            </Filters>
            {identity.value?.broker_admin && (
              <Action kind="primary" onClick={create}>
                New tenant
              </Action>
            )}
          </div>
          <div class="grid">
            {tenants.map((it) => (
              <TenantCard key={it.name} tenant={it} />
            ))}
          </div>
          <Pager next={next_page} />
        </>
      )}
    </Load>
  );
}

const grantsOf = (it?: Principal): string =>
  it?.grants.map((grant) => `${grant.action}:${grant.streams}`).join(" ") ?? "";

function editPrincipal(old?: Principal): void {
  ask({
    title: old ? `Grants of ${old.name}` : "New principal",
    verb: "Save",
    fields: [
      ...(old ? [] : [{ name: "name", label: "Name" }]),
      {
        name: "grants",
        label: "Grants",
        value: grantsOf(old),
        hint: "As in publish:orders consume:orders.* observe:*",
        isOptional: true,
      },
      REASON,
    ],
    run: async ({ name = old?.name ?? "", grants = "", reason }) => {
      const parsed = grants
        .split(/[\s,]+/)
        .filter(Boolean)
        .map((text) => {
          const [action, streams] = text.split(":");
          // One that stays keeps what the field does not show.
          return old?.grants.find((it) => it.action === action && it.streams === streams) ?? { action, streams };
        });
      await change("PUT", v1(["principals", name]), { grants: parsed }, reason);
      return `Saved ${name}.`;
    },
  });
}

function newKey(principal: string): void {
  ask({
    title: `New key for ${principal}`,
    verb: "Create",
    fields: [{ name: "life", label: "Expires after", value: "90 d", hint: "Never, if left empty", isOptional: true }],
    run: async ({ life }) => {
      const { key } = await change<Key>("POST", v1(["principals", principal, "keys"]), {
        expires_in_ms: life ? parseAmount(life, "duration") : undefined,
      });
      return {
        title: "Copy the key now",
        text: (
          <>
            <p>It is shown only this once.</p>
            <pre>{key}</pre>
          </>
        ),
      };
    },
  });
}

function Keys({ of: { name, keys } }: { of: Principal }): JSX.Element {
  const revoke = (id: string): void =>
    askTwice(`Revoke key ${id}`, `Whatever uses it is refused at once.`, name, (reason) =>
      change("DELETE", v1(["principals", name, "keys", id]), undefined, reason).then(() => "Revoked the key."),
    );
  return (
    <div>
      {keys.map((it) => (
        <div key={it.key_id} class="actions start">
          <span class="mono">{it.key_id}</span>
          <span class="note">{it.expires_at ? `until ${time(it.expires_at).slice(0, 10)}` : "no expiry"}</span>
          <Action kind="quiet-danger" onClick={() => revoke(it.key_id)}>
            Revoke
          </Action>
        </div>
      ))}
    </div>
  );
}

export function Principals(): JSX.Element {
  const { search, page } = route.use().query;
  const empty = <Empty command="mq cli principal create NAME --grant 'publish:orders'">There are no principals.</Empty>;
  return (
    <Load from={useLoad<Page<"principals", Principal>>(v1(["principals"], { search, page }), 5000)}>
      {({ principals, next_page }) => (
        <Card
          title="Principals and keys"
          actions={
            <>
              <Filters>
                <Filter name="search" label="Part of a name" />
              </Filters>
              <Action kind="primary" onClick={() => editPrincipal()}>
                New principal
              </Action>
            </>
          }
        >
          <Table
            rows={principals}
            id={(it) => it.name}
            empty={empty}
            columns={[
              ["Principal", (it) => it.name],
              ["Tenant", (it) => it.tenant],
              ["Grants", grantsOf, "mono fill wrap"],
              ["Keys", (it) => <Keys of={it} />],
              [
                "Actions",
                (it) => (
                  <>
                    <Action onClick={() => editPrincipal(it)}>Grants</Action>
                    <Action onClick={() => newKey(it.name)}>New key</Action>
                    <Action
                      kind="quiet-danger"
                      onClick={() => remove(`principal:${it.name}`, "Its keys go with it.", ["principals", it.name])}
                    >
                      Delete
                    </Action>
                  </>
                ),
                "buttons",
              ],
            ]}
          />
          <Pager next={next_page} />
        </Card>
      )}
    </Load>
  );
}
