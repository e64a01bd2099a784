/*
 * The benchmark's read_committed consumer. It is C so that it does not distort what it measures.
 *
 * It reads topics PREFIX0, PREFIX1, ... until it has seen events 0 to EVENTS - 1, or nothing comes
 * for half a minute, and prints what it found as JSON. A payload starts {"n": N, "t": T, where T
 * is the time of the insert in microseconds. Events with a negative N are for warm-up.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <err.h>
#include <librdkafka/rdkafka.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static constexpr int IDLE_TIMEOUT_MS = 30'000;

struct probe_stats {
    int64_t events;
    int64_t keys;        /* Event N has key N % keys. Zero if the order is not known. */
    int64_t *latency_us; /* By event; zero until it is seen. */
    int64_t *latest;     /* By key. */
    int64_t seen, duplicates, out_of_order;
    bool primed;
};

static int64_t parse_number(const char *text)
{
    return strtoll(text, nullptr, 10);
}

static int64_t get_wall_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* The payload may be wrapped, escaped or compacted. It still starts with "n", and "t" follows. */
static const char *find_payload(const rd_kafka_message_t *message)
{
    const char *found = memmem(message->payload, message->len, "{\"n\":", 5);
    return found ? found : memmem(message->payload, message->len, "{\\\"n\\\":", 7);
}

static void count_message(struct probe_stats *stats, const rd_kafka_message_t *message)
{
    static const char digits[] = "-0123456789";
    char head[64] = {};
    const char *payload = find_payload(message);
    if (!payload ||
        (const char *)message->payload + message->len - payload < (ptrdiff_t)sizeof head)
        errx(1, "a payload is not one that was written");
    memcpy(head, payload, sizeof head - 1);
    char *rest = nullptr;
    int64_t n = strtoll(head + strcspn(head, digits), &rest, 10);
    if (n >= stats->events)
        errx(1, "a payload is not one that was written");

    if (n < 0) {
        if (!stats->primed)
            warnx("primed");
        stats->primed = true;
    } else if (stats->latency_us[n]) {
        stats->duplicates++;
    } else {
        int64_t latency_us = get_wall_us() - parse_number(rest + strcspn(rest, digits));
        stats->latency_us[n] = latency_us > 0 ? latency_us : 1;
        stats->seen++;
        if (stats->keys) {
            stats->out_of_order += n < stats->latest[n % stats->keys];
            stats->latest[n % stats->keys] = n;
        }
    }
}

static rd_kafka_t *open_consumer(const char *brokers)
{
    const char *const settings[][2] = {
        {"bootstrap.servers", brokers},
        {"group.id", "probe"},
        {"enable.auto.commit", "false"},
        {"isolation.level", "read_committed"},
        {"fetch.wait.max.ms", "100"},
        {"fetch.error.backoff.ms", "10"},
        {"socket.nagle.disable", "true"},
        /* A full queue makes the consumer back off for a second. */
        {"queued.min.messages", "10000000"},
        {"queued.max.messages.kbytes", "1048576"},
    };
    char reason[256];
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        if (rd_kafka_conf_set(conf, settings[i][0], settings[i][1], reason, sizeof reason))
            errx(1, "%s", reason);
    rd_kafka_t *consumer = rd_kafka_new(RD_KAFKA_CONSUMER, conf, reason, sizeof reason);
    if (!consumer)
        errx(1, "%s", reason);
    return consumer;
}

static void assign_partitions(rd_kafka_t *consumer, const char *prefix, int topics, int partitions)
{
    rd_kafka_topic_partition_list_t *list = rd_kafka_topic_partition_list_new(topics * partitions);
    for (int topic = 0; topic < topics; topic++) {
        char name[256];
        (void)snprintf(name, sizeof name, "%s%d", prefix, topic);
        for (int partition = 0; partition < partitions; partition++)
            rd_kafka_topic_partition_list_add(list, name, partition)->offset = 0;
    }
    if (rd_kafka_assign(consumer, list))
        errx(1, "could not assign the partitions");
    rd_kafka_topic_partition_list_destroy(list);
}

static int compare_latencies(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left;
    int64_t b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The first tenth of the events are left out of the latencies, as warm-up. */
static void print_report(struct probe_stats *stats)
{
    int64_t *measured = stats->latency_us + stats->events / 10;
    size_t size = (size_t)(stats->events - stats->events / 10);
    qsort(measured, size, sizeof *measured, compare_latencies);
    printf("{\"lost\": %jd, \"duplicates\": %jd, \"out_of_order\": %jd, "
           "\"p50_us\": %jd, \"p99_us\": %jd}\n",
           stats->events - stats->seen, stats->duplicates, stats->out_of_order, measured[size / 2],
           measured[size * 99 / 100]);
}

int main(int argc, char **argv)
{
    if (argc != 7)
        errx(1, "usage: probe BROKERS PREFIX TOPICS PARTITIONS EVENTS KEYS");
    struct probe_stats stats = {.events = parse_number(argv[5]), .keys = parse_number(argv[6])};
    stats.latency_us = calloc((size_t)(stats.events + stats.keys), sizeof *stats.latency_us);
    if (!stats.latency_us)
        err(1, "calloc");
    stats.latest = stats.latency_us + stats.events;

    rd_kafka_t *consumer = open_consumer(argv[1]);
    assign_partitions(consumer, argv[2], (int)parse_number(argv[3]), (int)parse_number(argv[4]));
    while (stats.seen < stats.events) {
        rd_kafka_message_t *message = rd_kafka_consumer_poll(consumer, IDLE_TIMEOUT_MS);
        if (!message)
            break;
        if (!message->err)
            count_message(&stats, message);
        rd_kafka_message_destroy(message);
    }
    print_report(&stats);
    free(stats.latency_us);
    return 0;
}
