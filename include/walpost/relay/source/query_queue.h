/*
 * Runs queries on the session's query connection, in order and without blocking the event loop.
 * Postgres closes that connection as soon as it shuts down, which an unread stream cannot detect.
 */
#pragma once

#include "walpost/postgres/connection.h"

#include <event2/event.h>

struct query_queue;

/* Borrows `conn`. No callback may free the queue. */
struct query_queue *query_queue_new(struct event_base *base, PGconn *conn,
                                    void (*on_disconnect)(void *context, const struct error *err),
                                    void *context);

/* The callbacks of unfinished queries are not called. */
void query_queue_free(struct query_queue *queue);

/* Cancels the callback of each query that has been submitted with `context`. */
void query_queue_cancel_callbacks(struct query_queue *queue, const void *context);

/* A failed query calls `on_disconnect`. With `is_optional`, it calls `on_result` with nullptr. */
void query_queue_submit(struct query_queue *queue, const char *sql, bool is_optional,
                        void (*on_result)(void *context, const PGresult *result), void *context);
