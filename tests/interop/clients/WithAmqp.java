// Usage: WithAmqp ADDRESS SCENE

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import java.io.IOException;
import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

public final class WithAmqp {
    private static void expect(Object found, Object expected) {
        if (!expected.equals(found)) throw new AssertionError("found " + found + ", and not " + expected);
    }

    private static AMQP.BasicProperties with(Map<String, Object> headers) {
        return new AMQP.BasicProperties.Builder().deliveryMode(2).headers(headers).build();
    }

    private static BlockingQueue<Delivery> consume(Channel channel, String queue, Map<String, Object> arguments)
            throws IOException {
        var deliveries = new LinkedBlockingQueue<Delivery>();
        channel.basicQos(10);
        channel.basicConsume(queue, false, arguments, (tag, it) -> deliveries.add(it), tag -> {});
        return deliveries;
    }

    private static void work(Channel channel, int from, int to) throws Exception {
        var deliveries = consume(channel, "jobs", Map.of());
        for (int number = from; number < to; number++) {
            var delivery = deliveries.poll(60, TimeUnit.SECONDS);
            expect(delivery.getProperties().getHeaders(), Map.of("n", number));
            channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
        }
    }

    private static void first(Channel channel) throws Exception {
        channel.queueDeclare("jobs", true, false, false, null);
        channel.confirmSelect();
        for (int number = 0; number < 100; number++) {
            channel.basicPublish("", "jobs", with(Map.of("n", number)), new byte[0]);
        }
        channel.waitForConfirmsOrDie(60_000);
        work(channel, 0, 60);
    }

    private static void features(Channel channel) throws Exception {
        channel.queueDeclare("log", true, false, false, Map.of("x-queue-type", "stream"));
        var typed = List.<Object>of((byte) -1, (short) 2, 3, 4L, 0.5f, 0.25, true, new Date(7000));
        channel.txSelect();
        channel.basicPublish("", "log", null, "rolled back".getBytes());
        channel.txRollback();
        channel.basicPublish("", "log", with(Map.of("typed", typed)), "kept".getBytes());
        channel.txCommit();
        var delivery = consume(channel, "log", Map.of("x-stream-offset", new Date(0))).poll(60, TimeUnit.SECONDS);
        expect(delivery.getProperties().getHeaders(), Map.of("typed", typed, "x-stream-offset", 0L));
        try {
            channel.queueDeclarePassive("absent");
        } catch (IOException closed) {
            expect(((AMQP.Channel.Close) channel.getCloseReason().getReason()).getReplyCode(), 404);
        }
        expect(channel.isOpen(), false);
    }

    public static void main(String[] args) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri("amqp://" + args[0]);
        try (Connection connection = factory.newConnection()) {
            var channel = connection.createChannel();
            switch (args[1]) {
                case "first" -> first(channel);
                case "second" -> work(channel, 60, 100);
                default -> features(channel);
            }
            if (channel.isOpen()) channel.close();
        }
    }
}
