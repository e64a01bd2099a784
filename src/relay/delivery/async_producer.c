#include "walpost/relay/delivery/async_producer.h"

#include "walpost/relay/delivery/metadata_refresher.h"
#include "walpost/util/cancellation.h"

#include <assert.h>
#include <sys/param.h>

/*
 * How long delivery reports are still read after a failure. The report with the cause can follow
 * the fatal error that it led to, and each acknowledgement that is read avoids a duplicate.
 */
static constexpr int64_t FAILURE_GRACE_PERIOD_US = 50'000;

/* The grace period repeats during a commit, whose outcome a deleted checkpoint would not show. */
static constexpr unsigned MAX_GRACE_PERIOD_COUNT = 40;

/* Reports are deferred while the mean interval between sends is below the first of these. */
static constexpr int64_t DEFERRAL_THRESHOLD_US = 2000;
static constexpr int64_t MAX_DEFERRAL_US = 4000;

enum producer_state {
    PRODUCER_CLOSED,
    PRODUCER_BACKING_OFF, /* before the next attempt to create or initialize it */
    PRODUCER_OPENING,
    PRODUCER_OPEN,
    PRODUCER_FAILING, /* in the grace period */
};

struct report_deferral {
    struct timer *timer; /* runs while the wakeup is disabled */
    bool are_wakeups_disabled;
    bool has_new_records;
    int64_t last_send_us;
    int64_t mean_interval_us;
};

struct async_producer {
    const struct delivery_environment *environment;
    const struct config *config;
    struct async_producer_handlers handlers;
    struct worker *worker;
    struct wakeup *wakeup;
    struct timer *state_timer; /* ends PRODUCER_BACKING_OFF and PRODUCER_FAILING */
    struct report_deferral deferral;

    enum producer_state state;
    struct cancel_scope jobs; /* cancelled at each close */
    char *transactional_id;
    struct producer *client;
    struct metadata_refresher *refresher;
    size_t ack_count;
    bool is_committing;
    unsigned grace_period_count;
    char cluster_id[CLUSTER_ID_SIZE]; /* of the last producer that was opened */

    unsigned init_failure_count;
    struct error init_error;
    struct producer_failure failure;
};

/* One blocking call. The worker thread must not use `owner`. */
struct job {
    struct async_producer *owner;
    struct cancel_token cancel_token;
    void (*finish)(struct async_producer *producer, struct job *job);

    const struct producer_operations *operations;
    const struct config *config;
    struct producer *client;
    char *name; /* a transactional id or a topic's name */
    struct topic_limits limits;
    struct metadata_request *metadata_request;

    struct producer *new_client;
    enum producer_init_status init_status;
    struct producer_init_result init_result;
    bool is_committed;
    struct error err;
};

/* The only function that changes the state. `timeout_us` is for the states that the timer ends. */
static void set_state(struct async_producer *producer, enum producer_state state,
                      int64_t timeout_us)
{
    static constexpr bool is_allowed[][PRODUCER_FAILING + 1] = {
        [PRODUCER_CLOSED] = {[PRODUCER_BACKING_OFF] = true},
        [PRODUCER_BACKING_OFF] = {[PRODUCER_OPENING] = true, [PRODUCER_FAILING] = true},
        [PRODUCER_OPENING] = {[PRODUCER_BACKING_OFF] = true,
                              [PRODUCER_OPEN] = true,
                              [PRODUCER_FAILING] = true},
        [PRODUCER_OPEN] = {[PRODUCER_FAILING] = true},
        [PRODUCER_FAILING] = {},
    };
    assert(state == PRODUCER_CLOSED || is_allowed[producer->state][state]);
    producer->state = state;
    if (state == PRODUCER_BACKING_OFF || state == PRODUCER_FAILING)
        producer->environment->timer.start(producer->state_timer, timeout_us);
    else
        producer->environment->timer.stop(producer->state_timer);
}

