#include "walpost/relay/source/checkpointer.h"

#include "walpost/kafka/checkpoint.h"
#include "walpost/kafka/checkpoint_writer.h"
#include "walpost/observability/log.h"
#include "walpost/policy/checkpoint_verifier.h"
#include "walpost/postgres/publication_comment.h"
#include "walpost/system/backoff.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"
#include "walpost/system/worker.h"
#include "walpost/util/cancellation.h"

#include <sys/param.h>

/* Failures that last this long while a broker responds count as a refusal of the topic. */
static constexpr int64_t REFUSAL_TIMEOUT_US = 30 * SECOND_US;
static constexpr int64_t REFUSED_RETRY_INTERVAL_US = 10 * SECOND_US;

enum job_outcome {
    JOB_SUCCEEDED,
    JOB_CLIENT_FAILED, /* a client that had worked has failed, so a new one may succeed */
    JOB_KAFKA_UNREACHABLE,
    JOB_TOPIC_FAILED,
};

/* A read of the topic, or a write to it. It belongs to the worker thread while that is busy. */
struct job {
    bool is_read;
    char *relay_id;
    char *key;
    struct checkpoint_query query;
    struct checkpoint_search_result result;

    lsn_t lsn;
    struct transaction_prefix delivered_prefix;
    struct buffer checkpoint_value; /* each is empty if it is not to be written */
    struct buffer baseline_value;
    struct string_list obsolete_keys;

    enum job_outcome outcome;
    struct error err;
};

enum generation_update {
    GENERATION_UPDATE_NOT_STARTED,
    GENERATION_UPDATE_RUNNING,
    GENERATION_UPDATE_FINISHED,
};

struct checkpointer {
    struct checkpointer_options options;
    struct worker *worker;
    struct checkpoint_writer *writer; /* used on the worker thread only */
    struct job job;
    struct cancel_scope jobs;
    struct cancel_token cancel_token;
    struct event *retry_timer;
    int64_t topic_failure_start_us; /* 0 unless the last job's outcome was JOB_TOPIC_FAILED */
    unsigned failure_count;
    bool is_refused;
    bool writes_positions; /* in exactly-once mode the delivery writes them */

    /* These describe the streaming session. `session` is nullptr if there is none. */
    const struct session *session;
    struct query_queue *query_queue;
    char *key;
    lsn_t confirmed_lsn; /* when the slot was acquired */
    bool is_holding_stream;
    bool is_reconnect_requested;
    enum generation_update generation_update;

    struct resume_point checkpoint; /* the highest that Kafka has; `system_id` is 0 if none */
    struct checkpoint_verifier *verifier;
    struct string_list obsolete_keys; /* deleted after the next write */
    bool is_key_used;
    bool needs_read;
    char *stored_baseline; /* what Kafka has, or nullptr */

    int holder_pid;
    bool is_holder_legacy;   /* it is a walpost 0.1.0, which writes no checkpoint */
    lsn_t legacy_holder_lsn; /* the slot's last known position under such a holder */
};

static bool has_unstored_baseline(const struct checkpointer *checkpointer)
{
    const struct inspection *inspection = &checkpointer->session->inspection;
    const char *baseline = inspection->baseline_cache.baseline;
    return !inspection->baseline_is_stored &&
           !checkpointer->options.config->command.retire_checkpoint &&
           !(checkpointer->stored_baseline && strcmp(checkpointer->stored_baseline, baseline) == 0);
}

/* After a stop at a bad event, the next process needs it to repeat none of that transaction. */
static bool has_unstored_prefix(const struct checkpointer *checkpointer)
{
    const struct resume_point resume_point =
        delivery_get_resume_point(checkpointer->options.delivery);
    return checkpointer->writes_positions &&
           checkpoint_verifier_get_state(checkpointer->verifier) == VERIFIER_IDLE &&
           position_is_before(checkpointer->checkpoint.delivered_prefix.end_position,
                              resume_point.delivered_prefix.end_position);
}

static void request_reconnect(struct checkpointer *checkpointer, const struct error *gap)
{
    checkpointer->is_holding_stream = checkpointer->is_reconnect_requested = true;
    checkpointer->needs_read = true;
    checkpointer->options.request_reconnect(checkpointer->options.context, gap);
}

/* The worker thread */

