#include "walpost/observability/http_endpoints.h"
#include "walpost/observability/http_server.h"
#include "walpost/observability/log.h"

#include <errno.h>
#include <sys/resource.h>
#include <unistd.h>

#include "unit.h"

#define HEALTHZ "GET /healthz HTTP/1.1\r\nHost: h\r\n\r\n"

struct http_fixture {
    struct event_base *base;
    struct metrics *metrics;
    struct relay_gauges gauges;
    struct http_endpoints *endpoints;
    const char *host;
    struct error err;
    struct buffer response;
};

static void fill_gauges(void *context, struct relay_gauges *gauges)
{
    *gauges = ((struct http_fixture *)context)->gauges;
}

static struct listen_address *parse_address(const char *host, int port)
{
    struct error err;
    AUTO(string) char *text = string_format("%s:%d", host, port);
    struct listen_address *address = listen_address_parse(text, &err);
    assert_non_null(address);
    return address;
}

static struct http_endpoints *start_server(struct http_fixture *fixture, const char *host, int port)
{
    fixture->host = host;
    AUTO(listen_address) struct listen_address *address = parse_address(host, port);
    return http_endpoints_new(fixture->base, address, fixture->metrics, fill_gauges, fixture,
                              &fixture->err);
}

static int set_up(void **state)
{
    struct http_fixture *fixture = *state = memory_new(1, sizeof(*fixture));
    fixture->base = event_base_new();
    fixture->metrics = metrics_new("s");
    fixture->endpoints = start_server(fixture, "127.0.0.1", 0);
    return fixture->endpoints ? 0 : 1;
}

static int tear_down(void **state)
{
    struct http_fixture *fixture = *state;
    http_endpoints_free(fixture->endpoints);
    metrics_free(fixture->metrics);
    event_base_free(fixture->base);
    buffer_deinit(&fixture->response);
    free(fixture);
    return 0;
}

static void send_text(int fd, const char *text)
{
    assert_int_equal(send(fd, text, strlen(text), MSG_NOSIGNAL), strlen(text));
}

static int connect_client(struct http_fixture *fixture, const char *request)
{
    AUTO(listen_address)
    struct listen_address *address =
        parse_address(fixture->host, http_endpoints_get_port(fixture->endpoints));
    AUTO(addresses) struct addrinfo *resolved = http_server_resolve_address(address, &fixture->err);
    int fd = socket(resolved->ai_family, SOCK_STREAM, 0);
    assert_true(fd >= 0);
    assert_int_equal(connect(fd, resolved->ai_addr, resolved->ai_addrlen), 0);
    send_text(fd, request);
    return fd;
}

/* Runs the server until it has ended the exchange, and returns the response. */
static const char *read_response(struct http_fixture *fixture, int fd)
{
    fixture->response.size = 0;
    ssize_t size;
    do {
        event_base_loop(fixture->base, EVLOOP_NONBLOCK);
        size = recv(fd, buffer_reserve(&fixture->response, 4096), 4096, MSG_DONTWAIT);
        fixture->response.size += size > 0 ? (size_t)size : 0;
    } while (size > 0 || (size < 0 && errno == EAGAIN));
    close(fd);
    return buffer_get_string(&fixture->response);
}

static void assert_response(struct http_fixture *fixture, int fd, const char *status,
                            const char *body)
{
    const char *response = read_response(fixture, fd);
    assert_memory_equal(response + strlen("HTTP/1.1 "), status, 3);
    assert_string_equal(strstr(response, "\r\n\r\n") + 4, body);
}

static void each_request_gets_its_response(void **state)
{
    struct http_fixture *fixture = *state;
    static const char *const cases[][3] = {
        {HEALTHZ HEALTHZ, "200", "ok\n"},
        {"GET /readyz?verbose HTTP/1.0\n\n", "200", "standby\n"},
        {"HEAD /metrics HTTP/1.1\r\n\r\n", "200", ""},
        {"GET / HTTP/1.1\r\n\r\n", "404", "walpost serves /metrics, /healthz and /readyz\n"},
        {"POST /metrics HTTP/1.1\r\n\r\nbody", "405", "only GET and HEAD are served\n"},
        {"GET /metrics\r\n\r\n", "400", "this is not an HTTP/1 request\n"},
        {"\n\n", "400", "this is not an HTTP/1 request\n"},
    };
    fixture->gauges.state = RELAY_STANDBY;
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++)
        assert_response(fixture, connect_client(fixture, cases[i][0]), cases[i][1], cases[i][2]);
}

static void readyz_returns_the_reason_while_healthz_succeeds(void **state)
{
    struct http_fixture *fixture = *state;
    fixture->gauges.not_ready_reason = "kafka is\ndown";
    assert_response(fixture, connect_client(fixture, "GET /readyz HTTP/1.1\r\n\r\n"), "503",
                    "kafka is down\n");
    assert_response(fixture, connect_client(fixture, HEALTHZ), "200", "ok\n");
}