static void start_failing(struct async_producer *producer, const struct error *err)
{
    if (producer->state == PRODUCER_FAILING)
        return;
    producer->failure =
        (struct producer_failure){.err = *err, .is_init_failure = producer->state != PRODUCER_OPEN};
    producer->grace_period_count = 1;
    set_state(producer, PRODUCER_FAILING, FAILURE_GRACE_PERIOD_US);
}

void async_producer_fail(struct async_producer *producer, const struct error *err)
{
    if (async_producer_is_open(producer))
        start_failing(producer, err);
}

static void end_event_group(const struct async_producer *producer)
{
    producer->handlers.on_events_handled(producer->handlers.context);
}

/* Jobs */

static struct job *create_job(struct async_producer *producer)
{
    struct job *job = memory_new(1, sizeof(*job));
    job->owner = producer;
    job->operations = &producer->environment->producer;
    job->config = producer->config;
    job->client = producer->client;
    return job;
}

static void run_destroy(void *argument)
{
    const struct job *job = argument;
    job->operations->destroy(job->client);
}

static void destroy_client(struct async_producer *producer, struct producer *client)
{
    struct job *job = create_job(producer);
    job->client = client;
    producer->environment->worker.submit(producer->worker, run_destroy, free, job);
}

static void finish_job(void *argument)
{
    struct job *job = argument;
    if (cancel_token_release(&job->cancel_token))
        job->finish(job->owner, job);
    else if (job->new_client)
        destroy_client(job->owner, job->new_client);
    metadata_request_free(job->metadata_request);
    free(job->name);
    free(job);
}

static void submit_job(struct job *job, void (*run)(void *job),
                       void (*finish)(struct async_producer *producer, struct job *job))
{
    job->finish = finish;
    cancel_scope_add_token(&job->owner->jobs, &job->cancel_token);
    job->owner->environment->worker.submit(job->owner->worker, run, finish_job, job);
}

/* Delivery reports */

static void on_ack(void *context, const struct record_ack *ack)
{
    struct async_producer *producer = context;
    producer->ack_count++;
    producer->handlers.on_ack(producer->handlers.context, ack);
}

static void on_batch_failure(void *context, const struct batch_failure *batch,
                             const struct error *err)
{
    struct async_producer *producer = context;
    start_failing(producer, err);
    if (!producer->failure.has_batch ||
        batch->first_sequence_number < producer->failure.batch.first_sequence_number)
        producer->failure =
            (struct producer_failure){.err = *err, .has_batch = true, .batch = *batch};
}

static void on_client_error(void *context, const struct error *err, bool is_fatal)
{
    struct async_producer *producer = context;
    if (is_fatal) {
        start_failing(producer, err);
        return;
    }
    producer->environment->log.write(LOG_LEVEL_DEBUG, "%s", err->message);
    async_producer_refresh_metadata(producer);
}

static void on_throttle(void *context, int throttle_ms)
{
    const struct async_producer *producer = context;
    producer->handlers.on_throttle(producer->handlers.context, throttle_ms);
}

static void poll_reports(void *context)
{
    struct async_producer *producer = context;
    if (!producer->client)
        return;
    const struct producer_report_handlers handlers = {.on_ack = on_ack,
                                                      .on_batch_failure = on_batch_failure,
                                                      .on_client_error = on_client_error,
                                                      .on_throttle = on_throttle,
                                                      .context = producer};
    producer->ack_count = 0;
    producer->environment->producer.poll_reports(producer->client, &handlers);
    if (producer->ack_count > 0)
        end_event_group(producer);
}

static void set_reports_deferred(struct async_producer *producer, bool is_deferred)
{
    const struct delivery_environment *environment = producer->environment;
    struct report_deferral *deferral = &producer->deferral;
    if (!is_deferred && !deferral->are_wakeups_disabled)
        return;
    if (is_deferred != deferral->are_wakeups_disabled)
        environment->wakeup.set_enabled(producer->wakeup, !is_deferred);
    deferral->are_wakeups_disabled = is_deferred;
    if (is_deferred)
        environment->timer.start(deferral->timer, MAX_DEFERRAL_US);
    else
        environment->timer.stop(deferral->timer);
    poll_reports(producer);
}