static bool perform_read(struct checkpointer *checkpointer, struct job *job)
{
    if (!checkpoint_search(checkpointer->options.config, &job->query, &job->result, &job->err))
        return false;
    /* A checkpoint that is behind the slot shows a gap only if the relay could have updated it. */
    const struct resume_point *checkpoint = &job->result.checkpoint;
    return checkpoint->system_id == 0 || checkpoint->position.lsn >= job->query.confirmed_lsn ||
           checkpoint_writer_write_record(checkpointer->writer, job->key, (struct bytes){},
                                          &job->err);
}

static bool write_unless_empty(struct checkpoint_writer *writer, const char *key,
                               const struct buffer *value, struct error *err)
{
    return value->size == 0 || checkpoint_writer_write_record(
                                   writer, key, (struct bytes){value->data, value->size}, err);
}

static bool perform_write(struct checkpoint_writer *writer, struct job *job)
{
    AUTO(string) char *baseline_key = checkpoint_format_baseline_key(job->relay_id);
    return write_unless_empty(writer, baseline_key, &job->baseline_value, &job->err) &&
           write_unless_empty(writer, job->key, &job->checkpoint_value, &job->err) &&
           checkpoint_writer_delete_keys(writer, &job->obsolete_keys, &job->err);
}

static void free_writer(void *context)
{
    struct checkpointer *checkpointer = context;
    checkpoint_writer_free(checkpointer->writer);
    checkpointer->writer = nullptr;
}

static void run_job(void *context)
{
    struct checkpointer *checkpointer = context;
    struct job *job = &checkpointer->job;
    bool is_new_client = !checkpointer->writer;
    if (is_new_client)
        checkpointer->writer = checkpoint_writer_new(checkpointer->options.config, &job->err);
    if (!checkpointer->writer) {
        job->outcome = JOB_KAFKA_UNREACHABLE;
    } else if ((is_new_client &&
                !checkpoint_writer_ensure_topic(checkpointer->writer, &job->err)) ||
               !(job->is_read ? perform_read(checkpointer, job)
                              : perform_write(checkpointer->writer, job))) {
        job->outcome = is_new_client ? JOB_TOPIC_FAILED : JOB_CLIENT_FAILED;
        free_writer(checkpointer);
    }
}

/* Results */

/* Later writes use a new key, so that a write that arrives late cannot replace them. */
static void replace_key(struct checkpointer *checkpointer)
{
    if (checkpointer->is_key_used)
        string_list_add(&checkpointer->obsolete_keys, checkpointer->key);
    checkpointer->is_key_used = false;
    free(checkpointer->key);
    checkpointer->key = checkpoint_create_session_key(checkpointer->session->relay_id);
}

/* The relay knows the events only from its present position on. */
static void forget_checkpoint(struct checkpointer *checkpointer)
{
    const struct watermarks *watermarks = delivery_get_watermarks(checkpointer->options.delivery);
    checkpointer->checkpoint = (struct resume_point){.observed_from_lsn = watermarks->received.lsn};
    checkpoint_verifier_clear_mismatch(checkpointer->verifier);
}

static void compare_with_slot(struct checkpointer *checkpointer, struct resume_point checkpoint,
                              lsn_t first_verified_lsn)
{
    const struct session *session = checkpointer->session;
    const struct slot_description slot = {.name = checkpointer->options.config->postgres.slot,
                                          .identity = &session->identity,
                                          .confirmed_lsn = checkpointer->confirmed_lsn,
                                          .stream_start =
                                              position_from_boundary(first_verified_lsn)};
    bool is_outdated_by_legacy_holder = checkpoint.position.lsn <= checkpointer->legacy_holder_lsn;
    if (checkpoint.system_id == 0 || is_outdated_by_legacy_holder) {
        forget_checkpoint(checkpointer);
        return;
    }
    struct position position;
    struct error err;
    enum checkpoint_validity validity =
        checkpoint_verifier_start(checkpointer->verifier, &checkpoint, &slot, &position, &err);
    if (validity != CHECKPOINT_VALID) {
        error_write_hint(&err, CHECKPOINT_GAP_HINT);
        request_reconnect(checkpointer, validity == CHECKPOINT_INVALID ? &err : nullptr);
        return;
    }
    if (checkpoint.sources_differ) {
        checkpoint.last_event_lsn = 0;
        checkpoint.delivered_prefix = (struct transaction_prefix){};
        checkpoint.observed_from_lsn =
            delivery_get_watermarks(checkpointer->options.delivery)->received.lsn;
    }
    checkpoint.position = position;
    checkpointer->checkpoint = checkpoint;
    delivery_skip_prefix(checkpointer->options.delivery, checkpoint.delivered_prefix);
}

