/*
 * Each partition sends up to five batches at a time, and retries those that failed. Partitions are
 * independent, so their acknowledgements arrive in any order.
 */
#include "producer_model.h"

#include "broker_model.h"
#include "process.h"
#include "support.h"
#include "walpost/kafka/checkpoint.h"
#include "walpost/record/dead_letter.h"

#include <assert.h>
#include <sys/param.h>
#include <utlist.h>

static constexpr size_t MAX_IN_FLIGHT_BATCH_COUNT = 5;
static constexpr size_t MAX_BATCH_RECORD_COUNT = 24;

struct batch {
    struct record_batch contents;
    struct model_record *records[MAX_BATCH_RECORD_COUNT];
    bool is_sealed; /* it was sent, so a retry must have the same records */
    enum broker_status status;
    int64_t offset;
    struct batch *prev, *next;
};

struct pipeline {
    struct producer *producer;
    struct client *client;
    struct batch *batches; /* not yet reported, oldest first */
    size_t in_flight_count;
    uint64_t next_sequence;
    int64_t retry_delay_us;
    struct timer send_timer;
    struct timer arrival_timer; /* the network's, so it outlasts the producer */
    struct timer response_timer;
};

struct client {
    struct broker_session *session;
    struct pipeline *pipelines[TOPIC_COUNT][MAX_PARTITION_COUNT];
    size_t unwritten_batch_count;
};

enum report_kind {
    REPORT_BATCH,
    REPORT_TRANSIENT_ERROR,
    REPORT_FATAL_ERROR,
};

struct report {
    struct producer *producer;
    enum report_kind kind;
    const struct batch *batch;
    struct report *prev, *next;
};

enum model_producer_state {
    PRODUCER_RUNNING,
    PRODUCER_FAILED,
    PRODUCER_CANCELLED,
};

struct producer {
    struct process *process;
    enum model_producer_state state;
    bool is_transactional;
    bool is_unresponsive; /* it sends no produce request, although metadata requests succeed */
    size_t max_batch_bytes;
    struct client clients[2];
    size_t active_index;
    struct report *reports;
};

/* For how much longer the producer cannot reach any broker. */
static int64_t get_outage_us(const struct producer *producer)
{
    return MAX(broker_get_outage_us(), producer->process->partition_end_us - get_time_us());
}

/* Reports */

static void queue_report(void *context)
{
    struct report *report = context;
    struct producer *producer = report->producer;
    if (producer->state == PRODUCER_CANCELLED)
        return;
    DL_APPEND(producer->reports, report);
    event_loop_signal_wakeup(&producer->process->loop);
}

static struct report *create_report(struct producer *producer, enum report_kind kind,
                                    const struct batch *batch)
{
    struct report *report = allocate_for_run(sizeof(*report));
    *report = (struct report){.producer = producer, .kind = kind, .batch = batch};
    return report;
}

static void fail_producer(struct producer *producer)
{
    checker_allow_duplicates();
    if (producer->state == PRODUCER_RUNNING)
        producer->state = PRODUCER_FAILED;
}

/* The report that names the cause can follow the fatal error, even after the grace period. */
static void report_failed_batch(struct producer *producer, const struct batch *batch)
{
    fail_producer(producer);
    struct report *report = create_report(producer, REPORT_BATCH, batch);
    if (draw_chance(50))
        queue_report(report);
    else
        event_loop_call_later(scenario_draw_fault(FAULT_LOST_RESPONSE) ? 100 * MS : 5 * MS,
                              queue_report, report);
    queue_report(create_report(producer, REPORT_FATAL_ERROR, nullptr));
}

static void deliver_batch_report(struct producer *producer, const struct batch *batch,
                                 const struct producer_report_handlers *handlers)
{
    const struct record_batch *contents = &batch->contents;
    if (batch->status != BROKER_OK) {
        const struct batch_failure failure = {
            .first_sequence_number = contents->records[0]->sequence_number,
            .last_sequence_number = contents->records[contents->record_count - 1]->sequence_number,
            .error_code = batch->status == BROKER_TOO_LARGE        ? PRODUCE_ERROR_TOO_LARGE
                          : batch->status == BROKER_INVALID_RECORD ? PRODUCE_ERROR_INVALID_RECORD
                                                                   : PRODUCE_ERROR_OTHER,
            .batch_bytes = contents->record_bytes};
        static const struct error err = {.kind = ERROR_UNAVAILABLE, .message = "the write failed"};
        handlers->on_batch_failure(handlers->context, &failure, &err);
        return;
    }
    for (size_t i = 0; i < contents->record_count; i++) {
        const struct model_record *record = contents->records[i];
        const struct record_ack ack = {.sequence_number = record->sequence_number,
                                       .partition = record->partition,
                                       .is_last_in_batch = i + 1 == contents->record_count,
                                       .offset = batch->offset + (int64_t)i};
        TRACE("relay %u: reads the ack of record %" PRIu64, producer->process->id,
              record->sequence_number);
        checker_handle_ack(&producer->process->identity, record);
        handlers->on_ack(handlers->context, &ack);
    }
}

