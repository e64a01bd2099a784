#include "walpost/observability/metrics.h"

#include "walpost/observability/printable.h"
#include "walpost/util/string.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>
#include <uthash.h>

static constexpr int MAX_TOPICS = 200;

/* Not a name that a topic can have. */
#define OTHER_TOPICS "(other)"

static const int64_t LATENCY_BOUNDS_US[] = {
    1000,    2500,    5000,    10000,    25000,    50000,    100000,    250000,     500000,
    1000000, 2500000, 5000000, 10000000, 30000000, 60000000, 300000000, 3600000000,
};

static const char *const STATE_NAMES[] = {
    [RELAY_CONNECTING] = "connecting", [RELAY_STANDBY] = "standby", [RELAY_STREAMING] = "streaming",
    [RELAY_DRAINING] = "draining",     [RELAY_HALTED] = "halted",
};

struct topic_metrics {
    char *label;
    struct topic_counters counters;
    UT_hash_handle hh;
};

struct metrics {
    char *slot_label; /* the label that every sample has */
    time_t start_time;
    uint64_t latency_buckets[ARRAY_LENGTH(LATENCY_BOUNDS_US) + 1];
    double latency_sum_us;
    struct topic_metrics *topics_by_label;
    size_t topic_count;
    struct topic_metrics topics[MAX_TOPICS + 1]; /* the last aggregates all further topics */
};

const char *relay_state_get_name(enum relay_state state)
{
    return STATE_NAMES[state];
}

static char *format_label(const char *name, const char *value)
{
    AUTO(buffer) struct buffer escaped = {};
    printable_append_string(&escaped, value, "\\n");
    struct buffer label = {};
    buffer_printf(&label, "%s=\"", name);
    for (size_t i = 0; i < escaped.size; i++) {
        if (escaped.data[i] == '"' || escaped.data[i] == '\\')
            buffer_append_string(&label, "\\");
        buffer_append(&label, &escaped.data[i], 1);
    }
    buffer_append_string(&label, "\"");
    return buffer_take_string(&label);
}

struct metrics *metrics_new(const char *slot)
{
    struct metrics *metrics = memory_new(1, sizeof(*metrics));
    metrics->slot_label = format_label("slot", slot);
    metrics->start_time = time(nullptr);
    return metrics;
}

void metrics_free(struct metrics *metrics)
{
    if (!metrics)
        return;
    HASH_CLEAR(hh, metrics->topics_by_label);
    for (size_t i = 0; i < metrics->topic_count; i++)
        free(metrics->topics[i].label);
    free(metrics->slot_label);
    free(metrics);
}

struct topic_counters *metrics_get_topic_counters(struct metrics *metrics, const char *topic)
{
    AUTO(string) char *label = format_label("topic", topic);
    struct topic_metrics *entry;
    HASH_FIND_STR(metrics->topics_by_label, label, entry);
    if (entry)
        return &entry->counters;
    if (metrics->topic_count > MAX_TOPICS)
        return &metrics->topics[MAX_TOPICS].counters;

    entry = &metrics->topics[metrics->topic_count++];
    entry->label = format_label("topic", metrics->topic_count > MAX_TOPICS ? OTHER_TOPICS : topic);
    HASH_ADD_KEYPTR(hh, metrics->topics_by_label, entry->label, strlen(entry->label), entry);
    return &entry->counters;
}

void metrics_observe_latency(struct metrics *metrics, int64_t latency_us)
{
    size_t bucket = 0;
    while (bucket < ARRAY_LENGTH(LATENCY_BOUNDS_US) && latency_us > LATENCY_BOUNDS_US[bucket])
        bucket++;
    metrics->latency_buckets[bucket]++;
    /* The commit time comes from the database's clock, which may be ahead of the local one. */
    if (latency_us > 0)
        metrics->latency_sum_us += (double)latency_us;
}

struct metrics_writer {
    struct buffer *out;
    const char *slot_label;
    const char *family_name; /* the one being written */
};

