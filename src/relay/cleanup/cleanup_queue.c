/*
 * Each entry is in one of three lists, all sorted by position: `pending_entries`, the batch on the
 * worker thread, or `retry_entries`, which keeps a failed row from delaying later rows.
 */
#include "walpost/relay/cleanup/cleanup_queue.h"

#include "walpost/observability/log.h"
#include "walpost/relay/cleanup/row_identity.h"
#include "walpost/system/backoff.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"
#include "walpost/system/worker.h"

#include <sys/param.h>
#include <utlist.h>

static constexpr int MAX_BATCH_ROWS = 4000;
/* Each batch reads all rows that have one of its ids, so it is this much larger if ids repeat. */
static constexpr size_t MAX_BATCH_SCALE = 16;

/* Below a full batch, starts are this far apart, so that a busier outbox gets larger batches. */
static constexpr int64_t BATCH_INTERVAL_US = 25 * MILLISECOND_US;
static constexpr int64_t MAX_RETRY_DELAY_US = SECOND_US;
/* How long each condition lasts before it is reported. */
static constexpr int64_t STALL_WARNING_US = SECOND_US;
static constexpr int64_t SLOW_BATCH_WARNING_US = 3 * SECOND_US;
static constexpr int64_t LAG_WARNING_US = 10 * SECOND_US;

struct cleanup_entry {
    struct cleanup_entry *prev, *next;
    struct position position;
    struct cleanup_row row;
    size_t size; /* of the whole entry */
    char strings[];
};

/* Owned by the worker thread while `entries` is not empty. */
struct cleanup_job {
    struct cleanup_entry *entries;
    struct cleanup_row **rows;
    size_t row_count;
    size_t row_limit; /* of the next batch */
    bool is_retry;
    int64_t started_us;
    bool is_complete;
    struct error err;
};

struct cleanup_queue {
    struct row_identifier *row_identifier;
    struct cleanup_executor *executor;
    struct worker *worker;
    struct event *timer;
    void (*on_progress)(void *context);
    void *context;

    struct cleanup_entry *pending_entries;
    struct cleanup_entry *retry_entries;
    struct cleanup_job batch;
    size_t bytes;
    struct position last_added;
    struct position committed;
    size_t ready_count; /* the rows at the head of `pending_entries` that are allowed */
    struct cleanup_entry *first_uncommitted; /* the one after them */

    int64_t retry_due_us;
    unsigned retry_count;
    int64_t stalled_since_us; /* 0 while no row awaits a retry */
    int64_t behind_since_us;  /* 0 unless the last batch was full */
    bool is_slow;
    struct error stall_error; /* ERROR_NONE if there is none */
};

static const struct error slow_batch_warning = {
    .message = "cleanup is slow: Postgres has not finished one batch in 3 s",
    .hint = "Delivery pauses once --max-buffer is full. Look for a missing index on the id column "
            "or a slow trigger.",
};

static void remove_entry(struct cleanup_queue *queue, struct cleanup_entry **list,
                         struct cleanup_entry *entry)
{
    DL_DELETE(*list, entry);
    queue->bytes -= entry->size;
    free(entry);
}

/* The executor has sorted the rows, so equal ids are adjacent. */
static size_t compute_row_limit(const struct cleanup_job *batch)
{
    size_t id_count = 1;
    for (size_t i = 1; i < batch->row_count; i++)
        id_count += strcmp(batch->rows[i - 1]->id, batch->rows[i]->id) != 0;
    return MAX_BATCH_ROWS * MIN(batch->row_count / id_count, MAX_BATCH_SCALE);
}

static void run_batch(void *job)
{
    struct cleanup_queue *queue = job;
    struct cleanup_job *batch = &queue->batch;
    batch->is_complete = cleanup_executor_process_rows(
        queue->executor, batch->rows, batch->row_count, batch->started_us, &batch->err);
    batch->row_limit = compute_row_limit(batch);
}

static void schedule_batch(struct cleanup_queue *queue);

static void record_failure(struct cleanup_queue *queue, int64_t now_us)
{
    if (!queue->stalled_since_us) {
        queue->stalled_since_us = now_us;
        queue->retry_count = 0;
    }
    int64_t stalled_us = now_us - queue->stalled_since_us;
    queue->retry_due_us =
        now_us + backoff_compute(BATCH_INTERVAL_US, MAX_RETRY_DELAY_US, queue->retry_count++ / 2);
    if (stalled_us >= STALL_WARNING_US) {
        queue->stall_error = queue->batch.err;
        log_diagnostic(LOG_LEVEL_WARNING, &queue->stall_error);
    }
}

