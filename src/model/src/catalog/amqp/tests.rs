use fastrand::Rng;

use super::*;
use crate::{Author, CatalogCommand, amqp::Value};

/// It need not be one that an actor would propose. Some queues have the names of other tests' streams.
pub(crate) fn random_amqp_command(rng: &mut Rng, catalog: &Catalog) -> CatalogCommand {
    let tenant = Name::default_tenant();
    let streams = Vec::from_iter(catalog.all_streams().map(|it| it.id).chain([StreamId(999)]));
    let incarnations = Vec::from_iter(catalog.incarnations().map(|it| it.id).chain([999]));
    let stream = streams[rng.usize(..streams.len())];
    let incarnation = incarnations[rng.usize(..incarnations.len())];
    let client = Client { incarnation, connection: rng.u64(..2) };
    let [name, other] = [(); 2].map(|()| Arc::<str>::from(format!("x{}", rng.u8(..3))));
    let binding = ExchangeBinding {
        tenant: tenant.clone(),
        source: name.clone(),
        destination: if rng.bool() {
            Destination::Queue(stream)
        } else {
            Destination::Exchange(other)
        },
        key: ["a", "b"][rng.usize(..2)].into(),
        arguments: Table::new(),
    };
    let command = match rng.u8(..24) {
        0..3 => AmqpCommand::DeclareExchange(ExchangeDef {
            is_auto_delete: rng.bool(),
            ..ExchangeDef::new(tenant, &name, "fanout", Table::new()).unwrap()
        }),
        3 => AmqpCommand::DeleteExchange { tenant, name, if_unused: rng.bool() },
        4..8 => AmqpCommand::Bind(binding),
        8 => AmqpCommand::Unbind(binding),
        9..13 => {
            let expires = rng.bool().then(|| ("x-expires".into(), Value::Integer(100)));
            let name = ["s1", "s2", "a b", "q"][rng.usize(..4)];
            let def = QueueDef {
                is_auto_delete: rng.bool(),
                owner: rng.bool().then_some(client),
                ..QueueDef::new(name, Table::from_iter(expires)).unwrap()
            };
            let (id_seed, shard_order) = (IdSeed(7), Vec::new());
            AmqpCommand::DeclareQueue { tenant, def, id_seed, data_shards: 2, shard_order }
        }
        13 => AmqpCommand::DeleteQueue { stream, if_unused: rng.bool() },
        14 => AmqpCommand::Touch(stream),
        15 => AmqpCommand::Expire(stream),
        16..19 => {
            let (number, is_exclusive) = (rng.u64(..3), rng.u8(..4) == 0);
            AmqpCommand::Consume(ConsumerDef { stream, client, number, is_exclusive, order: 0 })
        }
        19 => AmqpCommand::Cancel(client, rng.u64(..3)),
        20 => AmqpCommand::Disconnect(client),
        21 => AmqpCommand::End(incarnation),
        _ => AmqpCommand::Start { node: NodeId(rng.u64(..2)), nonce: rng.u64(..2) },
    };
    CatalogCommand::Amqp(command.into())
}

fn new_catalog() -> Catalog {
    let mut catalog = Catalog::default();
    catalog.upgrade();
    catalog
}

fn apply(catalog: &mut Catalog, now: i64, command: CatalogCommand) -> (bool, BTreeSet<RowKey>) {
    let mut dirty = BTreeSet::new();
    (catalog.apply(Timestamp(now), command, &Author::default(), &mut dirty).is_ok(), dirty)
}

fn assert_nothing_dangles(catalog: &Catalog) {
    let (topology, mut rebuilt) = (&catalog.topology, Topology::default());
    for row in topology.rows.values() {
        match row {
            AmqpRow::Binding(it) => {
                assert!(catalog.exchange(&it.tenant, &it.source).is_ok());
                assert!(match &it.destination {
                    Destination::Queue(id) => catalog.stream_by_id(*id).is_some(),
                    Destination::Exchange(name) => catalog.exchange(&it.tenant, name).is_ok(),
                });
            }
            AmqpRow::Consumer(it) => {
                assert!(catalog.stream_by_id(it.stream).is_some());
                assert!(catalog.check_client(it.client).is_ok());
                assert!(!it.is_exclusive || catalog.consumer_count(it.stream) == 1);
            }
            _ => {}
        }
        rebuilt.insert(row.clone());
    }
    catalog.all_streams().for_each(|it| rebuilt.note_stream(it));
    assert!(rebuilt.exclusive_queues.iter().all(|(owner, _)| catalog.check_client(*owner).is_ok()));
    let mut live = topology.clone();
    live.hosts.retain(|tenant, _| topology.has_definitions(tenant));
    assert_eq!(format!("{live:?}"), format!("{rebuilt:?}"));
}

