#include "walpost/relay/source/connector.h"

#include "walpost/observability/log.h"
#include "walpost/system/event_loop.h"
#include "walpost/util/cancellation.h"

struct connector {
    struct connector_options options;
    struct event *timer;
    bool has_validated; /* a session has completed the validation */
    struct cancel_scope jobs;
    struct cancel_token cancel_token;
    int64_t validated_at_s;

    /* Owned by the worker thread while the job runs. */
    struct session_request request;
    struct session *session;
};

/* The session's own error is logged by `on_session_opened`. */
static void log_other_diagnostics(const struct session *session)
{
    const struct diagnostics *diagnostics = &session->inspection.diagnostics;
    for (size_t i = 0; i < diagnostics->count; i++) {
        const struct error *diagnostic = &diagnostics->items[i];
        bool is_warning = diagnostic->severity == SEVERITY_WARNING;
        if (is_warning || strcmp(diagnostic->message, session->err.message) != 0)
            log_diagnostic(is_warning ? LOG_LEVEL_WARNING : LOG_LEVEL_ERROR, diagnostic);
    }
}

static void validate_first_session(struct connector *connector, struct session *session)
{
    if (session->outcome == SESSION_INVALID_SETUP && session->err.kind == ERROR_UNAVAILABLE)
        return;
    log_other_diagnostics(session);
    connector->has_validated = true;
}

static enum connect_action classify_outcome(const struct connector *connector,
                                            const struct session *session)
{
    if (session->outcome == SESSION_STREAMING || session->outcome == SESSION_SLOT_ACTIVE)
        return CONNECT_USE_SESSION;
    if (session->outcome == SESSION_DIVERGED)
        return CONNECT_HALT;
    if (session->err.kind == ERROR_UNAVAILABLE)
        return CONNECT_RETRY;
    /* Credentials that worked once may be in the middle of a rotation. */
    return session->outcome == SESSION_FAILED && connector->has_validated ? CONNECT_RETRY
                                                                          : CONNECT_STOP;
}

static void run_connect(void *context)
{
    struct connector *connector = context;
    connector->session = session_open(&connector->request);
}

static void finish_connect(void *context)
{
    struct connector *connector = context;
    struct session *session = connector->session;
    if (!cancel_token_release(&connector->cancel_token)) {
        session_free(session);
        return;
    }
    if (!connector->has_validated && session->outcome != SESSION_FAILED)
        validate_first_session(connector, session);
    connector->options.on_session_opened(connector->options.context, session,
                                         classify_outcome(connector, session));
}

static void on_timer(evutil_socket_t, short, void *context)
{
    struct connector *connector = context;
    const struct connector_options *options = &connector->options;
    connector->request = (struct session_request){
        .config = options->config,
        .is_reconnect = connector->has_validated,
        .validated_at_s = connector->validated_at_s,
        .needs_startup_lsn = options->config->command.until_caught_up,
        .resume_point = delivery_get_resume_point(options->delivery),
        .start_lsn = delivery_get_watermarks(options->delivery)->confirmable.lsn,
        .reconnect_state = options->reconnect_state,
    };
    cancel_scope_add_token(&connector->jobs, &connector->cancel_token);
    worker_submit(options->worker, run_connect, finish_connect, connector);
}

struct connector *connector_new(const struct connector_options *options)
{
    struct connector *connector = memory_new(1, sizeof(*connector));
    connector->options = *options;
    connector->timer = evtimer_new(options->base, on_timer, connector);
    return connector;
}

void connector_free(struct connector *connector)
{
    if (!connector)
        return;
    event_free(connector->timer);
    free(connector);
}

void connector_schedule_connect(struct connector *connector, int64_t delay_us,
                                int64_t validated_at_s)
{
    connector->validated_at_s = validated_at_s;
    event_loop_schedule_timer(connector->timer, delay_us);
}

void connector_close(struct connector *connector)
{
    cancel_scope_cancel_all(&connector->jobs);
    event_del(connector->timer);
}