static void poll_reports(struct producer *producer, const struct producer_report_handlers *handlers)
{
    static const struct error client_error = {
        .kind = ERROR_UNAVAILABLE, .message = "the client failed", .hint = "Wait."};
    if (producer->reports && broker_get_throttling_us() > 0)
        handlers->on_throttle(handlers->context, (int)(broker_get_throttling_us() / MS));
    for (struct report *report; (report = producer->reports);) {
        DL_DELETE(producer->reports, report);
        if (report->kind == REPORT_BATCH)
            deliver_batch_report(producer, report->batch, handlers);
        else
            handlers->on_client_error(handlers->context, &client_error,
                                      report->kind == REPORT_FATAL_ERROR);
    }
}

/* Produce requests */

static void send_batches(void *context)
{
    struct pipeline *pipeline = context;
    if (pipeline->producer->state != PRODUCER_RUNNING || pipeline->producer->is_unresponsive)
        return;
    for (struct batch *batch = pipeline->batches;
         batch && pipeline->in_flight_count < MAX_IN_FLIGHT_BATCH_COUNT; batch = batch->next) {
        batch->is_sealed = true;
        batch->status = BROKER_RETRIABLE_ERROR;
        pipeline->in_flight_count++;
    }
    event_loop_start_timer(&pipeline->arrival_timer,
                           draw_between(10, scenario->max_network_latency_us));
}

static void handle_request_arrival(void *context)
{
    struct pipeline *pipeline = context;
    struct producer *producer = pipeline->producer;
    if (get_outage_us(producer) > 0 || scenario_draw_fault(FAULT_LOST_REQUEST)) {
        TRACE("network: loses a request of relay %u", producer->process->id);
        queue_report(create_report(producer, REPORT_TRANSIENT_ERROR, nullptr));
        event_loop_start_timer(&pipeline->response_timer,
                               get_outage_us(producer) + draw_log_uniform(MS, 500 * MS));
        return;
    }
    bool is_response_lost = scenario_draw_fault(FAULT_LOST_RESPONSE);
    struct batch *batch = pipeline->batches;
    for (size_t i = 0; i < pipeline->in_flight_count; i++, batch = batch->next) {
        enum broker_status status =
            broker_write_batch(pipeline->client->session, &batch->contents, &batch->offset);
        TRACE("broker: status %d for %zu records from record %" PRIu64 " of relay %u%s", status,
              batch->contents.record_count, batch->records[0]->sequence_number,
              producer->process->id, is_response_lost ? "; the response is lost" : "");
        if (!is_response_lost)
            batch->status = status;
    }
    event_loop_start_timer(&pipeline->response_timer, is_response_lost
                                                          ? draw_log_uniform(MS, SECONDS)
                                                          : broker_draw_response_delay_us());
}

static bool is_any_batch_written(const struct batch *batch, size_t count)
{
    for (; count > 0; count--, batch = batch->next)
        if (batch->status == BROKER_OK)
            return true;
    return false;
}

static void handle_response(void *context)
{
    struct pipeline *pipeline = context;
    struct producer *producer = pipeline->producer;
    size_t count = pipeline->in_flight_count;
    pipeline->in_flight_count = 0;
    for (; count > 0; count--) {
        struct batch *batch = pipeline->batches;
        assert(batch);
        if (batch->status != BROKER_OK)
            break;
        DL_DELETE(pipeline->batches, batch);
        pipeline->client->unwritten_batch_count--;
        pipeline->retry_delay_us = 0;
        queue_report(create_report(producer, REPORT_BATCH, batch));
    }
    /* librdkafka takes a batch as written if a later one is. producer.c reports that as failed. */
    if (count > 0 && (pipeline->batches->status != BROKER_RETRIABLE_ERROR ||
                      is_any_batch_written(pipeline->batches, count))) {
        report_failed_batch(producer, pipeline->batches);
        return;
    }
    if (count > 0)
        pipeline->retry_delay_us = MIN(2 * pipeline->retry_delay_us + 5 * MS, SECONDS);
    if (pipeline->batches)
        event_loop_start_timer(&pipeline->send_timer, pipeline->retry_delay_us);
}

