/*
 * Every way in which the delivery interacts with the outside: clocks, timers, the worker thread,
 * the log, the Kafka producer and the cleanup. system_environment.c implements it for the program,
 * and tests/simulation with deterministic models.
 */
#pragma once

#include "walpost/kafka/metadata.h"
#include "walpost/kafka/partitioner.h"
#include "walpost/kafka/producer.h"
#include "walpost/model/row.h"

struct cleanup_queue;
struct timer;
struct wakeup;
struct worker;

/* A function that the event loop calls. */
struct callback {
    void (*function)(void *context);
    void *context;
};

/* As in system/clock.h. */
struct clock_operations {
    int64_t (*get_monotonic_us)(void);
    int64_t (*get_wall_us)(void);
    int64_t (*get_backoff_us)(unsigned failure_count);
};

/* One-shot timers. Starting a running timer replaces its deadline. */
struct timer_operations {
    struct timer *(*create)(void *loop, struct callback callback);
    void (*start)(struct timer *timer, int64_t delay_us);
    void (*stop)(struct timer *timer);
    void (*destroy)(struct timer *timer);
};

/* A file descriptor to which another thread writes to have the callback called. */
struct wakeup_operations {
    struct wakeup *(*create)(void *loop, struct callback callback);
    int (*get_fd)(const struct wakeup *wakeup);
    void (*trigger)(struct wakeup *wakeup);
    /* A wakeup is enabled when it is created. */
    void (*set_enabled)(struct wakeup *wakeup, bool is_enabled);
    void (*destroy)(struct wakeup *wakeup);
};

/* As in system/worker.h. */
struct worker_operations {
    struct worker *(*create)(void *loop);
    void (*submit)(struct worker *worker, void (*run)(void *job), void (*finish)(void *job),
                   void *job);
    bool (*is_busy)(const struct worker *worker);
    void (*destroy)(struct worker *worker);
};

/* As in observability/log.h. */
struct log_operations {
    void (*write)(enum log_level level, const char *format, ...) PRINTF(2, 3);
    void (*write_error)(enum log_level level, const struct error *err);
};

/* As in kafka/producer.h, kafka/metadata.h and kafka/partitioner.h. */
struct producer_operations {
    typeof(partitioner_get_function) *get_partitioner;
    typeof(producer_new) *create;
    typeof(producer_initialize) *initialize;
    typeof(producer_set_wakeup_fd) *set_wakeup_fd;
    typeof(producer_create_topic_handle) *create_topic_handle;
    typeof(metadata_fetch_partition_counts) *fetch_partition_counts;
    typeof(producer_fetch_topic_limits) *fetch_topic_limits;
    typeof(producer_send_record) *send_record;
    typeof(producer_poll_reports) *poll_reports;
    typeof(producer_switch_transaction) *switch_transaction;
    typeof(producer_commit_transaction) *commit_transaction;
    typeof(producer_cancel) *cancel;
    typeof(producer_free) *destroy;
};

/* As in relay/cleanup/cleanup_queue.h. */
struct cleanup_operations {
    struct cleanup_queue *(*create)(void *loop, const struct config *config,
                                    struct callback on_progress);
    void (*add_row)(struct cleanup_queue *cleanup, const struct row *row, struct position position);
    void (*allow_up_to)(struct cleanup_queue *cleanup, struct position position);
    void (*rewind_to)(struct cleanup_queue *cleanup, struct position position);
    struct position (*get_completed_position)(const struct cleanup_queue *cleanup);
    size_t (*get_memory_bytes)(const struct cleanup_queue *cleanup);
    const char *(*get_not_ready_reason)(const struct cleanup_queue *cleanup);
    bool (*is_busy)(const struct cleanup_queue *cleanup);
    void (*destroy)(struct cleanup_queue *cleanup);
};

struct delivery_environment {
    void *loop; /* the first argument of each `create` that has one of this name */
    struct clock_operations clock;
    struct timer_operations timer;
    struct wakeup_operations wakeup;
    struct worker_operations worker;
    struct log_operations log;
    struct producer_operations producer;
    struct cleanup_operations cleanup;
};
