/*
 * `walpost dead-letters requeue`. A dead letter is deleted only after Kafka has acknowledged its
 * event, so an interruption can repeat events but not lose one.
 */
#include "walpost/cli/commands/dead_letters.h"
#include "walpost/jobs/batch_sender.h"
#include "walpost/observability/log.h"

#include <stdio.h>

struct requeue_state {
    struct dead_letter_store *store;
    const struct dead_letter_entry **queue;
    bool *has_failed; /* for each entry of `queue` */
    size_t count;
    size_t next_index;
    size_t done_count; /* entries below this index are deleted or have failed */
    size_t sent_count;
    size_t failed_count;
    struct dead_letter *current;
    char *database; /* of `current` */
};

static void report_failed_entry(struct requeue_state *requeue,
                                const struct dead_letter_entry *entry, struct error *err)
{
    error_write_prefix(err, "could not requeue dead letter \"%.*s\"", (int)entry->name.size,
                       entry->name.data);
    log_diagnostic(LOG_LEVEL_ERROR, err);
    requeue->failed_count++;
}

/* Skips the dead letters that cannot be read. */
static bool fill_queue(struct requeue_state *requeue, const struct dead_letter_selection *selection,
                       struct error *err)
{
    for (size_t i = 0; i < selection->count; i++) {
        const struct dead_letter_entry *entry = selection->entries[i];
        if (entry->is_partially_deleted) {
            dead_letter_store_delete(requeue->store, entry);
            continue;
        }
        AUTO(dead_letter)
        struct dead_letter *dead_letter = dead_letter_store_read(requeue->store, entry, err);
        if (dead_letter)
            requeue->queue[requeue->count++] = entry;
        else if (err->kind == ERROR_BAD_EVENT)
            report_failed_entry(requeue, entry, err);
        else
            return false;
    }
    return true;
}

static bool read_next_row(void *context, struct row *row, struct error *err)
{
    struct requeue_state *requeue = context;
    dead_letter_free(requeue->current);
    requeue->current = nullptr;
    *row = (struct row){};
    if (requeue->next_index == requeue->count)
        return true;
    requeue->current =
        dead_letter_store_read(requeue->store, requeue->queue[requeue->next_index++], err);
    if (!requeue->current)
        return false;
    free(requeue->database);
    requeue->database = dead_letters_get_database(requeue->current->relay_id);
    *row = *requeue->current->row;
    row->database = requeue->database;
    return true;
}

static bool rewind_rows(void *context, uint64_t row_count, struct error *)
{
    struct requeue_state *requeue = context;
    requeue->next_index = row_count;
    return true;
}

static void on_progress(void *context, uint64_t row_count)
{
    struct requeue_state *requeue = context;
    for (; requeue->done_count < row_count; requeue->done_count++) {
        if (requeue->has_failed[requeue->done_count])
            continue;
        dead_letter_store_delete(requeue->store, requeue->queue[requeue->done_count]);
        requeue->sent_count++;
    }
}

static void on_bad_event(void *context, uint64_t row_index, const struct error *cause)
{
    struct requeue_state *requeue = context;
    if (requeue->has_failed[row_index])
        return;
    requeue->has_failed[row_index] = true;
    struct error err = *cause;
    error_write_hint(&err, "Fix the cause, and requeue it again.");
    report_failed_entry(requeue, requeue->queue[row_index], &err);
}

static bool send_queue(struct requeue_state *requeue, const struct config *config,
                       struct error *err)
{
    /* The dead letter already exists, and its row was cleaned up when it was written. */
    struct config send_config = *config;
    send_config.delivery.dead_letter_topic = nullptr;
    send_config.delivery.missing_topic_timeout_ms = 0;
    send_config.cleanup = (struct cleanup_config){.action = CLEANUP_KEEP};
    const struct row_source source = {.read_row = read_next_row,
                                      .rewind = rewind_rows,
                                      .on_progress = on_progress,
                                      .on_bad_event = on_bad_event,
                                      .relay_id = config->postgres.slot,
                                      .context = requeue};
    if (requeue->count > 0 && !batch_sender_send_rows(&send_config, &source, err))
        return false;
    on_progress(requeue, requeue->count);
    return true;
}

int dead_letters_requeue(const struct config *config, struct dead_letter_store *store,
                         const struct dead_letter_selection *selection)
{
    struct requeue_state requeue = {.store = store,
                                    .queue = memory_new(selection->count, sizeof(void *)),
                                    .has_failed = memory_new(selection->count, sizeof(bool))};
    struct error err;
    int exit_code = 0;
    if (!fill_queue(&requeue, selection, &err) || !send_queue(&requeue, config, &err))
        exit_code = log_fatal_error(&err);
    if (!dead_letter_store_flush(store, &err))
        exit_code = log_fatal_error(&err);
    dead_letter_free(requeue.current);
    free(requeue.database);
    free(requeue.queue);
    free(requeue.has_failed);
    if (exit_code == 0 || requeue.sent_count > 0)
        printf("requeued %zu, still bad %zu\n", requeue.sent_count, requeue.failed_count);
    return exit_code == 0 && requeue.failed_count > 0 ? ERROR_BAD_EVENT : exit_code;
}
