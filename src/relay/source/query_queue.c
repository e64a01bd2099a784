#include "walpost/relay/source/query_queue.h"

#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"

#include <inttypes.h>
#include <utlist.h>

static constexpr int64_t QUERY_TIMEOUT_US = 15 * SECOND_US;

struct queued_query {
    char *sql;
    bool is_optional;
    void (*on_result)(void *context, const PGresult *result);
    void *context;
    struct queued_query *prev, *next;
};

struct query_queue {
    PGconn *conn;
    void (*on_disconnect)(void *context, const struct error *err);
    void *context;
    struct event *read_event;
    struct event *write_event;
    struct event *timeout_timer;
    struct queued_query *queries; /* the first has been sent */
    PGresult *result;
    bool is_disconnected;
};

static void handle_disconnect(struct query_queue *queue, struct error *err)
{
    queue->is_disconnected = true;
    event_del(queue->read_event);
    event_del(queue->write_event);
    event_del(queue->timeout_timer);
    err->kind = ERROR_UNAVAILABLE;
    queue->on_disconnect(queue->context, err);
}

static void handle_query_error(struct query_queue *queue, const PGresult *result)
{
    struct error err;
    pg_describe_error(queue->conn, result, &err);
    handle_disconnect(queue, &err);
}

static void on_writable(evutil_socket_t, short, void *context)
{
    struct query_queue *queue = context;
    int flush_result = PQflush(queue->conn);
    if (flush_result < 0)
        handle_query_error(queue, nullptr);
    else if (flush_result > 0)
        event_add(queue->write_event, nullptr);
}

static void send_next_query(struct query_queue *queue)
{
    if (!PQsendQuery(queue->conn, queue->queries->sql)) {
        handle_query_error(queue, nullptr);
        return;
    }
    event_loop_schedule_timer(queue->timeout_timer, QUERY_TIMEOUT_US);
    on_writable(-1, 0, queue);
}

static void complete_query(struct query_queue *queue)
{
    struct queued_query *query = queue->queries;
    AUTO(pg_result) PGresult *result = queue->result;
    queue->result = nullptr;
    bool failed = PQresultStatus(result) == PGRES_FATAL_ERROR;
    if (failed && !query->is_optional) {
        handle_query_error(queue, result);
        return;
    }
    DL_DELETE(queue->queries, query);
    event_del(queue->timeout_timer);
    if (queue->queries)
        send_next_query(queue);
    if (query->on_result)
        query->on_result(query->context, failed ? nullptr : result);
    free(query->sql);
    free(query);
}

static void on_readable(evutil_socket_t, short, void *context)
{
    struct query_queue *queue = context;
    if (!PQconsumeInput(queue->conn)) {
        handle_query_error(queue, queue->result);
        return;
    }
    while (!PQisBusy(queue->conn) && queue->queries && !queue->is_disconnected) {
        PGresult *result = PQgetResult(queue->conn);
        if (result) {
            PQclear(queue->result);
            queue->result = result;
        } else {
            complete_query(queue);
        }
    }
}

static void on_timeout(evutil_socket_t, short, void *context)
{
    struct query_queue *queue = context;
    pg_cancel_statement(queue->conn, 0);
    struct error err;
    error_write(&err, ERROR_UNAVAILABLE, "Postgres has not responded to a query for %" PRId64 "s",
                QUERY_TIMEOUT_US / SECOND_US);
    handle_disconnect(queue, &err);
}

struct query_queue *query_queue_new(struct event_base *base, PGconn *conn,
                                    void (*on_disconnect)(void *context, const struct error *err),
                                    void *context)
{
    struct query_queue *queue = memory_new(1, sizeof(*queue));
    queue->conn = conn;
    queue->on_disconnect = on_disconnect;
    queue->context = context;
    queue->read_event = event_new(base, PQsocket(conn), EV_READ | EV_PERSIST, on_readable, queue);
    queue->write_event = event_new(base, PQsocket(conn), EV_WRITE, on_writable, queue);
    queue->timeout_timer = evtimer_new(base, on_timeout, queue);
    event_add(queue->read_event, nullptr);
    return queue;
}

void query_queue_free(struct query_queue *queue)
{
    if (!queue)
        return;
    for (struct queued_query *query = queue->queries, *next; query; query = next) {
        next = query->next;
        free(query->sql);
        free(query);
    }
    PQclear(queue->result);
    event_free(queue->read_event);
    event_free(queue->write_event);
    event_free(queue->timeout_timer);
    free(queue);
}

void query_queue_cancel_callbacks(struct query_queue *queue, const void *context)
{
    for (struct queued_query *query = queue->queries; query; query = query->next)
        if (query->context == context)
            query->on_result = nullptr;
}

void query_queue_submit(struct query_queue *queue, const char *sql, bool is_optional,
                        void (*on_result)(void *context, const PGresult *result), void *context)
{
    if (queue->is_disconnected)
        return;
    struct queued_query *query = memory_new(1, sizeof(*query));
    *query = (struct queued_query){.sql = string_copy(sql),
                                   .is_optional = is_optional,
                                   .on_result = on_result,
                                   .context = context};
    DL_APPEND(queue->queries, query);
    if (queue->queries == query)
        send_next_query(queue);
}
