#include "walpost/relay/source/temp_file_guard.h"

#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"

#include <inttypes.h>
#include <sys/param.h>

/* The query stats every data file, so the interval is a multiple of its duration. */
static constexpr int INTERVAL_PER_QUERY_DURATION = 4;
static constexpr int64_t MIN_INTERVAL_US = 50 * MILLISECOND_US;
static constexpr int64_t MAX_INTERVAL_US = 500 * MILLISECOND_US;

/* Postgres ignores an entry of temp_tablespaces on which the role lacks CREATE. */
static const char SIZE_QUERY[] =
    "SET LOCAL statement_timeout = '5s';"
    " SELECT sum(pg_tablespace_size(oid)) AS bytes FROM pg_tablespace"
    " WHERE oid = (SELECT dattablespace FROM pg_database WHERE datname = current_database())"
    " OR current_setting('temp_tablespaces') <> '' AND has_tablespace_privilege(oid, 'CREATE')";

struct temp_file_guard {
    struct query_queue *query_queue;
    struct event *timer;
    void (*on_limit)(void *context, const char *reason);
    void *context;
    uint64_t limit_bytes;
    uint64_t growth_bytes;
    int64_t last_size_bytes; /* INT64_MAX before the first sample */
    int64_t query_started_us;
};

static void on_size(void *context, const PGresult *result)
{
    struct temp_file_guard *guard = context;
    if (!result) {
        guard->on_limit(guard->context, "pg_tablespace_size() failed, so the size of its "
                                        "temporary files cannot be checked");
        return;
    }
    /* Only increases count, so that the removal of another file hides no growth. */
    int64_t size_bytes = pg_get_integer(result, 0, "bytes");
    guard->growth_bytes += (uint64_t)MAX(size_bytes - guard->last_size_bytes, 0);
    guard->last_size_bytes = size_bytes;
    if (guard->growth_bytes > guard->limit_bytes) {
        AUTO(string)
        char *reason = string_format("the server's temporary files and tables grew by more than "
                                     "%" PRIu64 " MB during one read",
                                     guard->limit_bytes >> 20);
        guard->on_limit(guard->context, reason);
        return;
    }
    int64_t interval_us =
        (clock_get_monotonic_us() - guard->query_started_us) * INTERVAL_PER_QUERY_DURATION;
    event_loop_schedule_timer(guard->timer,
                              MIN(MAX(interval_us, MIN_INTERVAL_US), MAX_INTERVAL_US));
}

static void on_timer(evutil_socket_t, short, void *context)
{
    struct temp_file_guard *guard = context;
    guard->query_started_us = clock_get_monotonic_us();
    query_queue_submit(guard->query_queue, SIZE_QUERY, true, on_size, guard);
}

struct temp_file_guard *temp_file_guard_new(struct event_base *base,
                                            struct query_queue *query_queue,
                                            void (*on_limit)(void *context, const char *reason),
                                            void *context)
{
    struct temp_file_guard *guard = memory_new(1, sizeof(*guard));
    *guard = (struct temp_file_guard){
        .query_queue = query_queue, .on_limit = on_limit, .context = context};
    guard->timer = evtimer_new(base, on_timer, guard);
    return guard;
}

void temp_file_guard_free(struct temp_file_guard *guard)
{
    if (!guard)
        return;
    temp_file_guard_stop(guard);
    event_free(guard->timer);
    free(guard);
}

void temp_file_guard_start(struct temp_file_guard *guard, uint64_t limit_bytes)
{
    temp_file_guard_stop(guard);
    guard->limit_bytes = limit_bytes;
    guard->growth_bytes = 0;
    guard->last_size_bytes = INT64_MAX;
    event_loop_schedule_timer(guard->timer, 0);
}

void temp_file_guard_stop(struct temp_file_guard *guard)
{
    query_queue_cancel_callbacks(guard->query_queue, guard);
    event_del(guard->timer);
}
