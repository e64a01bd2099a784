#include "walpost/relay/delivery/metadata_refresher.h"

#include "walpost/system/backoff.h"

#include <sys/param.h>

static constexpr int64_t REFRESH_INTERVAL_US = 30'000'000;
static constexpr int64_t GRACE_PERIOD_US = 2'000'000; /* a new topic is missing briefly */
static constexpr int64_t MIN_RETRY_DELAY_US = 4000;
static constexpr int64_t MAX_RETRY_DELAY_US = 1'000'000;

/* A missing topic is compared with all topics, which is costly, if it is not created promptly. */
static constexpr int64_t COLLISION_CHECK_DELAY_US = 500'000;
static constexpr int64_t COLLISION_CHECK_INTERVAL_US = 10'000'000;

/* A retry covers every unusable topic, so this keeps its share of the CPU constant. */
static constexpr int64_t RETRY_DELAY_PER_TOPIC_US = 50;

/*
 * librdkafka's cost is quadratic in its topic handles, which it never frees. So with more topics
 * than this that have no metadata, a topic gets a handle only when the cluster lists it.
 */
static constexpr size_t MAX_UNRESOLVED_HANDLE_COUNT = 64;

enum metadata_health {
    METADATA_AVAILABLE,
    METADATA_FAILING, /* for less than the grace period */
    METADATA_UNAVAILABLE,
};

struct metadata_refresher {
    const struct delivery_environment *environment;
    const struct config *config;
    struct producer *client;
    struct timer *timer;
    struct topic **topics;
    size_t topic_count;
    size_t topic_capacity;
    bool has_requested_topic;
    bool has_pending_request;
    int64_t refresh_due_us;
    int64_t retry_due_us; /* INT64_MAX if no topic awaits a retry */
    unsigned retry_count;

    enum metadata_health health;
    int64_t first_failure_us;
    struct error error;
};

static int64_t read_clock_us(const struct metadata_refresher *refresher)
{
    return refresher->environment->clock.get_monotonic_us();
}

void metadata_request_free(struct metadata_request *request)
{
    if (!request)
        return;
    free(request->topics);
    free(request->queries);
    free(request->deferred_ack_bytes);
    free(request);
}

struct metadata_refresher *metadata_refresher_new(const struct delivery_environment *environment,
                                                  const struct config *config,
                                                  struct producer *client,
                                                  struct callback on_request_due)
{
    struct metadata_refresher *refresher = memory_new(1, sizeof(*refresher));
    refresher->environment = environment;
    refresher->config = config;
    refresher->client = client;
    refresher->timer = environment->timer.create(environment->loop, on_request_due);
    refresher->refresh_due_us = read_clock_us(refresher) + REFRESH_INTERVAL_US;
    refresher->retry_due_us = INT64_MAX;
    return refresher;
}

void metadata_refresher_free(struct metadata_refresher *refresher)
{
    if (!refresher)
        return;
    refresher->environment->timer.destroy(refresher->timer);
    free(refresher->topics);
    free(refresher);
}

static void schedule_next_request(struct metadata_refresher *refresher)
{
    int64_t delay_us =
        MIN(refresher->refresh_due_us, refresher->retry_due_us) - read_clock_us(refresher);
    refresher->environment->timer.start(refresher->timer,
                                        refresher->has_requested_topic ? 0 : MAX(delay_us, 0));
}

void metadata_refresher_request_topic(struct metadata_refresher *refresher, struct topic *topic)
{
    if (topic->lookup_state == TOPIC_LOOKUP_NONE) {
        if (refresher->topic_count == refresher->topic_capacity) {
            refresher->topic_capacity = 2 * refresher->topic_capacity + 8;
            refresher->topics =
                memory_resize(refresher->topics, refresher->topic_capacity, sizeof(struct topic *));
        }
        refresher->topics[refresher->topic_count++] = topic;
        refresher->retry_count = 0;
    }
    topic->lookup_state = TOPIC_LOOKUP_REQUESTED;
    if (refresher->has_requested_topic)
        return;
    refresher->has_requested_topic = true;
    schedule_next_request(refresher);
}

void metadata_refresher_schedule_refresh(struct metadata_refresher *refresher)
{
    int64_t delay_us = refresher->health == METADATA_AVAILABLE ? 0 : MAX_RETRY_DELAY_US;
    refresher->refresh_due_us = MIN(refresher->refresh_due_us, read_clock_us(refresher) + delay_us);
    schedule_next_request(refresher);
}

static void create_handle(const struct metadata_refresher *refresher, struct topic *topic)
{
    topic->producer_handle =
        refresher->environment->producer.create_topic_handle(refresher->client, topic->name);
}

static size_t count_unresolved_topics(const struct metadata_refresher *refresher)
{
    size_t count = 0;
    for (size_t i = 0; i < refresher->topic_count; i++)
        count += refresher->topics[i]->partition_count == 0;
    return count;
}

static bool is_included(const struct metadata_request *request, const struct topic *topic)
{
    return topic->lookup_state == TOPIC_LOOKUP_REQUESTED ||
           (topic->lookup_state == TOPIC_LOOKUP_RETRYING ? request->is_retry
                                                         : request->is_periodic);
}