/* Returns whether it is new to this process. The catalog must then be compared with it. */
static bool adopt_baseline(struct checkpointer *checkpointer,
                           const struct checkpoint_search_result *result)
{
    bool is_new = result->baseline && !(checkpointer->stored_baseline &&
                                        !strcmp(checkpointer->stored_baseline, result->baseline));
    free(checkpointer->stored_baseline);
    checkpointer->stored_baseline = string_copy(result->baseline);
    if (!is_new || !has_unstored_baseline(checkpointer))
        return false;
    struct reconnect_state *reconnect_state = checkpointer->options.reconnect_state;
    baseline_cache_deinit(&reconnect_state->baseline_cache);
    reconnect_state->baseline_cache = (struct baseline_cache){
        .baseline = string_copy(result->baseline), .stored = string_copy(result->comment_baseline)};
    return true;
}

static void finish_read(struct checkpointer *checkpointer, struct job *job)
{
    lsn_t first_verified_lsn =
        checkpointer->is_holding_stream
            ? checkpointer->session->stream_start_lsn
            : delivery_get_watermarks(checkpointer->options.delivery)->received.lsn + 1;
    checkpointer->needs_read = checkpointer->is_holding_stream = false;
    bool has_adopted_baseline = adopt_baseline(checkpointer, &job->result);
    checkpointer->options.reconnect_state->is_baseline_in_kafka = job->result.baseline != nullptr;
    if (has_adopted_baseline) {
        request_reconnect(checkpointer, nullptr);
    } else if (checkpointer->writes_positions) {
        AUTO(string) char *baseline_key = checkpoint_format_baseline_key(job->relay_id);
        for (size_t i = 0; i < job->result.keys.count; i++)
            if (strcmp(job->result.keys.items[i], baseline_key) != 0)
                string_list_add(&checkpointer->obsolete_keys, job->result.keys.items[i]);
        compare_with_slot(checkpointer, job->result.checkpoint, first_verified_lsn);
    }
}

static void finish_write(struct checkpointer *checkpointer, const struct job *job)
{
    const struct session *session = checkpointer->session;
    if (job->baseline_value.size > 0) {
        free(checkpointer->stored_baseline);
        checkpointer->stored_baseline = string_copy(session->inspection.baseline_cache.baseline);
        checkpointer->options.reconnect_state->is_baseline_in_kafka = true;
    }
    if (job->checkpoint_value.size > 0) {
        checkpointer->checkpoint.system_id = session->identity.system_id;
        checkpointer->checkpoint.timeline = session->identity.timeline;
        checkpointer->checkpoint.generation = session->inspection.generation;
        checkpointer->checkpoint.position = position_from_boundary(job->lsn);
        checkpointer->checkpoint.delivered_prefix = job->delivered_prefix;
        string_list_deinit(&checkpointer->obsolete_keys);
        checkpointer->obsolete_keys = (struct string_list){};
    }
    if (checkpointer->is_refused)
        log_info("topic \"%s\" accepts checkpoints again",
                 checkpointer->options.config->delivery.checkpoint_topic);
    checkpointer->is_refused = false;
}

static void handle_topic_failure(struct checkpointer *checkpointer, struct error *err)
{
    int64_t now_us = clock_get_monotonic_us();
    if (checkpointer->topic_failure_start_us == 0)
        checkpointer->topic_failure_start_us = now_us;
    if (checkpointer->is_refused)
        return;
    /* Only confirmations wait for a topic that has failed. The stream is then not verified. */
    checkpointer->is_holding_stream = false;
    if (err->kind == ERROR_UNAVAILABLE &&
        now_us - checkpointer->topic_failure_start_us < REFUSAL_TIMEOUT_US) {
        error_write_prefix(err, "the slot waits for its checkpoint");
    } else {
        checkpointer->is_refused = true;
        checkpointer->needs_read = false;
        checkpoint_verifier_cancel(checkpointer->verifier);
        forget_checkpoint(checkpointer);
        checkpoint_describe_refusal(checkpointer->options.config,
                                    has_unstored_baseline(checkpointer), err);
    }
    log_diagnostic(LOG_LEVEL_WARNING, err);
}

