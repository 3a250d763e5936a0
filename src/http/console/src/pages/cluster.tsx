import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { count } from "../format";
import type { Cluster, ClusterNode, Shard } from "../types";
import { Action, ask, askTwice, type Field, REASON, type Values } from "../ui/dialog";
import { Badge, Card, type Column, Empty, Header, Load, Stats, Table } from "../ui/parts";

const recorded = ({ settled }: Cluster): string =>
  `It is recorded. ${settled ? "No replica has to move." : "The cluster has not settled yet."}`;

const isDrained = (it: ClusterNode): boolean => it.state === "draining" && !it.leads && !it.replicas;

function noteOn(node: ClusterNode, { settled }: Cluster): string {
  if (isDrained(node) && settled) return "It holds nothing, and is safe to remove.";
  if (node.state !== "draining" || node.leads || !settled) return node.problem ?? "";
  return "It leads nothing, but no other node can take its replicas. Add one before you remove it.";
}

function post(
  title: string,
  text: string,
  path: string[],
  body?: (values: Values) => object,
  fields: Field[] = [],
): void {
  ask({
    title,
    text,
    verb: title.split(" ")[0],
    fields: [...fields, REASON],
    run: (values) =>
      change<Cluster>("POST", v1(["cluster", ...path]), body?.(values), { reason: values.reason }).then(recorded),
  });
}

const add = (): void =>
  post(
    "Add a node",
    "Start it first, with --cluster-listen and an empty data directory.",
    ["nodes"],
    ({ address }) => ({ address }),
    [{ name: "address", label: "Cluster address", hint: "Such as mq-4.example:9111" }],
  );
const rebalance = (): void =>
  post("Rebalance the cluster", "Replicas are copied until all nodes have about as many.", ["rebalance"]);

const addShards = ({ shards }: Cluster): void =>
  ask({
    title: "Add shards",
    text: "New partitions go to the new shards first. No partition moves, and a shard can't be removed.",
    verb: "Add",
    fields: [{ name: "count", label: "Data shards in all", hint: `There are ${shards.length - 1} now` }, REASON],
    run: ({ count, reason }) =>
      change<Cluster>("PUT", v1(["cluster", "shards"]), { data_shards: Number(count) }, { reason }).then(recorded),
  });

function NodeActions({ node: { node_id, state, address } }: { node: ClusterNode }): JSX.Element {
  const drain = (): void =>
    post(`Drain ${node_id}`, "Its leaders move away, and the replicas that other nodes can take.", [
      "nodes",
      node_id,
      "drain",
    ]);
  const resume = (): void =>
    post(`Resume ${node_id}`, "It leads again, and gets its share of the replicas.", ["nodes"], () => ({
      address,
    }));
  const remove = (): void =>
    askTwice(
      `Remove ${node_id}`,
      "Its replicas move to the other nodes. Then it stops, and can only come back empty. This is refused if too few nodes would be up.",
      node_id,
      (reason) => change<Cluster>("DELETE", v1(["cluster", "nodes", node_id]), undefined, { reason }).then(recorded),
    );
  const keep = (): void =>
    post(`Keep ${node_id}`, "Its removal is called off, and it gets its share of the replicas.", [
      "nodes",
      node_id,
      "cancel-removal",
    ]);
  return state === "leaving" ? (
    <Action onClick={keep}>Keep</Action>
  ) : (
    <>
      {state === "draining" ? <Action onClick={resume}>Resume</Action> : <Action onClick={drain}>Drain</Action>}
      <Action kind="quiet-danger" onClick={remove}>
        Remove
      </Action>
    </>
  );
}

/** A column for each node, with its part in each shard. */
function parts({ nodes }: Cluster): Column<Shard>[] {
  return [...new Set(nodes.map((it) => it.node_id))].map((name) => [
    name,
    ({ leader, replicas }) => {
      const state = replicas.find((it) => it.node_id === name)?.state;
      return state ? <Badge state={state !== "whole" ? state : leader === name ? "leader" : "follower"} /> : "–";
    },
  ]);
}

function Details({ cluster }: { cluster: Cluster }): JSX.Element {
  const { nodes, shards } = cluster;
  return (
    <>
      <Stats
        of={[
          ["Nodes up", `${nodes.filter((it) => it.state !== "down").length} of ${nodes.length}`],
          ["Leaderless partitions", count(cluster.leaderless_partitions)],
          ["Under-replicated partitions", count(cluster.under_replicated_partitions)],
          ["Elections seen", count(shards.reduce((sum, it) => sum + it.elections, 0))],
          ["Replicas", cluster.settled ? "settled" : "not settled"],
        ]}
      />
      <Card
        title="Nodes"
        actions={
          <>
            <Action onClick={rebalance}>Rebalance</Action>
            <Action onClick={add}>Add a node</Action>
          </>
        }
      >
        <Table
          rows={nodes}
          id={(it) => `${it.node_id} ${it.state}`}
          empty={<Empty>This node is still joining.</Empty>}
          columns={[
            ["Node", (it) => it.node_id],
            ["State", (it) => <Badge state={isDrained(it) && cluster.settled ? "drained" : it.state} />],
            ["Address", (it) => it.url],
            ["Rack", (it) => it.rack ?? "–"],
            ["Note", (it) => noteOn(it, cluster), "fill wrap"],
            ["Replicas", (it) => count(it.replicas), "number"],
            ["Leads", (it) => count(it.leads), "number"],
            ["Actions", (it) => <NodeActions node={it} />, "buttons"],
          ]}
        />
      </Card>
      <Card title="Shards" actions={<Action onClick={() => addShards(cluster)}>Add shards</Action>}>
        <Table
          rows={shards}
          id={(it) => String(it.shard)}
          empty={<Empty>This node is still joining.</Empty>}
          columns={[
            ["Shard", (it) => (it.shard ? it.shard : "0 (catalog)")],
            ...parts(cluster),
            ["State", (it) => <Badge state={it.state} />, "fill"],
            ["Partitions", (it) => count(it.partitions), "number"],
            ["Term", (it) => count(it.term), "number"],
            ["Elections", (it) => count(it.elections), "number"],
          ]}
        />
      </Card>
    </>
  );
}

export function ClusterPage(): JSX.Element {
  const loaded = useLoad<Cluster>(v1(["cluster"]));
  return (
    <>
      <Header
        title="Cluster"
        note={loaded.data?.cluster_id && `${loaded.data.cluster_id}, as ${loaded.data.node_id} sees it`}
      />
      <Load from={loaded}>
        {(cluster) =>
          cluster.cluster_id ? (
            <Details cluster={cluster} />
          ) : (
            <Card title="One node">
              <Empty command="mq serve --cluster-listen ADDRESS --peers ADDRESS,ADDRESS,ADDRESS">
                This broker is one node. Its data can grow into a cluster of three or more.
              </Empty>
            </Card>
          )
        }
      </Load>
    </>
  );
}
