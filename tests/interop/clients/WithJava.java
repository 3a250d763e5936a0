import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.*;
import org.apache.kafka.common.acl.*;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.*;
import org.apache.kafka.common.serialization.*;

/** Usage: WithJava BOOTSTRAP SCENE. */
public final class WithJava {
    private static final Duration MOMENT = Duration.ofMillis(50);
    private static final Map<String, Object> BASE = new HashMap<>();

    private WithJava() {}

    public static void main(String[] arguments) throws Exception {
        BASE.put("bootstrap.servers", arguments[0]);
        CompletableFuture.delayedExecutor(120, TimeUnit.SECONDS).execute(() -> System.exit(2));
        try {
            WithJava.class.getDeclaredMethod(arguments[1]).invoke(null);
        } catch (ReflectiveOperationException failure) {
            failure.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }

    static void same(Object actual, Object expected) {
        if (!Objects.equals(actual, expected)) {
            throw new AssertionError(actual + " is not " + expected);
        }
    }

    static Map<String, Object> settings(String... pairs) {
        var all = new HashMap<>(BASE);
        for (var pair : pairs) {
            all.put(pair.split("=", 2)[0], pair.split("=", 2)[1]);
        }
        return all;
    }

    static KafkaProducer<String, String> producer(String... pairs) {
        return new KafkaProducer<>(settings(pairs), new StringSerializer(), new StringSerializer());
    }

    static KafkaConsumer<String, String> consumer(String... pairs) {
        var all = settings(pairs);
        all.put("auto.offset.reset", "earliest");
        all.putIfAbsent("group.id", "g");
        return new KafkaConsumer<>(all, new StringDeserializer(), new StringDeserializer());
    }

    static List<String> numbers(int from, int to) {
        return IntStream.range(from, to).mapToObj(Integer::toString).toList();
    }

    static void send(Producer<String, String> producer, String topic, List<String> values) throws Exception {
        var sent = values.stream().map(it -> producer.send(new ProducerRecord<>(topic, it))).toList();
        for (var one : sent) {
            one.get();
        }
    }

    static void consume(List<String> expected, String... pairs) {
        try (var consumer = consumer(pairs)) {
            consumer.subscribe(List.of("s"));
            var values = new ArrayList<String>();
            while (values.size() < expected.size()) {
                consumer.poll(MOMENT).forEach(it -> values.add(it.value()));
            }
            same(values, expected);
            consumer.commitSync();
        }
    }

    static void first() throws Exception {
        try (var producer = producer("compression.type=gzip")) {
            send(producer, "s", numbers(0, 100));
        }
        consume(numbers(0, 60), "max.poll.records=1");
    }

    /** Goes on with the other protocol. */
    static void second() {
        consume(numbers(60, 100), "group.protocol=consumer");
    }

    static void settle(List<KafkaConsumer<String, String>> consumers, int share) {
        while (consumers.stream().anyMatch(it -> it.assignment().size() != share)) {
            consumers.forEach(it -> it.poll(MOMENT));
        }
    }

    static void rebalance() throws Exception {
        String[] own = {"group.protocol=consumer", "group.id=svc:orders"};
        try (var admin = Admin.create(BASE); var one = consumer(own)) {
            admin.createTopics(List.of(new NewTopic("x-a", 4, (short) 1))).all().get();
            one.subscribe(new SubscriptionPattern("x-.*"));
            settle(List.of(one), 4);
            try (var two = consumer(own)) {
                two.subscribe(List.of("x-a"));
                settle(List.of(one, two), 2);
                var group = admin.describeConsumerGroups(List.of("svc:orders")).all().get().get("svc:orders");
                same(List.of(group.type(), group.members().size()), List.of(GroupType.CONSUMER, 2));
            }
            settle(List.of(one), 4);
            admin.createTopics(List.of(new NewTopic("x-b", 1, (short) 1))).all().get();
            settle(List.of(one), 5);
        }
    }

    static void administer() throws Exception {
        try (var admin = Admin.create(BASE)) {
            var configs = Map.of("cleanup.policy", "compact", "min.compaction.lag.ms", "86400000",
                "message.timestamp.type", "LogAppendTime", "local.retention.ms", "-2");
            var id = admin.createTopics(List.of(new NewTopic("t", 1, (short) 1).configs(configs))).topicId("t").get();
            var topic = new ConfigResource(ConfigResource.Type.TOPIC, "t");
            var stored = admin.describeConfigs(List.of(topic)).all().get().get(topic);
            configs.forEach((name, value) -> same(stored.get(name).value(), value));
            var byId = TopicCollection.ofTopicIds(List.of(id));
            var options = new DescribeTopicsOptions().includeAuthorizedOperations(true);
            var described = admin.describeTopics(byId, options).allTopicIds().get().get(id);
            same(described.authorizedOperations().contains(AclOperation.WRITE), true);
            same(admin.describeTopics(List.of("t")).allTopicNames().get().get("t").topicId(), id);

            var place = new TopicPartition("s", 0);
            var node = admin.describeCluster().nodes().get().iterator().next().id();
            var directories = admin.describeLogDirs(List.of(node)).allDescriptions().get().get(node);
            same(directories.values().iterator().next().replicaInfos().get(place).size() > 0, true);
            same(admin.describeProducers(List.of(place)).all().get().get(place).activeProducers().size(), 1);
            same(admin.listPartitionReassignments().reassignments().get(), Map.of());
            var latest = admin.listOffsets(Map.of(place, OffsetSpec.maxTimestamp())).all().get().get(place);
            same(latest.timestamp() > 0, true);

            admin.alterConsumerGroupOffsets("moved", Map.of(place, new OffsetAndMetadata(5000))).all().get();
            same(admin.listConsumerGroupOffsets("moved").partitionsToOffsetAndMetadata().get().get(place).offset(), 5000L);
            admin.deleteConsumerGroupOffsets("moved", Set.of(place)).all().get();
            same(admin.listConsumerGroupOffsets("moved").partitionsToOffsetAndMetadata().get(), Map.of());
            admin.deleteTopics(byId).all().get();
            same(admin.listTopics().names().get().contains("t"), false);
        }
    }

    static void sign_in() throws Exception {
        var login = "org.apache.kafka.common.security.scram.ScramLoginModule required username=\"mq.admin\" password=\"%s\";";
        BASE.putAll(Map.of("security.protocol", "SASL_PLAINTEXT", "sasl.jaas.config", login.formatted(System.getenv("KEY"))));
        for (var mechanism : List.of("SCRAM-SHA-256", "SCRAM-SHA-512")) {
            BASE.put("sasl.mechanism", mechanism);
            try (var producer = producer()) {
                send(producer, "s", numbers(0, 3));
            }
        }
        try (var admin = Admin.create(settings("sasl.jaas.config=" + login.formatted("wrong")))) {
            admin.listTopics().names().get();
            throw new AssertionError("a wrong key was let in");
        } catch (ExecutionException refusal) {
            same(refusal.getCause().getClass(), SaslAuthenticationException.class);
        }
    }

    static void transact() throws Exception {
        try (var admin = Admin.create(BASE); var old = producer("transactional.id=t"); var next = producer("transactional.id=t")) {
            old.initTransactions();
            old.beginTransaction();
            send(old, "s", List.of("aborted"));
            old.abortTransaction();
            old.beginTransaction();
            send(old, "s", List.of("fenced"));
            var open = admin.describeTransactions(List.of("t")).all().get().get("t");
            same(open.state(), TransactionState.ONGOING);
            same(open.topicPartitions(), Set.of(new TopicPartition("s", 0)));
            same(admin.listTransactions().all().get().size(), 1);
            next.initTransactions();
            try {
                old.commitTransaction();
                throw new AssertionError("a fenced producer committed");
            } catch (ProducerFencedException expected) {
                next.beginTransaction();
            }
            send(next, "s", List.of("committed"));
            next.commitTransaction();
        }
        consume(List.of("committed"), "isolation.level=read_committed");
    }

    /** Accepts 0, releases 1 once, and rejects 2. */
    static void share() throws Exception {
        var own = settings("group.id=workers", "share.acknowledgement.mode=explicit");
        try (var producer = producer(); var consumer = new KafkaShareConsumer<>(own, new StringDeserializer(), new StringDeserializer())) {
            send(producer, "s", numbers(0, 3));
            consumer.subscribe(List.of("s"));
            var seen = new ArrayList<String>();
            while (seen.size() < 4) {
                for (var record : consumer.poll(MOMENT)) {
                    var delivery = record.value() + "/" + record.deliveryCount().orElseThrow();
                    seen.add(delivery);
                    consumer.acknowledge(record, switch (delivery) {
                        case "1/1" -> AcknowledgeType.RELEASE;
                        case "2/1" -> AcknowledgeType.REJECT;
                        default -> AcknowledgeType.ACCEPT;
                    });
                }
                consumer.commitSync().values().forEach(it -> same(it.orElse(null), null));
            }
            same(seen, List.of("0/1", "1/1", "2/1", "1/2"));
            try (var admin = Admin.create(BASE)) {
                same(admin.describeShareGroups(List.of("workers")).all().get().get("workers").members().size(), 1);
            }
        }
    }

    /** Copies `in` to `out` until it is killed, and says when a transaction is open. */
    static void transform() {
        try (var producer = producer("transactional.id=app");
                var consumer = consumer("enable.auto.commit=false", "group.instance.id=only", "max.poll.records=50", "isolation.level=read_committed")) {
            producer.initTransactions();
            consumer.subscribe(List.of("in"));
            while (true) {
                var records = consumer.poll(MOMENT);
                if (!records.isEmpty()) {
                    producer.beginTransaction();
                    records.forEach(it -> producer.send(new ProducerRecord<>("out", it.value(), it.value())));
                    producer.flush();
                    System.out.println("open");
                    producer.sendOffsetsToTransaction(records.nextOffsets(), consumer.groupMetadata());
                    producer.commitTransaction();
                }
            }
        }
    }
}