static void on_deferral_timeout(void *context)
{
    set_reports_deferred(context, false);
}

void async_producer_update_report_polling(struct async_producer *producer, bool may_defer,
                                          int64_t now_us)
{
    struct report_deferral *deferral = &producer->deferral;
    if (may_defer && deferral->has_new_records) {
        int64_t interval_us = MIN(now_us - deferral->last_send_us, 8 * DEFERRAL_THRESHOLD_US);
        deferral->mean_interval_us += (interval_us - deferral->mean_interval_us) / 8;
        deferral->last_send_us = now_us;
        deferral->has_new_records = false;
    }
    set_reports_deferred(producer, may_defer && deferral->mean_interval_us < DEFERRAL_THRESHOLD_US);
}

/* Metadata */

static void run_metadata_request(void *argument)
{
    const struct job *job = argument;
    struct metadata_request *request = job->metadata_request;
    request->result = job->operations->fetch_partition_counts(
        job->client, job->config, request->queries, request->topic_count, &request->err);
}

/* The first `verified_bytes` of the topic's deferred acks preceded a successful request. */
static void release_deferred_acks(struct async_producer *producer, struct topic *topic,
                                  size_t verified_bytes)
{
    /* Each dead letter is verified. In other topics, later acks only waited to keep the order. */
    const char *dead_letter_topic = producer->config->delivery.dead_letter_topic;
    struct buffer *acks = &topic->deferred_acks;
    size_t size = dead_letter_topic && strcmp(topic->name, dead_letter_topic) == 0 ? verified_bytes
                                                                                   : acks->size;
    for (size_t offset = 0; offset < size; offset += sizeof(struct record_ack)) {
        struct record_ack ack;
        memcpy(&ack, acks->data + offset, sizeof(ack));
        producer->handlers.on_verified_ack(producer->handlers.context, &ack);
    }
    acks->size -= size;
    memmove(acks->data, acks->data + size, acks->size);
}

static void finish_metadata_request(struct async_producer *producer, struct job *job)
{
    struct metadata_request *request = job->metadata_request;
    if (!metadata_refresher_finish_request(producer->refresher, request)) {
        bool is_only_failure = async_producer_is_open(producer);
        start_failing(producer, &request->err);
        producer->failure.is_topic_change |= is_only_failure && request->result != LOOKUP_FATAL;
        return;
    }
    for (size_t i = 0; i < request->topic_count; i++) {
        if (request->queries[i].partition_count == 0)
            continue;
        producer->handlers.on_metadata(producer->handlers.context, request->topics[i],
                                       request->queries[i].partition_count);
        if (request->deferred_ack_bytes[i] > 0)
            release_deferred_acks(producer, request->topics[i], request->deferred_ack_bytes[i]);
    }
    end_event_group(producer);
}

static void on_metadata_request_due(void *context)
{
    struct async_producer *producer = context;
    struct metadata_request *request = metadata_refresher_start_request(producer->refresher);
    if (!request)
        return;
    struct job *job = create_job(producer);
    job->metadata_request = request;
    submit_job(job, run_metadata_request, finish_metadata_request);
}

void async_producer_request_metadata(struct async_producer *producer, struct topic *topic)
{
    if (async_producer_is_open(producer))
        metadata_refresher_request_topic(producer->refresher, topic);
}

void async_producer_refresh_metadata(struct async_producer *producer)
{
    if (async_producer_is_open(producer))
        metadata_refresher_schedule_refresh(producer->refresher);
}

void async_producer_defer_ack(struct async_producer *producer, struct topic *topic,
                              const struct record_ack *ack)
{
    buffer_append(&topic->deferred_acks, ack, sizeof(*ack));
    metadata_refresher_request_topic(producer->refresher, topic);
}

static void run_limits_request(void *argument)
{
    struct job *job = argument;
    job->limits = job->operations->fetch_topic_limits(job->client, job->name);
}

static void finish_limits_request(struct async_producer *producer, struct job *job)
{
    producer->handlers.on_topic_limits(producer->handlers.context, job->limits);
    end_event_group(producer);
}