static void handle_failure(struct checkpointer *checkpointer, struct job *job)
{
    replace_key(checkpointer);
    if (job->outcome == JOB_TOPIC_FAILED)
        handle_topic_failure(checkpointer, &job->err);
    else
        log_debug("could not access the checkpoint: %s", job->err.message);
    event_loop_schedule_timer(checkpointer->retry_timer,
                              checkpointer->is_refused
                                  ? REFUSED_RETRY_INTERVAL_US
                                  : backoff_get_delay_us(checkpointer->failure_count++));
}

static void job_deinit(struct job *job)
{
    free(job->relay_id);
    free(job->key);
    checkpoint_search_result_deinit(&job->result);
    buffer_deinit(&job->checkpoint_value);
    buffer_deinit(&job->baseline_value);
    string_list_deinit(&job->obsolete_keys);
    *job = (struct job){};
}

static void finish_job(void *context)
{
    struct checkpointer *checkpointer = context;
    struct job *job = &checkpointer->job;
    if (job->outcome != JOB_TOPIC_FAILED)
        checkpointer->topic_failure_start_us = 0;
    if (job->outcome == JOB_SUCCEEDED)
        checkpointer->failure_count = 0;
    if (cancel_token_release(&checkpointer->cancel_token)) {
        if (job->outcome != JOB_SUCCEEDED)
            handle_failure(checkpointer, job);
        else if (job->is_read)
            finish_read(checkpointer, job);
        else
            finish_write(checkpointer, job);
    }
    job_deinit(job);
    checkpointer->options.request_step(checkpointer->options.context);
}

/* Requests */

static void submit_job(struct checkpointer *checkpointer)
{
    struct job *job = &checkpointer->job;
    job->relay_id = string_copy(checkpointer->session->relay_id);
    job->query.relay_id = job->relay_id;
    job->key = string_copy(checkpointer->key);
    cancel_scope_add_token(&checkpointer->jobs, &checkpointer->cancel_token);
    worker_submit(checkpointer->worker, run_job, finish_job, checkpointer);
}

static void start_read(struct checkpointer *checkpointer)
{
    const struct inspection *inspection = &checkpointer->session->inspection;
    checkpointer->job.is_read = true;
    checkpointer->job.query = (struct checkpoint_query){
        .generation = inspection->generation,
        .confirmed_lsn = checkpointer->writes_positions ? checkpointer->confirmed_lsn : 0,
        .needs_baseline = !inspection->baseline_is_stored};
    submit_job(checkpointer);
}

static void prepare_checkpoint_write(struct checkpointer *checkpointer, lsn_t lsn)
{
    struct job *job = &checkpointer->job;
    struct resume_point checkpoint = delivery_get_resume_point(checkpointer->options.delivery);
    checkpoint.position = position_from_boundary(lsn);
    checkpoint.last_event_lsn =
        MAX(checkpoint.last_event_lsn, checkpointer->checkpoint.last_event_lsn);
    checkpoint.observed_from_lsn = checkpointer->checkpoint.observed_from_lsn;
    if (!has_unstored_prefix(checkpointer))
        checkpoint.delivered_prefix = checkpointer->checkpoint.delivered_prefix;
    if (checkpoint.delivered_prefix.end_position.lsn < lsn)
        checkpoint.delivered_prefix = (struct transaction_prefix){};
    job->delivered_prefix = checkpoint.delivered_prefix;
    checkpoint_encode(checkpointer->options.config, &checkpoint, &job->checkpoint_value);
    job->lsn = lsn;
    for (size_t i = 0; i < checkpointer->obsolete_keys.count; i++)
        string_list_add(&job->obsolete_keys, checkpointer->obsolete_keys.items[i]);
    checkpointer->is_key_used = true;
}