static void check_lag(struct cleanup_queue *queue, int64_t now_us)
{
    if (queue->ready_count < MAX_BATCH_ROWS) {
        queue->behind_since_us = 0;
    } else if (!queue->behind_since_us) {
        queue->behind_since_us = now_us;
    } else if (now_us - queue->behind_since_us >= LAG_WARNING_US) {
        queue->behind_since_us = now_us;
        log_warning(
            "cleanup is slower than delivery, which it holds back once --max-buffer is full");
    }
}

static void finish_batch(void *job)
{
    struct cleanup_queue *queue = job;
    struct cleanup_job *batch = &queue->batch;
    int64_t now_us = clock_get_monotonic_us();
    /* A series of rows that are each locked briefly is not a stall. */
    if (batch->is_retry && batch->entries->row.is_done) {
        if (queue->stall_error.kind != ERROR_NONE)
            log_info("cleanup resumed");
        queue->stall_error.kind = ERROR_NONE;
        queue->stalled_since_us = 0;
    }
    struct cleanup_entry *entry, *next;
    DL_FOREACH_SAFE(batch->entries, entry, next)
    {
        if (entry->row.is_done)
            remove_entry(queue, &batch->entries, entry);
    }
    if (!batch->is_complete && (batch->is_retry || !queue->retry_entries))
        record_failure(queue, now_us);
    if (batch->is_retry) {
        DL_CONCAT(batch->entries, queue->retry_entries);
        queue->retry_entries = batch->entries;
    } else {
        DL_CONCAT(queue->retry_entries, batch->entries);
    }
    batch->entries = nullptr;
    queue->is_slow = false;
    check_lag(queue, now_us);
    event_del(queue->timer);
    schedule_batch(queue);
    queue->on_progress(queue->context);
}

static void start_batch(struct cleanup_queue *queue, int64_t now_us)
{
    struct cleanup_job *batch = &queue->batch;
    batch->is_retry = queue->retry_entries && now_us >= queue->retry_due_us;
    struct cleanup_entry **source_list =
        batch->is_retry ? &queue->retry_entries : &queue->pending_entries;
    batch->rows = memory_resize(batch->rows, batch->row_limit, sizeof(struct cleanup_row *));
    for (batch->row_count = 0; *source_list && *source_list != queue->first_uncommitted &&
                               batch->row_count < batch->row_limit;) {
        struct cleanup_entry *entry = *source_list;
        DL_DELETE(*source_list, entry);
        DL_APPEND(batch->entries, entry);
        entry->row.is_transaction_delivered = entry->position.lsn < queue->committed.lsn;
        batch->rows[batch->row_count++] = &entry->row;
    }
    if (batch->row_count == 0) {
        schedule_batch(queue);
        return;
    }
    if (!batch->is_retry)
        queue->ready_count -= batch->row_count;
    batch->started_us = now_us;
    event_loop_schedule_timer(queue->timer, SLOW_BATCH_WARNING_US);
    worker_submit(queue->worker, run_batch, finish_batch, queue);
}

/* Only the timer starts a batch, so the owner may free the queue in `on_progress`. */
static void schedule_batch(struct cleanup_queue *queue)
{
    if (queue->batch.entries || (!queue->retry_entries && queue->ready_count == 0))
        return;
    int64_t due_us = queue->retry_entries ? queue->retry_due_us : INT64_MAX;
    int64_t next_batch_us =
        queue->ready_count >= MAX_BATCH_ROWS ? 0 : queue->batch.started_us + BATCH_INTERVAL_US;
    if (queue->ready_count > 0 && next_batch_us < due_us)
        due_us = next_batch_us;
    int64_t now_us = clock_get_monotonic_us();
    event_loop_schedule_timer(queue->timer, due_us > now_us ? due_us - now_us : 0);
}

static void on_timer(evutil_socket_t, short, void *context)
{
    struct cleanup_queue *queue = context;
    if (!queue->batch.entries) {
        start_batch(queue, clock_get_monotonic_us());
        return;
    }
    queue->is_slow = true;
    log_diagnostic(LOG_LEVEL_WARNING, &slow_batch_warning);
}