void async_producer_request_topic_limits(struct async_producer *producer, const struct topic *topic)
{
    if (!async_producer_is_open(producer))
        return;
    struct job *job = create_job(producer);
    job->name = string_copy(topic->name);
    submit_job(job, run_limits_request, finish_limits_request);
}

/* Records and transactions */

void async_producer_send_record(struct async_producer *producer, const struct topic *topic,
                                int32_t partition, const struct record *record,
                                uint64_t sequence_number)
{
    if (!async_producer_is_open(producer))
        return;
    producer->deferral.has_new_records = true;
    enum produce_error error_code;
    struct error err;
    if (producer->environment->producer.send_record(producer->client, topic->producer_handle,
                                                    partition, record, sequence_number, &error_code,
                                                    &err))
        return;
    const struct batch_failure batch = {.first_sequence_number = sequence_number,
                                        .last_sequence_number = sequence_number,
                                        .error_code = error_code,
                                        .batch_bytes = record_get_size(record)};
    on_batch_failure(producer, &batch, &err);
}

static void run_commit(void *argument)
{
    struct job *job = argument;
    job->is_committed = job->operations->commit_transaction(job->client, &job->err);
}

static void finish_commit(struct async_producer *producer, struct job *job)
{
    producer->is_committing = false;
    if (!job->is_committed) {
        start_failing(producer, &job->err);
        return;
    }
    producer->handlers.on_commit(producer->handlers.context);
    end_event_group(producer);
}

void async_producer_commit_transaction(struct async_producer *producer)
{
    if (!async_producer_is_open(producer))
        return;
    producer->environment->producer.switch_transaction(producer->client);
    producer->is_committing = true;
    submit_job(create_job(producer), run_commit, finish_commit);
}

/* Opening and closing */

static void run_initialize(void *argument)
{
    struct job *job = argument;
    job->init_status = job->operations->initialize(job->client, &job->init_result, &job->err);
}

static void record_cluster_id(struct async_producer *producer, const char *cluster_id)
{
    if (!*cluster_id)
        return;
    if (*producer->cluster_id && strcmp(cluster_id, producer->cluster_id) != 0) {
        struct error err;
        error_write(&err, ERROR_UNAVAILABLE,
                    "the Kafka cluster was replaced: its id was \"%s\", and is now \"%s\"",
                    producer->cluster_id, cluster_id);
        error_write_hint(&err, "Delivery continues to the new cluster. If it lacks events that the "
                               "old one acknowledged, resend them with `walpost replay`.");
        producer->environment->log.write_error(LOG_LEVEL_ERROR, &err);
    }
    memcpy(producer->cluster_id, cluster_id, CLUSTER_ID_SIZE);
}

static void finish_initialize(struct async_producer *producer, struct job *job)
{
    const struct delivery_environment *environment = producer->environment;
    if (producer->state == PRODUCER_FAILING)
        return;
    if (job->init_status == PRODUCER_INIT_FAILED) {
        start_failing(producer, &job->err);
        return;
    }
    if (job->init_status == PRODUCER_INIT_RETRIABLE) {
        producer->init_error = job->err;
        environment->log.write_error(LOG_LEVEL_WARNING, &job->err);
        set_state(producer, PRODUCER_BACKING_OFF,
                  environment->clock.get_backoff_us(++producer->init_failure_count) / 4);
        return;
    }
    if (producer->init_failure_count > 0)
        environment->log.write(LOG_LEVEL_INFO, "Kafka is available");
    record_cluster_id(producer, job->init_result.cluster_id);
    producer->refresher = metadata_refresher_new(
        environment, producer->config, producer->client,
        (struct callback){.function = on_metadata_request_due, .context = producer});
    set_state(producer, PRODUCER_OPEN, 0);
    producer->handlers.on_open(producer->handlers.context, &job->init_result);
    end_event_group(producer);
}

static void run_create(void *argument)
{
    struct job *job = argument;
    job->new_client = job->operations->create(job->config, job->name, &job->err);
}

