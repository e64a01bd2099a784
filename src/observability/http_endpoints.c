#include "walpost/observability/http_endpoints.h"

#include "walpost/observability/http_server.h"
#include "walpost/observability/log.h"
#include "walpost/observability/printable.h"

struct http_endpoints {
    struct http_server *server;
    const struct metrics *metrics;
    void (*fill_gauges)(void *context, struct relay_gauges *gauges);
    void *context;
};

struct response {
    const char *status;
    const char *type_parameters;
    struct buffer body;
};

static void set_text_response(struct response *response, const char *status, const char *text)
{
    response->status = status;
    printable_append_string(&response->body, text, " ");
    buffer_append_string(&response->body, "\n");
}

static void handle_get(const struct http_endpoints *endpoints, const char *path,
                       struct response *response)
{
    struct relay_gauges gauges = {};
    if (strcmp(path, "/healthz") == 0) {
        set_text_response(response, "200 OK", "ok");
    } else if (strcmp(path, "/readyz") == 0) {
        endpoints->fill_gauges(endpoints->context, &gauges);
        if (gauges.not_ready_reason)
            set_text_response(response, "503 Service Unavailable", gauges.not_ready_reason);
        else
            set_text_response(response, "200 OK", relay_state_get_name(gauges.state));
    } else if (strcmp(path, "/metrics") == 0) {
        endpoints->fill_gauges(endpoints->context, &gauges);
        response->status = "200 OK";
        response->type_parameters = "; version=0.0.4";
        metrics_render(endpoints->metrics, &gauges, &response->body);
    } else {
        set_text_response(response, "404 Not Found",
                          "walpost serves /metrics, /healthz and /readyz");
    }
}

/* Only the request's first line matters. */
static void handle_request(void *context, char *request, struct buffer *reply)
{
    char *rest = request ? strsep(&request, "\n") : nullptr;
    const char *method = strsep(&rest, " ");
    char *target = strsep(&rest, " ");
    bool is_head = method && strcmp(method, "HEAD") == 0;

    struct response response = {.type_parameters = ""};
    if (!method)
        set_text_response(&response, "431 Request Header Fields Too Large",
                          "the request is too large");
    else if (!rest || strncmp(rest, "HTTP/1.", strlen("HTTP/1.")) != 0)
        set_text_response(&response, "400 Bad Request", "this is not an HTTP/1 request");
    else if (!is_head && strcmp(method, "GET") != 0)
        set_text_response(&response, "405 Method Not Allowed", "only GET and HEAD are served");
    else
        handle_get(context, strsep(&target, "?"), &response);

    buffer_printf(reply,
                  "HTTP/1.1 %s\r\nContent-Type: text/plain%s; charset=utf-8\r\n"
                  "Content-Length: %zu\r\nAllow: GET, HEAD\r\nCache-Control: no-store\r\n"
                  "X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
                  response.status, response.type_parameters, response.body.size);
    if (!is_head)
        buffer_append(reply, response.body.data, response.body.size);
    buffer_deinit(&response.body);
}

struct http_endpoints *
http_endpoints_new(struct event_base *base, const struct listen_address *address,
                   const struct metrics *metrics,
                   void (*fill_gauges)(void *context, struct relay_gauges *gauges), void *context,
                   struct error *err)
{
    struct http_endpoints *endpoints = memory_new(1, sizeof(*endpoints));
    *endpoints =
        (struct http_endpoints){.metrics = metrics, .fill_gauges = fill_gauges, .context = context};
    endpoints->server = http_server_new(base, address, handle_request, endpoints, err);
    if (!endpoints->server) {
        free(endpoints);
        return nullptr;
    }
    log_info("serving /metrics, /healthz and /readyz on port %d",
             http_endpoints_get_port(endpoints));
    return endpoints;
}

void http_endpoints_free(struct http_endpoints *endpoints)
{
    if (endpoints)
        http_server_free(endpoints->server);
    free(endpoints);
}

int http_endpoints_get_port(const struct http_endpoints *endpoints)
{
    return http_server_get_port(endpoints->server);
}