struct cleanup_queue *cleanup_queue_new(struct event_base *base, const struct config *config,
                                        void (*on_progress)(void *context), void *context)
{
    if (config->cleanup.action == CLEANUP_KEEP)
        return nullptr;
    struct cleanup_queue *queue = memory_new(1, sizeof(*queue));
    queue->row_identifier = row_identifier_new(config->record_template);
    queue->executor = cleanup_executor_new(config, &config->cleanup);
    queue->batch.row_limit = MAX_BATCH_ROWS;
    queue->worker = worker_new(base);
    queue->timer = evtimer_new(base, on_timer, queue);
    queue->on_progress = on_progress;
    queue->context = context;
    return queue;
}

void cleanup_queue_add_row(struct cleanup_queue *queue, const struct row *row,
                           struct position position)
{
    if (!position_is_before(queue->last_added, position))
        return;
    queue->last_added = position;
    struct cleanup_row identified;
    struct bytes strings = row_identifier_identify(queue->row_identifier, row, &identified);
    if (!strings.data)
        return;
    struct cleanup_entry *entry = memory_new(1, sizeof(*entry) + strings.size);
    entry->size = sizeof(*entry) + strings.size;
    memcpy(entry->strings, strings.data, strings.size);
    entry->position = position;
    entry->row = identified;
    entry->row.id = entry->strings;
    size_t id_size = strlen(entry->row.id) + 1;
    entry->row.key_candidates = id_size < strings.size ? entry->strings + id_size : nullptr;
    DL_APPEND(queue->pending_entries, entry);
    queue->bytes += entry->size;
    if (!queue->first_uncommitted)
        queue->first_uncommitted = entry;
}

void cleanup_queue_allow_up_to(struct cleanup_queue *queue, struct position position)
{
    if (position_is_before(queue->committed, position))
        queue->committed = position;
    size_t previous_ready_count = queue->ready_count;
    while (queue->first_uncommitted &&
           !position_is_before(queue->committed, queue->first_uncommitted->position)) {
        queue->first_uncommitted = queue->first_uncommitted->next;
        queue->ready_count++;
    }
    if (queue->ready_count > previous_ready_count &&
        (previous_ready_count == 0 || queue->ready_count >= MAX_BATCH_ROWS))
        schedule_batch(queue);
}

void cleanup_queue_rewind_to(struct cleanup_queue *queue, struct position position)
{
    struct cleanup_entry *entry = queue->first_uncommitted;
    if (entry && position_is_before(position, entry->position))
        queue->first_uncommitted = nullptr;
    for (struct cleanup_entry *next; entry; entry = next) {
        next = entry->next;
        if (position_is_before(position, entry->position))
            remove_entry(queue, &queue->pending_entries, entry);
    }
    if (position_is_before(position, queue->last_added))
        queue->last_added = position;
    if (position_is_before(position, queue->committed))
        queue->committed = position;
}

struct position cleanup_queue_get_completed_position(const struct cleanup_queue *queue)
{
    const struct cleanup_entry *heads[] = {queue->retry_entries, queue->batch.entries,
                                           queue->pending_entries};
    struct position done = queue->committed;
    for (size_t i = 0; i < ARRAY_LENGTH(heads); i++)
        if (heads[i] && !position_is_before(done, heads[i]->position))
            done = (struct position){heads[i]->position.lsn, heads[i]->position.ordinal - 1};
    return done;
}

size_t cleanup_queue_get_memory_bytes(const struct cleanup_queue *queue)
{
    return queue->bytes;
}

const char *cleanup_queue_get_not_ready_reason(const struct cleanup_queue *queue)
{
    if (queue->stall_error.kind != ERROR_NONE)
        return queue->stall_error.message;
    return queue->is_slow ? slow_batch_warning.message : nullptr;
}

bool cleanup_queue_is_busy(const struct cleanup_queue *queue)
{
    return worker_is_busy(queue->worker);
}

void cleanup_queue_free(struct cleanup_queue *queue)
{
    if (!queue)
        return;
    while (queue->pending_entries)
        remove_entry(queue, &queue->pending_entries, queue->pending_entries);
    while (queue->retry_entries)
        remove_entry(queue, &queue->retry_entries, queue->retry_entries);
    event_free(queue->timer);
    worker_free(queue->worker);
    cleanup_executor_free(queue->executor);
    row_identifier_free(queue->row_identifier);
    free(queue->batch.rows);
    free(queue);
}
