#include "walpost/postgres/lock_watchdog.h"

#include "walpost/postgres/sql_template.h"
#include "walpost/system/deadline.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

static constexpr int POLL_INTERVAL_MS = 200;

static const char LOCK_WAITERS_SQL[] = {
#embed "queries/lock_waiters.sql"
    , 0};

struct lock_watchdog {
    PGconn *conn;
    int64_t watched_pid;
    void (*on_blocking)(void *context);
    void *context;
    pthread_t thread;
    int stop_fd;
    atomic_bool failed;
    struct error failure; /* written before `failed` is set */
};

static void *monitor_locks(void *argument)
{
    struct lock_watchdog *watchdog = argument;
    while (!watchdog->failed &&
           !deadline_poll_fd(deadline_from_timeout(POLL_INTERVAL_MS), watchdog->stop_fd, POLLIN)) {
        AUTO(pg_result)
        PGresult *waiters =
            sql_template_run(watchdog->conn, &watchdog->failure, LOCK_WAITERS_SQL,
                             {"pid", sql_format_integer(watchdog->watched_pid).text});
        watchdog->failed = !waiters;
        if (!waiters || PQntuples(waiters) > 0)
            watchdog->on_blocking(watchdog->context);
    }
    return nullptr;
}

struct lock_watchdog *lock_watchdog_new(const struct config *config, PGconn *watched,
                                        void (*on_blocking)(void *context), void *context,
                                        struct error *err)
{
    AUTO(pg_result)
    PGresult *backend = pg_run_query(watched, err, "SELECT pg_backend_pid() AS pid");
    PGconn *conn = backend ? pg_connect(config, watched, err) : nullptr;
    if (!conn)
        return nullptr;
    struct lock_watchdog *watchdog = memory_new(1, sizeof(*watchdog));
    watchdog->conn = conn;
    watchdog->watched_pid = pg_get_integer(backend, 0, "pid");
    watchdog->on_blocking = on_blocking;
    watchdog->context = context;
    watchdog->stop_fd = eventfd(0, EFD_CLOEXEC);
    if (watchdog->stop_fd < 0 ||
        pthread_create(&watchdog->thread, nullptr, monitor_locks, watchdog) != 0)
        abort();
    return watchdog;
}

void lock_watchdog_free(struct lock_watchdog *watchdog)
{
    if (!watchdog)
        return;
    eventfd_write(watchdog->stop_fd, 1);
    pthread_join(watchdog->thread, nullptr);
    close(watchdog->stop_fd);
    PQfinish(watchdog->conn);
    free(watchdog);
}

bool lock_watchdog_check_health(const struct lock_watchdog *watchdog, struct error *err)
{
    if (!watchdog->failed)
        return true;
    *err = watchdog->failure;
    return error_add_prefix(err, "cannot check pg_locks for sessions that wait for the table");
}
