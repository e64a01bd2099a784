#include "walpost/policy/admission.h"

#include "walpost/protocol/pg_type.h"

#include <sys/param.h>

/* Kafka's framing of a batch of one record: its minimum, its maximum, and more for each header. */
static constexpr size_t MIN_FRAMING_BYTES = 68;
static constexpr size_t MAX_FRAMING_BYTES = 96;
static constexpr size_t HEADER_FRAMING_BYTES = 10;

/* Few topics reject a smaller record, so it does not justify a request for the topic's limits. */
static constexpr size_t MAX_UNCHECKED_BYTES = 16384;

/* A dead letter may have this multiple of --max-event-size, in Postgres's text form. */
static constexpr size_t DEAD_LETTER_SIZE_FACTOR = 3;

/* A request to Kafka on behalf of the row at `position`. All zeros is no request. */
struct pending_request {
    struct position position;
    const struct topic *topic;
    bool has_response;
};

struct admission {
    struct admission_dependencies dependencies;
    size_t max_batch_bytes;
    bool is_compressed;

    struct pending_request metadata_request;
    struct pending_request limits_request;
    size_t pending_limits_count; /* responses arrive in order, so the last is for that request */
    struct topic_limits limits;
    struct blocked_event blocked_event;
    const struct topic *required_topic;

    bool is_isolating;
};

struct admission *admission_new(const struct admission_dependencies *dependencies)
{
    struct admission *admission = memory_new(1, sizeof(*admission));
    admission->dependencies = *dependencies;
    return admission;
}

void admission_free(struct admission *admission)
{
    free(admission);
}

void admission_reset(struct admission *admission)
{
    *admission = (struct admission){.dependencies = admission->dependencies,
                                    .required_topic = admission->required_topic};
}

void admission_set_producer_limits(struct admission *admission, size_t max_batch_bytes,
                                   bool is_compressed)
{
    admission->max_batch_bytes = max_batch_bytes;
    admission->is_compressed = is_compressed;
}

/* Returns false if the request for this position was started before. */
static bool start_request(struct pending_request *request, const struct topic *topic,
                          struct position position)
{
    if (position_equal(request->position, position))
        return false;
    *request = (struct pending_request){.position = position, .topic = topic};
    return true;
}

/* The record names a partition that the topic is not known to have. */
static enum admission_decision classify_unknown_partition(struct admission *admission,
                                                          const struct admission_result *result,
                                                          struct position position,
                                                          struct error *err)
{
    const struct topic *topic = result->topic;
    if (topic->partition_count == 0)
        return ADMISSION_WAIT;
    /* Partitions may have been added since the metadata was fetched. */
    if (start_request(&admission->metadata_request, topic, position))
        return ADMISSION_REFRESH_METADATA;
    if (!admission->metadata_request.has_response)
        return ADMISSION_WAIT;
    error_write(err, ERROR_BAD_EVENT, "topic \"%s\" has no partition %d: its partition count is %d",
                topic->name, result->record.partition, topic->partition_count);
    return ADMISSION_REJECT;
}

static enum admission_decision classify_size(const struct admission *admission,
                                             struct admission_result *result, struct error *err)
{
    struct topic *topic = result->topic;
    size_t limit_bytes = admission->limits.max_message_bytes;
    bool is_decidable = limit_bytes != 0 && !admission->is_compressed;
    if (is_decidable)
        topic->max_batch_bytes = MIN(topic->max_batch_bytes, limit_bytes);
    else
        topic->max_accepted_bytes = MAX(topic->max_accepted_bytes, admission->max_batch_bytes);

    size_t size_bytes = record_get_size(&result->record);
    size_t framing_bytes = MAX_FRAMING_BYTES + result->record.header_count * HEADER_FRAMING_BYTES;
    if (size_bytes + framing_bytes <= limit_bytes) {
        topic->max_accepted_bytes = MAX(topic->max_accepted_bytes, limit_bytes - framing_bytes);
        return ADMISSION_SEND;
    }
    if (!is_decidable || size_bytes + MIN_FRAMING_BYTES <= limit_bytes) {
        /* Only the broker can decide. */
        result->is_isolated |= size_bytes > topic->max_accepted_bytes;
        return ADMISSION_SEND;
    }
    error_write(err, ERROR_BAD_EVENT,
                "the record is too large for topic \"%s\": %zu bytes, and max.message.bytes is %zu",
                topic->name, size_bytes + MIN_FRAMING_BYTES, limit_bytes);
    return ADMISSION_REJECT;
}