static void write_family(struct metrics_writer *writer, const char *type, const char *name,
                         const char *help)
{
    writer->family_name = name;
    buffer_printf(writer->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

/* `label` may be empty. Prometheus keeps a double, whatever is sent. */
static void write_sample(const struct metrics_writer *writer, const char *suffix, const char *label,
                         double value)
{
    buffer_printf(writer->out, "%s%s{%s%s%s} %.16g\n", writer->family_name, suffix,
                  writer->slot_label, *label ? "," : "", label, value);
}

static void write_counter(struct metrics_writer *writer, const char *name, double value,
                          const char *help)
{
    write_family(writer, "counter", name, help);
    write_sample(writer, "", "", value);
}

/* An unknown (negative) value has no sample, so that no alert or graph uses it. */
static void write_gauge(struct metrics_writer *writer, const char *name, double value,
                        const char *help)
{
    write_family(writer, "gauge", name, help);
    if (value >= 0)
        write_sample(writer, "", "", value);
}

static void render_state(struct metrics_writer *writer, const struct relay_gauges *gauges)
{
    write_family(writer, "gauge", "walpost_build_info",
                 "Always 1. The version label is the walpost version.");
    write_sample(writer, "", "version=\"" WALPOST_VERSION "\"", 1);
    write_family(writer, "gauge", "walpost_state",
                 "1 for the current state of the relay, otherwise 0.");
    for (size_t state = 0; state < ARRAY_LENGTH(STATE_NAMES); state++) {
        AUTO(string) char *label = format_label("state", STATE_NAMES[state]);
        write_sample(writer, "", label, state == gauges->state);
    }
    write_gauge(writer, "walpost_ready", !gauges->not_ready_reason,
                "1 if the relay can deliver or is a healthy standby relay.");
}

static void render_topics(struct metrics_writer *writer, const struct metrics *metrics)
{
    write_family(writer, "counter", "walpost_events_total", "Events that Kafka has acknowledged.");
    for (size_t i = 0; i < metrics->topic_count; i++)
        write_sample(writer, "", metrics->topics[i].label,
                     (double)metrics->topics[i].counters.events);
    write_family(writer, "counter", "walpost_event_bytes_total",
                 "Size of the events that Kafka has acknowledged, before compression.");
    for (size_t i = 0; i < metrics->topic_count; i++)
        write_sample(writer, "", metrics->topics[i].label,
                     (double)metrics->topics[i].counters.bytes);
}

static void render_latency(struct metrics_writer *writer, const struct metrics *metrics)
{
    write_family(writer, "histogram", "walpost_delivery_latency_seconds",
                 "Time from an event's commit to Kafka's acknowledgement.");
    uint64_t total = 0;
    for (size_t i = 0; i < ARRAY_LENGTH(LATENCY_BOUNDS_US); i++) {
        AUTO(string) char *label = string_format("le=\"%g\"", (double)LATENCY_BOUNDS_US[i] / 1e6);
        total += metrics->latency_buckets[i];
        write_sample(writer, "_bucket", label, (double)total);
    }
    total += metrics->latency_buckets[ARRAY_LENGTH(LATENCY_BOUNDS_US)];
    write_sample(writer, "_bucket", "le=\"+Inf\"", (double)total);
    write_sample(writer, "_sum", "", metrics->latency_sum_us / 1e6);
    write_sample(writer, "_count", "", (double)total);
}

static void render_gauges(struct metrics_writer *writer, const struct relay_gauges *gauges)
{
    write_gauge(
        writer, "walpost_oldest_undelivered_age_seconds",
        (double)gauges->oldest_undelivered_age_us / 1e6,
        "Time since the commit of the oldest event that was read and is not yet delivered.");
    write_gauge(writer, "walpost_slot_lag_bytes", (double)gauges->lag_bytes,
                "WAL between the slot's confirmed position and the end of the WAL.");
    write_gauge(writer, "walpost_slot_retained_bytes", (double)gauges->retained_bytes,
                "WAL that Postgres retains for the slot.");
    write_gauge(writer, "walpost_slot_room_bytes", (double)gauges->safe_wal_bytes,
                "WAL that may still be written before Postgres invalidates the slot.");
    write_gauge(writer, "walpost_outbox_table_bytes", (double)gauges->table_bytes,
                "Size of the outbox tables on disk.");
    write_gauge(writer, "walpost_buffer_bytes", (double)gauges->buffer_bytes,
                "Memory used by buffered events.");
    write_gauge(writer, "walpost_buffer_limit_bytes", (double)gauges->buffer_limit_bytes,
                "The value of --max-buffer.");
}

static void render_counters(struct metrics_writer *writer, const struct relay_counters *counters)
{
    write_counter(writer, "walpost_dead_letters_total", (double)counters->dead_letters,
                  "Bad events sent to the dead-letter topic.");
    write_counter(writer, "walpost_ignored_messages_total", (double)counters->ignored_messages,
                  "Logical messages skipped because they were not transactional.");
    write_counter(writer, "walpost_postgres_reconnects_total",
                  (double)counters->postgres_reconnects,
                  "Reconnections of the Postgres replication stream.");
    write_counter(writer, "walpost_kafka_recoveries_total", (double)counters->kafka_recoveries,
                  "Replacements of the Kafka producer after a failed delivery.");
    write_counter(writer, "walpost_kafka_transactions_total", (double)counters->kafka_transactions,
                  "Kafka transactions committed.");
}

static double read_resident_bytes(void)
{
    char text[128] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file)
        return -1;
    const char *resident_pages = fgets(text, sizeof(text), file) ? strchr(text, ' ') : nullptr;
    fclose(file);
    return resident_pages ? strtod(resident_pages, nullptr) * (double)sysconf(_SC_PAGESIZE) : -1;
}

static void render_process(struct metrics_writer *writer, const struct metrics *metrics)
{
    write_counter(writer, "process_cpu_seconds_total", (double)clock() / CLOCKS_PER_SEC,
                  "User and system CPU time spent.");
    write_gauge(writer, "process_resident_memory_bytes", read_resident_bytes(), "Resident memory.");
    write_gauge(writer, "process_start_time_seconds", (double)metrics->start_time,
                "Start time of the process since the Unix epoch.");
}

void metrics_render(const struct metrics *metrics, const struct relay_gauges *gauges,
                    struct buffer *out)
{
    struct metrics_writer writer = {.out = out, .slot_label = metrics->slot_label};
    render_state(&writer, gauges);
    render_topics(&writer, metrics);
    render_latency(&writer, metrics);
    render_gauges(&writer, gauges);
    render_counters(&writer, &gauges->counters);
    render_process(&writer, metrics);
}