#[test]
fn nothing_outlasts_what_it_belongs_to_and_a_refusal_changes_nothing() {
    let mut most_rows = 0;
    for seed in 0..100 {
        let (mut rng, mut catalog) = (Rng::with_seed(seed), new_catalog());
        for now in 0..300 {
            let rows =
                |it: &Catalog| BTreeMap::from_iter(it.row_keys().map(|key| (key, it.row(key))));
            let (before, command) = (rows(&catalog), random_amqp_command(&mut rng, &catalog));
            let (is_taken, dirty) = apply(&mut catalog, 10 * now, command);
            let after = rows(&catalog);
            let mut changed =
                before.keys().chain(after.keys()).filter(|it| before.get(it) != after.get(it));
            assert!(changed.all(|it| is_taken && dirty.contains(it)), "seed {seed}");
            assert_nothing_dangles(&catalog);
            most_rows = most_rows.max(catalog.topology.rows.len());
        }
    }
    assert!(most_rows > 12, "{most_rows}");
}

fn matches_by_the_rule(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        (["#", rest @ ..], _) => (0..=key.len()).any(|at| matches_by_the_rule(rest, &key[at..])),
        ([wanted, rest @ ..], [word, more @ ..]) => {
            (*wanted == "*" || wanted == word) && matches_by_the_rule(rest, more)
        }
        _ => pattern.is_empty() && key.is_empty(),
    }
}

#[test]
fn a_topic_exchange_finds_exactly_the_patterns_that_match() {
    fn words(text: &str) -> Vec<&str> {
        text.split('.').filter(|_| !text.is_empty()).collect()
    }
    let text = |rng: &mut Rng| {
        let all = ["a", "b", "ab", "a-", "", "*", "#", "#"];
        Vec::from_iter((0..rng.u8(..5)).map(|_| all[rng.usize(..all.len())])).join(".")
    };
    let tenant = Name::default_tenant();
    for seed in 0..100 {
        let (rng, mut catalog) = (&mut Rng::with_seed(seed), new_catalog());
        let patterns = Vec::from_iter((0..30).map(|_| text(rng)));
        for (number, pattern) in patterns.iter().enumerate() {
            let (def, id_seed) =
                (QueueDef::new(&number.to_string(), Table::new()).unwrap(), IdSeed(7));
            let (name, shard_order) = (def.name.clone(), Vec::new());
            let declare = AmqpCommand::DeclareQueue {
                tenant: tenant.clone(),
                def,
                id_seed,
                data_shards: 1,
                shard_order,
            };
            apply(&mut catalog, 0, CatalogCommand::Amqp(declare.into()));
            let bind = AmqpCommand::Bind(ExchangeBinding {
                tenant: tenant.clone(),
                source: "amq.topic".into(),
                destination: Destination::Queue(catalog.queue(&tenant, &name).unwrap().id),
                key: pattern.as_str().into(),
                arguments: Table::new(),
            });
            apply(&mut catalog, 0, CatalogCommand::Amqp(bind.into()));
        }
        for key in (0..50).map(|_| text(rng)) {
            let found = catalog.route(&tenant, "amq.topic", &[&key], Table::new).queues;
            let found =
                found.iter().map(|it| &patterns[it.0.queue_name().parse::<usize>().unwrap()]);
            let expected =
                patterns.iter().filter(|it| matches_by_the_rule(&words(it), &words(&key)));
            assert_eq!(Vec::from_iter(found), Vec::from_iter(expected), "seed {seed}: {key:?}");
        }
    }
}