static struct pipeline *get_pipeline(struct producer *producer, const struct model_record *record)
{
    struct client *client = &producer->clients[producer->active_index];
    struct pipeline **link = &client->pipelines[record->topic_index][record->partition];
    if (*link)
        return *link;
    struct pipeline *pipeline = *link = allocate_for_run(sizeof(*pipeline));
    struct loop *loop = &producer->process->loop;
    pipeline->producer = producer;
    pipeline->client = client;
    event_loop_init_timer(&pipeline->send_timer, loop, send_batches, pipeline);
    event_loop_init_timer(&pipeline->arrival_timer, nullptr, handle_request_arrival, pipeline);
    event_loop_init_timer(&pipeline->response_timer, loop, handle_response, pipeline);
    return pipeline;
}

static bool has_capacity(const struct producer *producer, const struct batch *batch,
                         const struct model_record *record)
{
    const struct record_batch *contents = &batch->contents;
    size_t framing_bytes = 61 + 14 * (contents->record_count + 1);
    return !batch->is_sealed && contents->record_count < MAX_BATCH_RECORD_COUNT &&
           contents->record_bytes + record->size_bytes + framing_bytes <= producer->max_batch_bytes;
}

static void enqueue_record(struct producer *producer, struct model_record *record)
{
    struct pipeline *pipeline = get_pipeline(producer, record);
    if (!pipeline->batches)
        event_loop_start_timer(&pipeline->send_timer, draw_between(0, 1000));
    /* librdkafka's thread can take a batch at any moment, so batches also end at random. */
    struct batch *batch = pipeline->batches ? pipeline->batches->prev : nullptr;
    assert(batch || !pipeline->batches);
    if (!batch || !has_capacity(producer, batch, record) || draw_chance(25)) {
        batch = allocate_for_run(sizeof(*batch));
        batch->contents = (struct record_batch){.records = batch->records,
                                                .base_sequence = pipeline->next_sequence};
        DL_APPEND(pipeline->batches, batch);
        pipeline->client->unwritten_batch_count++;
    }
    batch->records[batch->contents.record_count++] = record;
    batch->contents.record_bytes += record->size_bytes;
    pipeline->next_sequence++;
}

/* Records */

static size_t parse_event_index(const struct record *record)
{
    const struct header *header = &record->headers[record->header_count - 1];
    REQUIRE(bytes_equal(header->name, bytes_from_string("id")), "integrity",
            "a record has no id header");
    size_t index = 0;
    for (size_t i = 0; i < header->value.size; i++)
        index = index * 10 + (size_t)(header->value.data[i] - '0');
    REQUIRE(index <= scenario->event_count, "integrity", "a record has the unknown id %zu", index);
    return index;
}

static void decode_record(const struct producer *producer, const struct record *record,
                          struct model_record *decoded)
{
    if (decoded->topic_index == CHECKPOINT_TOPIC) {
        decoded->kind = RECORD_CHECKPOINT;
        if (!record->value.data)
            return;
        AUTO(buffer) struct buffer value = {};
        buffer_append(&value, record->value.data, record->value.size);
        struct error err;
        REQUIRE(checkpoint_decode(&producer->process->config, &value, &decoded->checkpoint, &err),
                "integrity", "cannot decode a checkpoint: %s", err.message);
        return;
    }
    decoded->event_index = parse_event_index(record);
    if (decoded->topic_index == DEAD_LETTER_TOPIC) {
        const struct dead_letter_key key = dead_letter_parse_key(record->key);
        decoded->kind = RECORD_DEAD_LETTER;
        decoded->chunk_set_id = key.chunk_set_id;
        decoded->chunk_number = key.chunk_number;
        decoded->chunk_count = key.chunk_count;
        return;
    }
    const struct event_spec *event = &scenario->events[decoded->event_index];
    decoded->is_invalid = event->is_invalid;
    REQUIRE(decoded->topic_index == event->topic_index && bytes_equal(record->key, event->key) &&
                bytes_equal(record->value, event->payload) &&
                decoded->size_bytes == event->record_bytes &&
                (!event->partition.data || event->partition.data[0] == '0' + decoded->partition),
            "integrity", "the record of event %zu differs from its row", decoded->event_index);
}