static void start_write_if_due(struct checkpointer *checkpointer, lsn_t verified_lsn)
{
    const struct inspection *inspection = &checkpointer->session->inspection;
    struct job *job = &checkpointer->job;
    lsn_t lsn = MAX(verified_lsn, checkpointer->confirmed_lsn);
    if (checkpointer->writes_positions && lsn > checkpointer->checkpoint.position.lsn)
        prepare_checkpoint_write(checkpointer, lsn);
    else if (has_unstored_prefix(checkpointer))
        prepare_checkpoint_write(checkpointer, checkpointer->checkpoint.position.lsn);
    if (has_unstored_baseline(checkpointer))
        checkpoint_encode_baseline(inspection->generation, inspection->baseline_cache.baseline,
                                   inspection->baseline_cache.stored, &job->baseline_value);
    if (job->checkpoint_value.size > 0 || job->baseline_value.size > 0)
        submit_job(checkpointer);
}

static void on_generation_updated(void *context, const PGresult *result)
{
    struct checkpointer *checkpointer = context;
    checkpointer->generation_update = GENERATION_UPDATE_FINISHED;
    if (result)
        request_reconnect(checkpointer, nullptr);
    else
        log_warning("could not store the slot generation in the comment of publication \"%s\"",
                    checkpointer->options.config->postgres.publication);
}

/* Returns false while the update is running. It changes the catalog, so the session then ends. */
static bool update_generation(struct checkpointer *checkpointer)
{
    const struct inspection *inspection = &checkpointer->session->inspection;
    bool is_due = inspection->generation == GENERATION_NONE
                      ? !checkpointer->is_refused && checkpointer->checkpoint.system_id != 0
                      : checkpointer->is_refused;
    if (is_due && checkpointer->writes_positions && inspection->is_generation_writable &&
        checkpointer->generation_update == GENERATION_UPDATE_NOT_STARTED) {
        AUTO(buffer) struct buffer sql = {};
        buffer_append_string(&sql, RELAY_COMMENT_SETTINGS_SQL);
        const struct comment_edit edit = {.baseline_sql = checkpointer->is_refused
                                                              ? BASELINE_CLEAR_GENERATION_SQL
                                                              : BASELINE_RENEW_GENERATION_SQL};
        publication_comment_append_edit_sql(checkpointer->options.config, nullptr, &edit, &sql);
        checkpointer->generation_update = GENERATION_UPDATE_RUNNING;
        query_queue_submit(checkpointer->query_queue, buffer_get_string(&sql), true,
                           on_generation_updated, checkpointer);
    }
    return checkpointer->generation_update != GENERATION_UPDATE_RUNNING;
}

lsn_t checkpointer_step(struct checkpointer *checkpointer, lsn_t verified_lsn)
{
    if (checkpointer->is_reconnect_requested || !update_generation(checkpointer))
        return 0;
    verified_lsn = MIN(verified_lsn, checkpoint_verifier_get_confirm_limit(checkpointer->verifier));
    if (!worker_is_busy(checkpointer->worker) &&
        !evtimer_pending(checkpointer->retry_timer, nullptr)) {
        if (checkpointer->needs_read)
            start_read(checkpointer);
        else
            start_write_if_due(checkpointer, verified_lsn);
    }
    if (checkpointer->is_refused)
        return verified_lsn;
    if (checkpointer->needs_read || has_unstored_baseline(checkpointer))
        return 0;
    return checkpointer->writes_positions ? MIN(verified_lsn, checkpointer->checkpoint.position.lsn)
                                          : verified_lsn;
}

bool checkpointer_verify_position(struct checkpointer *checkpointer, struct position position)
{
    if (checkpointer->is_holding_stream)
        return false;
    if (checkpoint_verifier_verify_position(checkpointer->verifier, position))
        return true;
    request_reconnect(checkpointer, nullptr);
    return false;
}

/* Sessions */

void checkpointer_attach_session(struct checkpointer *checkpointer, const struct session *session,
                                 struct query_queue *query_queue)
{
    checkpointer->session = session;
    checkpointer->query_queue = query_queue;
    checkpointer->confirmed_lsn = session->slot_status.confirmed_lsn;
    checkpointer->generation_update = GENERATION_UPDATE_NOT_STARTED;
    checkpointer->is_reconnect_requested = false;
    replace_key(checkpointer);

