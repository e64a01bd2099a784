# Postgres, Kafka and walpost, for trying it out: the password is public and nothing is encrypted.
name: walpost

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=4GB]
    environment:
      POSTGRES_PASSWORD: &password example
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP, since the temporary initialization server listens only on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 60

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]

  # It waits for Kafka by itself.
  walpost:
    build:
      context: ../..
      dockerfile: deploy/container/Dockerfile
    command: [run, --init, --create-table]
    environment:
      WALPOST_POSTGRES: host=postgres user=postgres dbname=postgres
      PGPASSWORD: *password
      WALPOST_BROKERS: kafka:19092
      WALPOST_LISTEN: ":9782"
    ports: ["127.0.0.1:9782:9782"]
    depends_on:
      postgres: {condition: service_healthy}
    restart: on-failure:5
    stop_grace_period: 35s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  postgres:
  kafka:
