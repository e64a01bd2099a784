/* The task blocks, so it runs on a worker thread while the event loop serves the probes. */
#include "walpost/jobs/startup_probe.h"

#include "walpost/observability/http_endpoints.h"
#include "walpost/observability/log.h"
#include "walpost/system/event_loop.h"
#include "walpost/system/worker.h"

struct startup_probe {
    const struct config *config;
    int (*task)(const struct config *config);
    const char *not_ready_reason;
    int exit_code;
};

static void fill_gauges(void *context, struct relay_gauges *gauges)
{
    const struct startup_probe *probe = context;
    *gauges = (struct relay_gauges){
        .state = RELAY_CONNECTING,
        .not_ready_reason = probe->not_ready_reason,
        .oldest_undelivered_age_us = -1,
        .lag_bytes = -1,
        .retained_bytes = -1,
        .safe_wal_bytes = -1,
        .table_bytes = -1,
        .buffer_bytes = -1,
        .buffer_limit_bytes = -1,
    };
}

static void run_task(void *context)
{
    struct startup_probe *probe = context;
    probe->exit_code = probe->task(probe->config);
}

int startup_probe_run_task(const struct config *config, int (*task)(const struct config *config),
                           const char *not_ready_reason)
{
    if (!config->observability.listen_address)
        return task(config);
    struct startup_probe probe = {
        .config = config, .task = task, .not_ready_reason = not_ready_reason};
    struct event_base *base = event_loop_new();
    struct metrics *metrics = metrics_new(config->postgres.slot);
    struct error err;
    struct http_endpoints *endpoints = http_endpoints_new(
        base, config->observability.listen_address, metrics, fill_gauges, &probe, &err);
    if (endpoints) {
        struct worker *worker = worker_new(base);
        worker_submit(worker, run_task, nullptr, &probe);
        while (worker_is_busy(worker))
            event_base_loop(base, EVLOOP_ONCE);
        worker_free(worker);
        http_endpoints_free(endpoints);
    } else {
        probe.exit_code = log_fatal_error(&err);
    }
    metrics_free(metrics);
    event_base_free(base);
    return probe.exit_code;
}