static void finish_create(struct async_producer *producer, struct job *job)
{
    const struct delivery_environment *environment = producer->environment;
    if (!job->new_client) {
        start_failing(producer, &job->err);
        return;
    }
    /* Reports are polled during initialization, so that refused credentials are seen at once. */
    producer->client = job->new_client;
    environment->producer.set_wakeup_fd(producer->client,
                                        environment->wakeup.get_fd(producer->wakeup));
    environment->wakeup.trigger(producer->wakeup);
    submit_job(create_job(producer), run_initialize, finish_initialize);
}

static void start_opening(struct async_producer *producer)
{
    set_state(producer, PRODUCER_OPENING, 0);
    struct job *job = create_job(producer);
    if (producer->client) {
        submit_job(job, run_initialize, finish_initialize);
        return;
    }
    job->name = string_copy(producer->transactional_id);
    submit_job(job, run_create, finish_create);
}

static void finish_failing(struct async_producer *producer)
{
    poll_reports(producer);
    const struct producer_failure failure = producer->failure;
    async_producer_close(producer);
    producer->handlers.on_failure(producer->handlers.context, &failure);
    end_event_group(producer);
}

static void on_state_timeout(void *context)
{
    struct async_producer *producer = context;
    if (producer->state != PRODUCER_FAILING)
        start_opening(producer);
    else if (producer->is_committing && producer->grace_period_count++ < MAX_GRACE_PERIOD_COUNT)
        producer->environment->timer.start(producer->state_timer, FAILURE_GRACE_PERIOD_US);
    else
        finish_failing(producer);
}

void async_producer_close(struct async_producer *producer)
{
    set_state(producer, PRODUCER_CLOSED, 0);
    metadata_refresher_free(producer->refresher);
    if (producer->client) {
        producer->environment->producer.cancel(producer->client);
        destroy_client(producer, producer->client);
    }
    producer->refresher = nullptr;
    producer->client = nullptr;
    producer->is_committing = false;
    producer->init_failure_count = 0;
    cancel_scope_cancel_all(&producer->jobs);
}

void async_producer_open(struct async_producer *producer, const char *transactional_id,
                         int64_t delay_us)
{
    async_producer_close(producer);
    free(producer->transactional_id);
    producer->transactional_id = string_copy(transactional_id);
    set_state(producer, PRODUCER_BACKING_OFF, delay_us);
}

struct async_producer *async_producer_new(const struct delivery_environment *environment,
                                          const struct config *config,
                                          const struct async_producer_handlers *handlers)
{
    struct async_producer *producer = memory_new(1, sizeof(*producer));
    void *loop = environment->loop;
    producer->environment = environment;
    producer->config = config;
    producer->handlers = *handlers;
    producer->worker = environment->worker.create(loop);
    producer->wakeup = environment->wakeup.create(
        loop, (struct callback){.function = poll_reports, .context = producer});
    producer->state_timer = environment->timer.create(
        loop, (struct callback){.function = on_state_timeout, .context = producer});
    producer->deferral.timer = environment->timer.create(
        loop, (struct callback){.function = on_deferral_timeout, .context = producer});
    return producer;
}

void async_producer_free(struct async_producer *producer)
{
    const struct delivery_environment *environment = producer->environment;
    environment->worker.destroy(producer->worker);
    environment->wakeup.destroy(producer->wakeup);
    environment->timer.destroy(producer->state_timer);
    environment->timer.destroy(producer->deferral.timer);
    free(producer->transactional_id);
    free(producer);
}

bool async_producer_is_busy(const struct async_producer *producer)
{
    return producer->environment->worker.is_busy(producer->worker);
}

bool async_producer_is_open(const struct async_producer *producer)
{
    return producer->state == PRODUCER_OPEN;
}

const struct error *async_producer_get_error(const struct async_producer *producer)
{
    if (producer->refresher)
        return metadata_refresher_get_error(producer->refresher);
    return producer->init_failure_count > 0 ? &producer->init_error : nullptr;
}