/* The limits are fetched for each record that may violate them, so that a change applies at once.
 */
static enum admission_decision classify_by_limits(struct admission *admission,
                                                  struct admission_result *result,
                                                  struct position position, struct error *err)
{
    struct topic *topic = result->topic;
    if (topic->partition_count == 0 &&
        record_get_size(&result->record) > admission->max_batch_bytes)
        return ADMISSION_WAIT;
    if (start_request(&admission->limits_request, topic, position)) {
        admission->pending_limits_count++;
        return ADMISSION_FETCH_LIMITS;
    }
    if (admission->pending_limits_count > 0)
        return ADMISSION_WAIT;
    topic->may_accept_null_key = !admission->limits.is_compacted;
    if (result->record.key.data || topic->may_accept_null_key)
        return classify_size(admission, result, err);
    error_write(err, ERROR_BAD_EVENT, "the key is null, and compacted topic \"%s\" needs a key",
                topic->name);
    return ADMISSION_REJECT;
}

/* The record is queued with no check of its size or partition, so that other topics proceed. */
static enum admission_decision classify_missing_topic(const struct topic *topic, struct error *err)
{
    if (!topic->history.rejects_events)
        return ADMISSION_SEND;
    if (!topic->is_missing)
        return ADMISSION_WAIT; /* it may have been created since the previous producer's lookup */
    if (topic->history.has_colliding_name)
        error_write(err, ERROR_BAD_EVENT, COLLIDING_TOPIC_FORMAT, topic->name);
    else
        error_write(err, ERROR_BAD_EVENT,
                    "topic \"%s\" has been missing for longer than --missing-topic-timeout",
                    topic->name);
    return ADMISSION_REJECT;
}

static bool needs_limits(const struct admission *admission, const struct admission_result *result)
{
    const struct topic *topic = result->topic;
    size_t size_bytes = record_get_size(&result->record);
    if (!result->record.key.data && !topic->may_accept_null_key)
        return true;
    /* A topic that has rejected a batch for its size is known to have a low limit. */
    return size_bytes > topic->max_accepted_bytes &&
           (size_bytes > MIN(admission->max_batch_bytes, MAX_UNCHECKED_BYTES) ||
            topic->max_batch_bytes != 0);
}

static enum admission_decision classify_row_size(size_t limit_bytes, const struct row *row,
                                                 struct error *err)
{
    size_t text_bytes = 0;
    for (size_t i = 0; i < row->relation->column_count; i++)
        text_bytes += row->values[i].size;
    if (text_bytes <= limit_bytes)
        return ADMISSION_SEND;
    size_t size_bytes = text_bytes;
    for (size_t i = 0; i < row->relation->column_count; i++)
        if (row->relation->columns[i].type_oid == PG_TYPE_BYTEA)
            size_bytes -= row->values[i].size / 2; /* it has two hex digits a byte */
    if (size_bytes <= limit_bytes)
        return ADMISSION_SEND;
    error_write(err, ERROR_BAD_EVENT,
                "the event is too large: %zu bytes, and --max-event-size is %zu", size_bytes,
                limit_bytes);
    if (text_bytes <= DEAD_LETTER_SIZE_FACTOR * limit_bytes)
        return ADMISSION_REJECT;
    error_write_hint(err,
                     "It is too large for a dead letter too. Nothing is lost. Restart walpost with "
                     "--max-event-size %zuMB to dead-letter it, or %zuMB to send it, and with "
                     "enough memory.",
                     (text_bytes / DEAD_LETTER_SIZE_FACTOR >> 20) + 1, (size_bytes >> 20) + 1);
    return ADMISSION_STOP;
}