struct metadata_request *metadata_refresher_start_request(struct metadata_refresher *refresher)
{
    if (refresher->has_pending_request)
        return nullptr;
    int64_t now_us = read_clock_us(refresher);
    struct metadata_request *request = memory_new(1, sizeof(*request));
    request->is_periodic = now_us >= refresher->refresh_due_us;
    request->is_retry = now_us >= refresher->retry_due_us;
    if (request->is_periodic)
        refresher->refresh_due_us = now_us + REFRESH_INTERVAL_US;
    if (request->is_retry)
        refresher->retry_due_us = INT64_MAX;
    refresher->has_pending_request = true;
    refresher->has_requested_topic = false;

    size_t count = 0;
    for (size_t i = 0; i < refresher->topic_count; i++)
        count += is_included(request, refresher->topics[i]);
    request->topics = memory_new(count, sizeof(struct topic *));
    request->queries = memory_new(count, sizeof(*request->queries));
    request->deferred_ack_bytes = memory_new(count, sizeof(size_t));
    bool may_create_handles = count_unresolved_topics(refresher) <= MAX_UNRESOLVED_HANDLE_COUNT;
    for (size_t i = 0; i < refresher->topic_count; i++) {
        struct topic *topic = refresher->topics[i];
        if (!is_included(request, topic))
            continue;
        if (!topic->producer_handle && may_create_handles)
            create_handle(refresher, topic);
        size_t index = request->topic_count++;
        request->topics[index] = topic;
        request->deferred_ack_bytes[index] = topic->deferred_acks.size;
        request->queries[index] = (struct topic_query){
            .name = topic->name,
            .handle = topic->producer_handle,
            .checks_collision = topic->history.missing_since_us != 0 &&
                                now_us >= topic->history.collision_check_due_us,
            .is_awaited = topic->lookup_state != TOPIC_LOOKUP_IDLE,
            .has_deferred_acks = topic->deferred_acks.size > 0};
        topic->lookup_state = TOPIC_LOOKUP_IDLE;
    }
    return request;
}

/* The only function that changes the health. `err` is nullptr if everything is available. */
static void update_health(struct metadata_refresher *refresher, const struct error *err)
{
    const struct delivery_environment *environment = refresher->environment;
    if (!err) {
        if (refresher->health == METADATA_UNAVAILABLE)
            environment->log.write(LOG_LEVEL_INFO,
                                   "Kafka and the topics in use are available again");
        refresher->health = METADATA_AVAILABLE;
        return;
    }
    int64_t now_us = read_clock_us(refresher);
    if (refresher->health == METADATA_AVAILABLE) {
        refresher->health = METADATA_FAILING;
        refresher->first_failure_us = now_us;
        refresher->retry_count = 0;
    } else if (now_us - refresher->first_failure_us >= GRACE_PERIOD_US) {
        refresher->health = METADATA_UNAVAILABLE;
        refresher->error = *err;
        environment->log.write_error(LOG_LEVEL_WARNING, err);
    }
}

/* Returns false if the records that the producer has for `topic` cannot be delivered to it. */
static bool check_topic_identity(const struct topic *topic, const struct topic_query *query,
                                 struct error *err)
{
    if (query->is_missing && topic->partition_count > 0) {
        error_write(err, ERROR_UNAVAILABLE, "topic \"%s\" was deleted", topic->name);
        return error_set_hint(err, "Its records are lost with it. Undelivered events are read "
                                   "again, and are sent when the topic exists.");
    }
    if (query->partition_count > 0 && query->partition_count < topic->partition_count) {
        error_write(err, ERROR_UNAVAILABLE,
                    "topic \"%s\" was recreated, and has shrunk from %d to %d partitions",
                    topic->name, topic->partition_count, query->partition_count);
        return error_set_hint(err, "Keys move to other partitions. Undelivered events are read "
                                   "again, and are sent to their new partitions.");
    }
    if (query->partition_count > 0 && query->partition_count < topic->min_partition_count)
        return error_set(err, ERROR_UNAVAILABLE,
                         "topic \"%s\" has %d partitions, but a queued event names partition %d",
                         topic->name, query->partition_count, topic->min_partition_count - 1);
    return true;
}

/* Returns false when a collision is found, since queued events must be read again. */
static bool update_collision_status(struct topic *topic, const struct topic_query *query,
                                    int64_t now_us, struct error *err)
{
    struct topic_history *history = &topic->history;
    history->collision_check_due_us = now_us + COLLISION_CHECK_INTERVAL_US;
    if (query->has_colliding_name == history->has_colliding_name)
        return true;
    history->rejects_events = history->has_colliding_name = query->has_colliding_name;
    if (!query->has_colliding_name)
        return true;
    error_write(err, ERROR_UNAVAILABLE, COLLIDING_TOPIC_FORMAT, topic->name);
    return error_set_hint(err,
                          "Its events are bad events. --topic-regex can give them another topic.");
}