static size_t get_topic_index(const void *topic_handle)
{
    return *(const size_t *)topic_handle;
}

static bool send_record(struct producer *producer, const void *topic_handle, int32_t partition,
                        const struct record *record, uint64_t sequence_number,
                        enum produce_error *error_code, struct error *err)
{
    struct model_record *decoded = allocate_for_run(sizeof(*decoded));
    *decoded = (struct model_record){.topic_index = get_topic_index(topic_handle),
                                     .partition = partition,
                                     .size_bytes = record_get_size(record),
                                     .has_key = record->key.data != nullptr,
                                     .sequence_number = sequence_number};
    decode_record(producer, record, decoded);
    TRACE("relay %u: sends record %" PRIu64 " (event %zd, %zu bytes) to %s/%d",
          producer->process->id, sequence_number,
          decoded->kind == RECORD_CHECKPOINT ? -1 : (ssize_t)decoded->event_index,
          decoded->size_bytes, scenario->topics[decoded->topic_index].name, partition);
    checker_handle_send(&producer->process->identity, decoded);
    if (producer->state == PRODUCER_RUNNING && decoded->size_bytes <= scenario->max_record_bytes) {
        enqueue_record(producer, decoded);
        return true;
    }
    checker_allow_duplicates();
    *error_code =
        producer->state == PRODUCER_RUNNING ? PRODUCE_ERROR_TOO_LARGE : PRODUCE_ERROR_OTHER;
    return error_set(err, ERROR_UNAVAILABLE, "the client refused the record");
}

/* Blocking calls */

static void wait_for_response(struct producer *producer)
{
    event_loop_prolong_job(&producer->process->loop, broker_draw_response_delay_us());
}

/* Returns false, after the request's timeout, during an outage. */
static bool reach_broker(struct producer *producer, struct error *err)
{
    if (!producer->process->is_killed && get_outage_us(producer) == 0) {
        wait_for_response(producer);
        return true;
    }
    event_loop_prolong_job(&producer->process->loop, MIN(get_outage_us(producer), SECONDS));
    return error_set(err, ERROR_UNAVAILABLE, "no broker responded");
}

static bool inject_setup_error(struct process *process, struct error *err)
{
    if (!scenario_draw_fault(FAULT_INIT_ERROR) || !draw_chance(30))
        return false;
    process->has_setup_error = true;
    error_write(err, ERROR_SETUP, "the credentials were refused");
    return true;
}

static struct producer *create_producer(const struct config *config, const char *transactional_id,
                                        struct error *err)
{
    struct process *process = process_get_by_config(config);
    if (inject_setup_error(process, err))
        return nullptr;
    struct producer *producer = allocate_for_run(sizeof(*producer));
    producer->process = process;
    producer->is_unresponsive = scenario_draw_fault(FAULT_INIT_ERROR) && draw_chance(10);
    if (producer->is_unresponsive)
        checker_allow_duplicates();
    producer->is_transactional = transactional_id != nullptr;
    producer->max_batch_bytes = scenario->max_batch_bytes;
    for (size_t i = 0; i < (transactional_id ? 2 : 1); i++)
        producer->clients[i].session = broker_open_session();
    TRACE("relay %u: creates a producer with a batch size of %zu", process->id,
          producer->max_batch_bytes);
    return producer;
}

static enum producer_init_status initialize_producer(struct producer *producer,
                                                     struct producer_init_result *result,
                                                     struct error *err)
{
    *result = (struct producer_init_result){
        .max_batch_bytes = producer->max_batch_bytes,
        .is_compressed = scenario->is_compressed,
        .transaction_timeout_ms = scenario->transaction_timeout_us / MS,
        .max_dead_letter_bytes = scenario->topics[DEAD_LETTER_TOPIC].max_message_bytes};
    /* The client also reports errors of its own while it is being initialized. */
    if (scenario_draw_fault(FAULT_INIT_ERROR))
        queue_report(create_report(
            producer, draw_chance(50) ? REPORT_FATAL_ERROR : REPORT_TRANSIENT_ERROR, nullptr));
    if (!reach_broker(producer, err))
        return PRODUCER_INIT_RETRIABLE;
    if (inject_setup_error(producer->process, err))
        return PRODUCER_INIT_FAILED;
    if (!producer->is_transactional)
        return PRODUCER_INIT_OK;