static enum admission_decision classify_record(struct admission *admission, const struct row *row,
                                               struct position position,
                                               struct admission_result *result, struct error *err)
{
    const struct admission_dependencies *dependencies = &admission->dependencies;
    enum admission_decision decision = classify_row_size(dependencies->max_event_bytes, row, err);
    if (decision != ADMISSION_SEND)
        return decision;
    if (!router_route_row(dependencies->router, row, &result->record, err))
        return ADMISSION_REJECT;
    const char *reason = recovery_get_rejection_reason(dependencies->recovery, position);
    if (reason) {
        error_write(err, ERROR_BAD_EVENT, "%s", reason);
        return ADMISSION_REJECT;
    }
    result->topic = partition_queues_resolve_topic(dependencies->queues, result->record.topic);
    if (result->topic->is_missing || result->topic->history.rejects_events)
        return classify_missing_topic(result->topic, err);
    if (result->record.partition >= result->topic->partition_count)
        return classify_unknown_partition(admission, result, position, err);
    if (needs_limits(admission, result))
        return classify_by_limits(admission, result, position, err);
    return ADMISSION_SEND;
}

/* Returns false while the row at `position` must wait for the required topic. */
static bool check_required_topic(struct admission *admission, struct position position)
{
    const struct admission_dependencies *dependencies = &admission->dependencies;
    if (watermarks_is_inside_transaction(ack_tracker_get_watermarks(dependencies->tracker)) ||
        !recovery_needs_isolation_in_transaction(dependencies->recovery, position.lsn))
        return true;
    struct bytes name = bytes_from_string(admission->required_topic->name);
    const struct topic *topic = partition_queues_resolve_topic(dependencies->queues, name);
    if (topic->partition_count == 0 && !topic->history.rejects_events)
        return false;
    admission->required_topic = nullptr;
    return true;
}

enum admission_decision admission_classify_row(struct admission *admission, const struct row *row,
                                               struct position position,
                                               struct admission_result *result, struct error *err)
{
    if (admission->required_topic && !check_required_topic(admission, position))
        return ADMISSION_WAIT;
    result->is_isolated = recovery_needs_isolation(admission->dependencies.recovery, position);
    enum admission_decision decision = classify_record(admission, row, position, result, err);
    if (decision != ADMISSION_SEND && decision != ADMISSION_REJECT && decision != ADMISSION_STOP) {
        admission->blocked_event =
            (struct blocked_event){.position = position, .topic = result->topic};
        return decision;
    }
    admission->blocked_event.topic = nullptr;
    if ((result->is_isolated && !ack_tracker_is_empty(admission->dependencies.tracker)) ||
        recovery_has_barrier(admission->dependencies.recovery, position))
        return ADMISSION_WAIT;
    return decision;
}

struct blocked_event admission_get_blocked_event(const struct admission *admission)
{
    return admission->blocked_event;
}

void admission_require_topic(struct admission *admission, const struct topic *topic)
{
    admission->required_topic = topic;
}

void admission_start_isolation(struct admission *admission)
{
    admission->is_isolating = true;
}

void admission_cancel_isolation(struct admission *admission)
{
    admission->is_isolating = false;
}

void admission_end_isolation_if_acknowledged(struct admission *admission)
{
    if (admission->is_isolating && ack_tracker_is_empty(admission->dependencies.tracker))
        admission->is_isolating = false;
}

bool admission_is_isolating(const struct admission *admission)
{
    return admission->is_isolating;
}

void admission_handle_metadata(struct admission *admission, const struct topic *topic)
{
    if (admission->metadata_request.topic == topic)
        admission->metadata_request.has_response = true;
}

void admission_handle_limits(struct admission *admission, struct topic_limits limits)
{
    admission->pending_limits_count--;
    admission->limits = limits;
}

void admission_handle_record_ack(const struct admission *admission, struct topic *topic,
                                 size_t size_bytes)
{
    /* The broker's limit applies to the compressed size, which is unknown. */
    if (size_bytes > topic->max_accepted_bytes && !admission->is_compressed)
        topic->max_accepted_bytes = size_bytes;
}
