#include "cleanup_model.h"

#include "process.h"
#include "support.h"

#include <sys/param.h>

static constexpr size_t ENTRY_BYTES = 100;

struct cleanup_queue {
    struct process *process;
    struct callback on_progress;
    struct timer timer;
    size_t event_indexes[MAX_EVENT_COUNT + 1]; /* in stream order */
    size_t entry_count;
    struct position last_added;
    struct position allowed;
};

static int64_t blocked_until_us;

void cleanup_model_block(int64_t duration_us)
{
    blocked_until_us = get_time_us() + duration_us;
}

static struct position get_position(const struct cleanup_queue *cleanup, size_t index)
{
    return scenario->events[cleanup->event_indexes[index]].position;
}

static bool is_allowed(const struct cleanup_queue *cleanup, size_t index)
{
    return index < cleanup->entry_count &&
           !position_is_before(cleanup->allowed, get_position(cleanup, index));
}

static void set_entry_count(struct cleanup_queue *cleanup, size_t count)
{
    cleanup->entry_count = count;
    cleanup->process->identity.cleanup_bytes = count * ENTRY_BYTES;
}

static void schedule_batch(struct cleanup_queue *cleanup)
{
    if (!cleanup->timer.is_running && is_allowed(cleanup, 0))
        event_loop_start_timer(&cleanup->timer, MAX(blocked_until_us - get_time_us(), 0) +
                                                    draw_log_uniform(200, 30 * MS));
}

static void delete_rows(void *context)
{
    struct cleanup_queue *cleanup = context;
    size_t max_count = (size_t)draw_between(1, 40), count = 0;
    for (; count < max_count && is_allowed(cleanup, count); count++)
        checker_handle_cleanup(cleanup->event_indexes[count]);
    TRACE("relay %u: cleans up %zu rows", cleanup->process->id, count);
    set_entry_count(cleanup, cleanup->entry_count - count);
    memmove(cleanup->event_indexes, cleanup->event_indexes + count,
            cleanup->entry_count * sizeof(size_t));
    schedule_batch(cleanup);
    cleanup->on_progress.function(cleanup->on_progress.context);
}

static struct cleanup_queue *create_cleanup(void *loop, const struct config *config,
                                            struct callback on_progress)
{
    if (!scenario->has_cleanup)
        return nullptr;
    struct cleanup_queue *cleanup = memory_new(1, sizeof(*cleanup));
    cleanup->process = process_get_by_config(config);
    cleanup->on_progress = on_progress;
    event_loop_init_timer(&cleanup->timer, loop, delete_rows, cleanup);
    return cleanup;
}

static void add_row(struct cleanup_queue *cleanup, const struct row *row, struct position position)
{
    if (!position_is_before(cleanup->last_added, position))
        return;
    cleanup->last_added = position;
    cleanup->event_indexes[cleanup->entry_count] = strtoul(row->values[0].data, nullptr, 10);
    set_entry_count(cleanup, cleanup->entry_count + 1);
}

static void allow_up_to(struct cleanup_queue *cleanup, struct position position)
{
    cleanup->allowed = position_max(cleanup->allowed, position);
    schedule_batch(cleanup);
}

static void rewind_to(struct cleanup_queue *cleanup, struct position position)
{
    size_t count = cleanup->entry_count;
    while (count > 0 && position_is_before(position, get_position(cleanup, count - 1)))
        count--;
    set_entry_count(cleanup, count);
    cleanup->last_added = position_min(cleanup->last_added, position);
    cleanup->allowed = position_min(cleanup->allowed, position);
}

static struct position get_completed_position(const struct cleanup_queue *cleanup)
{
    if (!is_allowed(cleanup, 0))
        return cleanup->allowed;
    struct position position = get_position(cleanup, 0);
    position.ordinal--;
    return position;
}

static size_t get_memory_bytes(const struct cleanup_queue *cleanup)
{
    return cleanup->entry_count * ENTRY_BYTES;
}

static const char *get_not_ready_reason(const struct cleanup_queue *)
{
    return get_time_us() < blocked_until_us ? "the cleanup is blocked" : nullptr;
}

static bool is_busy(const struct cleanup_queue *)
{
    return false;
}

static void destroy_cleanup(struct cleanup_queue *cleanup)
{
    event_loop_stop_timer(&cleanup->timer);
    free(cleanup);
}

struct cleanup_operations cleanup_model_get_operations(void)
{
    return (struct cleanup_operations){
        .create = create_cleanup,
        .add_row = add_row,
        .allow_up_to = allow_up_to,
        .rewind_to = rewind_to,
        .get_completed_position = get_completed_position,
        .get_memory_bytes = get_memory_bytes,
        .get_not_ready_reason = get_not_ready_reason,
        .is_busy = is_busy,
        .destroy = destroy_cleanup,
    };
}
