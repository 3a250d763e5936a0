import type { JSX } from "preact";
import { change, identity, useLoad, v1 } from "../api";
import { remove } from "../commands";
import { count, exactly, size, words } from "../format";
import { parseAmount, parseWhole } from "../input";
import { href, route } from "../route";
import type { Page, Tenant } from "../types";
import { Action, ask, REASON } from "../ui/dialog";
import { Card, Filter, Filters, Load, Pager, Table } from "../ui/parts";

const isSize = (quota: string): boolean => quota.includes("bytes");

function editQuotas({ name, etag, quotas, usage }: Tenant): void {
  const typed = (quota: string, limit?: number): string =>
    limit === undefined ? "" : isSize(quota) ? exactly(limit, "size") : String(limit);
  ask({
    title: `Quotas of ${name}`,
    verb: "Save",
    text: "One that is left empty has no limit.",
    fields: [
      ...Object.keys(usage).map((quota) => ({
        name: quota,
        label: words(quota),
        value: typed(quota, quotas[quota]),
        isOptional: true,
      })),
      REASON,
    ],
    run: async ({ reason, ...given }) => {
      const limits = Object.entries(given).flatMap(([quota, text]) =>
        text ? [[quota, isSize(quota) ? parseAmount(text, "size") : parseWhole(text, words(quota))]] : [],
      );
      await change("PUT", v1(["tenants", name]), { quotas: Object.fromEntries(limits) }, { reason, etag });
      return `Saved the quotas of ${name}.`;
    },
  });
}

function TenantCard({ tenant }: { tenant: Tenant }): JSX.Element {
  const show = (quota: string, value: number): string => (isSize(quota) ? size(value) : count(value));
  const actions = identity.value?.broker_admin && (
    <>
      <a class="button" href={href([], { tenant: tenant.name })}>
        Open
      </a>
      <Action onClick={() => editQuotas(tenant)}>Quotas</Action>
      {tenant.name !== "default" && (
        <Action
          kind="quiet-danger"
          onClick={() =>
            remove(`tenant:${tenant.name}`, "It must have no streams, flows or principals.", ["tenants", tenant.name], {
              tenant: "default",
            })
          }
        >
          Delete
        </Action>
      )}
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
      run: ({ name = "" }) => change("PUT", v1(["tenants", name]), {}, { isNew: true }).then(() => `Created ${name}.`),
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
