# One broker for this machine alone, with HTTP, Kafka and AMQP. See docs/installing.md.
name: mq
services:
  mq:
    build:
      context: ..
      dockerfile: Support/Containerfile
    command:
      - serve
      - --data-dir=/var/lib/mq
      - --listen=0.0.0.0:9101
      - --kafka-listen=0.0.0.0:9092
      - --amqp-listen=0.0.0.0:5672
      - --kafka-advertise=${MQ_KAFKA_ADVERTISE:-localhost:9092}
      - --auth-mode=api-key
      - --admin-key-file=/run/secrets/admin-key
      # The ports are published only on loopback.
      - --allow-plain-http
      - --metrics-exposure=http
    ports:
      - 127.0.0.1:9101:9101
      - 127.0.0.1:9092:9092
      - 127.0.0.1:5672:5672
    volumes:
      - data:/var/lib/mq
    secrets:
      - admin-key
    healthcheck:
      test: [CMD, mq, cli, ready]
      interval: 10s
    restart: unless-stopped
    stop_grace_period: 20s

volumes:
  data:

secrets:
  admin-key:
    environment: MQ_API_KEY
