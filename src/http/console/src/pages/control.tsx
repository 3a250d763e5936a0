import type { JSX } from "preact";
import { Header, Tabs } from "../ui/parts";
import { Exchanges, Queues } from "./control-amqp";
import { Audit } from "./control-audit";
import { Bridges } from "./control-bridges";
import { Probes, ReplicationStatus, Supervision } from "./control-health";
import { Principals } from "./control-principals";
import { Schedules } from "./control-schedules";
import { Tenants } from "./control-tenants";
import { Transactions } from "./control-transactions";

const TABS: Record<string, () => JSX.Element> = {
  supervision: Supervision,
  probes: Probes,
  schedules: Schedules,
  bridges: Bridges,
  replication: ReplicationStatus,
  transactions: Transactions,
  exchanges: Exchanges,
  queues: Queues,
  tenants: Tenants,
  principals: Principals,
  audit: Audit,
};

export function ControlPage({ tab = "supervision" }: { tab?: string }): JSX.Element {
  const Tab = (Object.hasOwn(TABS, tab) && TABS[tab]) || Supervision;
  return (
    <>
      <Header title="Control" />
      <Tabs base={["control"]} tabs={Object.keys(TABS)} current={tab} />
      <Tab />
    </>
  );
}
