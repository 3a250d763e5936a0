import java.util.HashMap;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Usage: MeasureTransactions BOOTSTRAP SIZE plain|transactional. Prints the records stored in a second. */
public final class MeasureTransactions {
    private static final long MILLISECOND = 1_000_000;

    private MeasureTransactions() {}

    public static void main(String[] arguments) {
        var settings = new HashMap<String, Object>();
        settings.put("bootstrap.servers", arguments[0]);
        var isTransactional = arguments[2].equals("transactional");
        if (isTransactional) {
            settings.put("transactional.id", "measure");
        }
        try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer())) {
            if (isTransactional) {
                producer.initTransactions();
            }
            var record = new ProducerRecord<byte[], byte[]>("measure", new byte[Integer.parseInt(arguments[1])]);
            // The first turn is for the JVM's compiler.
            rate(producer, record, isTransactional);
            System.out.println(rate(producer, record, isTransactional));
        }
    }

    private static long rate(KafkaProducer<byte[], byte[]> producer, ProducerRecord<byte[], byte[]> record, boolean isTransactional) {
        var stored = new AtomicLong();
        var start = System.nanoTime();
        while (System.nanoTime() - start < 3000 * MILLISECOND) {
            if (isTransactional) {
                producer.beginTransaction();
            }
            for (var begun = System.nanoTime(); System.nanoTime() - begun < 100 * MILLISECOND; ) {
                producer.send(record, (place, failure) -> stored.addAndGet(failure == null ? 1 : 0));
            }
            if (isTransactional) {
                producer.commitTransaction();
            }
        }
        producer.flush();
        return stored.get() * 1000 * MILLISECOND / (System.nanoTime() - start);
    }
}