    /* After an ordinary reconnect, the checkpoint in memory is still the highest. */
    const struct resume_point *checkpoint = &checkpointer->checkpoint;
    bool is_checkpoint_current = !checkpointer->needs_read &&
                                 checkpoint->generation == session->inspection.generation &&
                                 checkpoint->timeline == session->identity.timeline &&
                                 checkpoint->position.lsn >= checkpointer->confirmed_lsn;
    checkpointer->needs_read =
        !checkpointer->is_refused &&
        (checkpointer->writes_positions
             ? !is_checkpoint_current
             : !session->inspection.baseline_is_stored && checkpointer->needs_read &&
                   !checkpointer->options.config->command.retire_checkpoint);
    checkpointer->is_holding_stream = checkpointer->needs_read;
    if (checkpointer->is_refused)
        forget_checkpoint(checkpointer);
}

void checkpointer_detach_session(struct checkpointer *checkpointer)
{
    cancel_scope_cancel_all(&checkpointer->jobs);
    if (checkpointer->session)
        query_queue_cancel_callbacks(checkpointer->query_queue, checkpointer);
    checkpointer->needs_read |= checkpoint_verifier_cancel(checkpointer->verifier);
    checkpointer->session = nullptr;
    checkpointer->holder_pid = 0;
}

static void on_holder_result(void *context, const PGresult *result)
{
    struct checkpointer *checkpointer = context;
    if (result && PQntuples(result) > 0) {
        checkpointer->is_holder_legacy = true;
        checkpointer->legacy_holder_lsn = lsn_parse(PQgetvalue(result, 0, 0));
    }
}

void checkpointer_handle_standby_status(struct checkpointer *checkpointer,
                                        struct query_queue *query_queue,
                                        const struct slot_status *slot_status)
{
    checkpointer->needs_read = true;
    if (slot_status->active_pid == 0 || !checkpointer->writes_positions)
        return;
    if (slot_status->active_pid != checkpointer->holder_pid) {
        checkpointer->holder_pid = slot_status->active_pid;
        checkpointer->is_holder_legacy = false;
        AUTO(string)
        char *sql = slot_status_build_legacy_holder_query(checkpointer->options.config);
        query_queue_submit(query_queue, sql, true, on_holder_result, checkpointer);
    } else if (checkpointer->is_holder_legacy) {
        checkpointer->legacy_holder_lsn = slot_status->confirmed_lsn;
    }
}

bool checkpointer_is_starting(const struct checkpointer *checkpointer)
{
    return checkpointer->session && !checkpointer->is_refused &&
           checkpointer->topic_failure_start_us == 0 &&
           (checkpointer->is_holding_stream || has_unstored_baseline(checkpointer) ||
            has_unstored_prefix(checkpointer) ||
            (checkpointer->writes_positions && checkpointer->checkpoint.system_id == 0));
}

bool checkpointer_is_refused(const struct checkpointer *checkpointer)
{
    return checkpointer->is_refused;
}

static void on_retry_timer(evutil_socket_t, short, void *context)
{
    const struct checkpointer *checkpointer = context;
    checkpointer->options.request_step(checkpointer->options.context);
}

struct checkpointer *checkpointer_new(const struct checkpointer_options *options)
{
    struct checkpointer *checkpointer = memory_new(1, sizeof(*checkpointer));
    checkpointer->options = *options;
    checkpointer->writes_positions =
        !options->config->delivery.exactly_once && !options->config->command.retire_checkpoint;
    checkpointer->worker = worker_new(options->base);
    checkpointer->retry_timer = evtimer_new(options->base, on_retry_timer, checkpointer);
    checkpointer->verifier = checkpoint_verifier_new();
    checkpointer->needs_read = true;
    return checkpointer;
}

void checkpointer_close(struct checkpointer *checkpointer)
{
    checkpointer_detach_session(checkpointer);
    event_del(checkpointer->retry_timer);
    worker_submit(checkpointer->worker, free_writer, nullptr, checkpointer);
}

bool checkpointer_is_busy(const struct checkpointer *checkpointer)
{
    return worker_is_busy(checkpointer->worker);
}

void checkpointer_free(struct checkpointer *checkpointer)
{
    worker_free(checkpointer->worker);
    event_free(checkpointer->retry_timer);
    checkpoint_verifier_free(checkpointer->verifier);
    string_list_deinit(&checkpointer->obsolete_keys);
    free(checkpointer->stored_baseline);
    free(checkpointer->key);
    free(checkpointer);
}