static void a_request_may_arrive_one_byte_at_a_time(void **state)
{
    struct http_fixture *fixture = *state;
    int fd = connect_client(fixture, "");
    for (const char *cursor = HEALTHZ; *cursor; cursor++) {
        send_text(fd, (char[]){*cursor, '\0'});
        event_base_loop(fixture->base, EVLOOP_NONBLOCK);
    }
    assert_response(fixture, fd, "200", "ok\n");
}

static void an_oversized_request_is_rejected(void **state)
{
    AUTO(string) char *request = string_format("GET /%0*d", HTTP_MAX_REQUEST_BYTES + 5000, 0);
    assert_response(*state, connect_client(*state, request), "431", "the request is too large\n");
}

static void a_new_client_evicts_the_oldest(void **state)
{
    struct http_fixture *fixture = *state;
    int idle_clients[HTTP_MAX_CONNECTIONS];
    for (size_t i = 0; i < ARRAY_LENGTH(idle_clients); i++)
        idle_clients[i] = connect_client(fixture, "GET /healthz");
    assert_response(fixture, connect_client(fixture, HEALTHZ), "200", "ok\n");
    send_text(idle_clients[1], " HTTP/1.1\r\n\r\n");
    assert_response(fixture, idle_clients[1], "200", "ok\n");
    char byte;
    assert_true(recv(idle_clients[0], &byte, 1, 0) <= 0);
    close(idle_clients[0]);
    for (size_t i = 2; i < ARRAY_LENGTH(idle_clients); i++)
        close(idle_clients[i]);
}

static void an_early_disconnect_does_not_affect_other_clients(void **state)
{
    struct http_fixture *fixture = *state;
    int fd = connect_client(fixture, "GET /metrics HTTP/1.1\r\n\r\n");
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    close(fd);
    assert_response(fixture, connect_client(fixture, HEALTHZ), "200", "ok\n");
}

static void accept_pauses_while_out_of_descriptors(void **state)
{
    struct http_fixture *fixture = *state;
    int fd = connect_client(fixture, HEALTHZ);
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max});
    event_base_loop(fixture->base, EVLOOP_NONBLOCK); /* would not return if it spun */
    setrlimit(RLIMIT_NOFILE, &limit);
    assert_response(fixture, fd, "200", "ok\n");
}

static void it_listens_on_ipv6(void **state)
{
    struct http_fixture *fixture = *state;
    http_endpoints_free(fixture->endpoints);
    fixture->endpoints = start_server(fixture, "[::1]", 0);
    if (!fixture->endpoints && fixture->err.kind == ERROR_SETUP)
        skip();
    assert_response(fixture, connect_client(fixture, HEALTHZ), "200", "ok\n");
}

static void a_port_in_use_is_a_setup_error(void **state)
{
    struct http_fixture *fixture = *state;
    assert_null(start_server(fixture, "127.0.0.1", http_endpoints_get_port(fixture->endpoints)));
    assert_int_equal(fixture->err.kind, ERROR_SETUP);
    assert_non_null(strstr(fixture->err.message, "Address already in use"));
}

static void a_bare_port_means_both_families(void **state)
{
    struct http_fixture *fixture = *state;
    AUTO(listen_address) struct listen_address *address = parse_address("", 9782);
    AUTO(addresses) struct addrinfo *resolved = http_server_resolve_address(address, &fixture->err);
    assert_int_equal(resolved->ai_family + resolved->ai_next->ai_family, AF_INET + AF_INET6);
}

static void a_malformed_address_is_a_usage_error(void **)
{
    const char *addresses[] = {"", "9782", "127.0.0.1:", ":http", ":-1", ":65536", "::1:9782"};
    for (size_t i = 0; i < ARRAY_LENGTH(addresses); i++) {
        struct error err = {};
        assert_null(listen_address_parse(addresses[i], &err));
        assert_int_equal(err.kind, ERROR_USAGE);
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    log_configure(LOG_FORMAT_TEXT, LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        TEST(each_request_gets_its_response),
        TEST(readyz_returns_the_reason_while_healthz_succeeds),
        TEST(a_request_may_arrive_one_byte_at_a_time),
        TEST(an_oversized_request_is_rejected),
        TEST(a_new_client_evicts_the_oldest),
        TEST(an_early_disconnect_does_not_affect_other_clients),
        TEST(accept_pauses_while_out_of_descriptors),
        TEST(it_listens_on_ipv6),
        TEST(a_port_in_use_is_a_setup_error),
        TEST(a_bare_port_means_both_families),
        TEST(a_malformed_address_is_a_usage_error),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