    TRACE("relay %u: fences", producer->process->id);
    broker_fence(producer->clients[0].session, producer->clients[1].session);
    result->checkpoint = broker_get_checkpoint();
    error_write(err, ERROR_UNAVAILABLE, "could not read the checkpoint");
    return scenario_draw_fault(FAULT_INIT_ERROR) ? PRODUCER_INIT_FAILED : PRODUCER_INIT_OK;
}

static size_t find_topic(const char *name)
{
    size_t index = 0;
    while (strcmp(scenario->topics[index].name, name) != 0)
        index++;
    return index;
}

static void *create_topic_handle(struct producer *, const char *name)
{
    size_t *index = allocate_for_run(sizeof(*index));
    *index = find_topic(name);
    return index;
}

static enum lookup_result fetch_partition_counts(struct producer *producer, const struct config *,
                                                 struct topic_query *queries, size_t count,
                                                 struct error *err)
{
    if (!reach_broker(producer, err))
        return LOOKUP_NO_RESPONSE;
    enum lookup_result result = LOOKUP_USABLE;
    for (size_t i = 0; i < count; i++) {
        size_t index = find_topic(queries[i].name);
        queries[i].is_missing = broker_is_topic_missing(index);
        if (queries[i].is_missing)
            checker_handle_missing_topic(index);
        /* A known topic can be missing from one response too, during a leader election. */
        if (!queries[i].is_missing && !scenario_draw_fault(FAULT_RETRIABLE_ERROR)) {
            queries[i].partition_count = scenario_get_partition_count(index, get_time_us());
        } else {
            error_write(err, ERROR_UNAVAILABLE, "topic %s is not available", queries[i].name);
            result = LOOKUP_UNUSABLE;
        }
    }
    return result;
}

static struct topic_limits fetch_topic_limits(struct producer *producer, const char *name)
{
    const struct topic_spec *topic = &scenario->topics[find_topic(name)];
    struct error err;
    if (!reach_broker(producer, &err) || !topic->is_describable)
        return (struct topic_limits){};
    return (struct topic_limits){.max_message_bytes = topic->max_message_bytes,
                                 .is_compacted = topic->is_compacted};
}

static void switch_transaction(struct producer *producer)
{
    producer->active_index = !producer->active_index;
}

static bool commit_transaction(struct producer *producer, struct error *err)
{
    struct client *client = &producer->clients[!producer->active_index];
    /* As librdkafka does, it first flushes the client, and retries for as long as necessary. */
    bool is_blocked = get_outage_us(producer) > 0 || client->unwritten_batch_count > 0;
    if (is_blocked && producer->state == PRODUCER_RUNNING) {
        event_loop_repeat_job(&producer->process->loop, MIN(get_outage_us(producer) + MS, SECONDS));
        return false;
    }
    wait_for_response(producer);
    /* The second injected error is ambiguous: the transaction is committed nonetheless. */
    if (!is_blocked && !producer->process->is_killed && !scenario_draw_fault(FAULT_COMMIT_ERROR) &&
        broker_commit_transaction(client->session) && !scenario_draw_fault(FAULT_COMMIT_ERROR))
        return true;
    fail_producer(producer);
    return error_set(err, ERROR_UNAVAILABLE, "could not commit a Kafka transaction");
}

static void set_wakeup_fd(struct producer *, int)
{
}

static void cancel_producer(struct producer *producer)
{
    TRACE("relay %u: closes its producer", producer->process->id);
    producer->state = PRODUCER_CANCELLED;
    checker_handle_producer_close(&producer->process->identity);
}

static void destroy_producer(struct producer *producer)
{
    producer->state = PRODUCER_CANCELLED;
    if (!producer->is_transactional || producer->process->is_killed || get_outage_us(producer) > 0)
        return;
    for (size_t i = 0; i < ARRAY_LENGTH(producer->clients); i++)
        broker_abort_transaction(producer->clients[i].session);
}

struct producer_operations producer_model_get_operations(void)
{
    return (struct producer_operations){
        .get_partitioner = partitioner_get_function,
        .create = create_producer,
        .initialize = initialize_producer,
        .set_wakeup_fd = set_wakeup_fd,
        .create_topic_handle = create_topic_handle,
        .fetch_partition_counts = fetch_partition_counts,
        .fetch_topic_limits = fetch_topic_limits,
        .send_record = send_record,
        .poll_reports = poll_reports,
        .switch_transaction = switch_transaction,
        .commit_transaction = commit_transaction,
        .cancel = cancel_producer,
        .destroy = destroy_producer,
    };
}