/* Returns false when --missing-topic-timeout expires, since queued events must be read again. */
static bool update_missing_status(const struct metadata_refresher *refresher, struct topic *topic,
                                  const struct topic_query *query, struct error *err)
{
    struct topic_history *history = &topic->history;
    if (!query->is_missing) {
        topic->is_missing = false;
        if (query->partition_count > 0 || history->rejects_events) {
            history->missing_since_us = 0;
            history->rejects_events = history->has_colliding_name = false;
        }
        return true;
    }
    int64_t now_us = read_clock_us(refresher);
    if (history->missing_since_us == 0) {
        history->missing_since_us = now_us;
        history->collision_check_due_us = now_us + COLLISION_CHECK_DELAY_US;
    }
    if (query->checks_collision && !update_collision_status(topic, query, now_us, err))
        return false;
    topic->is_missing |= history->rejects_events || refresher->health == METADATA_UNAVAILABLE;
    int64_t timeout_ms = refresher->config->delivery.missing_topic_timeout_ms;
    if (timeout_ms == 0 || history->rejects_events ||
        now_us - history->missing_since_us < timeout_ms * 1000)
        return true;
    history->rejects_events = true;
    error_write(err, ERROR_UNAVAILABLE,
                "topic \"%s\" has been missing for longer than --missing-topic-timeout",
                topic->name);
    return error_set_hint(err, "Its events are dead-lettered until it exists. Create it, and run "
                               "`walpost dead-letters requeue`.");
}

static void warn_about_replication(const struct metadata_refresher *refresher, struct topic *topic)
{
    struct error warning;
    error_write_warning(
        &warning, "topic \"%s\" has one replica, so acknowledged events are lost with one disk",
        topic->name);
    error_write_hint(&warning, "Add replicas with kafka-reassign-partitions.sh.");
    refresher->environment->log.write_error(LOG_LEVEL_WARNING, &warning);
    topic->history.has_replication_warning = true;
}

/* Returns false if the producer must be replaced. */
static bool apply_response(struct metadata_refresher *refresher, struct topic *topic,
                           struct topic_query *query, struct error *err)
{
    if (!check_topic_identity(topic, query, err) ||
        !update_missing_status(refresher, topic, query, err))
        return false;
    if (query->is_under_replicated && !topic->history.has_replication_warning)
        warn_about_replication(refresher, topic);
    if (query->partition_count > 0 && !query->handle) {
        create_handle(refresher, topic);
        metadata_refresher_request_topic(refresher, topic);
        refresher->retry_count = 0;
        query->partition_count = 0;
    }
    return true;
}

static void schedule_retry(struct metadata_refresher *refresher,
                           const struct metadata_request *request)
{
    size_t unusable_count = 0;
    bool is_any_topic_blocking = false;
    for (size_t i = 0; i < refresher->topic_count; i++) {
        const struct topic *topic = refresher->topics[i];
        if (topic->lookup_state != TOPIC_LOOKUP_RETRYING)
            continue;
        unusable_count++;
        is_any_topic_blocking |= !topic->history.rejects_events;
    }
    bool has_response = request->result != LOOKUP_NO_RESPONSE;
    if (has_response && !is_any_topic_blocking)
        update_health(refresher, nullptr);
    else if (request->result != LOOKUP_USABLE)
        update_health(refresher, &request->err);

    int64_t delay_us =
        MAX(backoff_compute(MIN_RETRY_DELAY_US, MAX_RETRY_DELAY_US, refresher->retry_count / 2),
            (int64_t)unusable_count * RETRY_DELAY_PER_TOPIC_US);
    int64_t due_us = read_clock_us(refresher) + delay_us;
    refresher->retry_count += request->result != LOOKUP_USABLE;
    if (unusable_count > 0)
        refresher->retry_due_us = MIN(refresher->retry_due_us, due_us);
    if (!has_response)
        refresher->refresh_due_us = MIN(refresher->refresh_due_us, due_us);
}

bool metadata_refresher_finish_request(struct metadata_refresher *refresher,
                                       struct metadata_request *request)
{
    refresher->has_pending_request = false;
    bool is_producer_usable = request->result != LOOKUP_FATAL;
    for (size_t i = 0; request->result != LOOKUP_FATAL && i < request->topic_count; i++) {
        struct topic *topic = request->topics[i];
        struct topic_query *query = &request->queries[i];
        if (request->result == LOOKUP_NO_RESPONSE)
            query->partition_count = 0;
        else
            is_producer_usable &= apply_response(refresher, topic, query, &request->err);
        if (query->is_awaited && query->partition_count == 0 &&
            topic->lookup_state == TOPIC_LOOKUP_IDLE)
            topic->lookup_state = TOPIC_LOOKUP_RETRYING;
    }
    if (!is_producer_usable)
        return false;
    schedule_retry(refresher, request);
    schedule_next_request(refresher);
    return true;
}

const struct error *metadata_refresher_get_error(const struct metadata_refresher *refresher)
{
    return refresher->health == METADATA_UNAVAILABLE ? &refresher->error : nullptr;
}
