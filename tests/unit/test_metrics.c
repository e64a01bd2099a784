#include "walpost/observability/metrics.h"
#include "walpost/util/string.h"

#include <setjmp.h>

#include <cmocka.h>

static char *render_and_free(struct metrics *metrics, struct relay_gauges gauges)
{
    struct buffer exposition = {};
    metrics_render(metrics, &gauges, &exposition);
    metrics_free(metrics);
    return buffer_take_string(&exposition);
}

static void assert_sample(const char *exposition, const char *name, const char *rest)
{
    AUTO(string) char *line = string_format("\nwalpost_%s{slot=\"s\"%s\n", name, rest);
    if (!strstr(exposition, line))
        fail_msg("no%sin\n%s", line, exposition);
}

static void topics_past_the_limit_share_one_label(void **)
{
    struct metrics *metrics = metrics_new("s");
    struct topic_counters *first = metrics_get_topic_counters(metrics, "t0");
    for (int i = 0; i < 2000; i++) {
        AUTO(string) char *topic = string_format("t%d", i % 1000);
        metrics_get_topic_counters(metrics, topic)->events++;
    }
    assert_ptr_equal(metrics_get_topic_counters(metrics, "t0"), first);
    first->bytes = 1234567890123456;

    AUTO(string) char *exposition = render_and_free(metrics, (struct relay_gauges){});
    assert_sample(exposition, "event_bytes_total", ",topic=\"t0\"} 1234567890123456");
    assert_sample(exposition, "events_total", ",topic=\"t199\"} 2");
    assert_sample(exposition, "events_total", ",topic=\"(other)\"} 1600");
    assert_null(strstr(exposition, "t200"));
}

static void a_label_value_is_escaped(void **)
{
    struct metrics *metrics = metrics_new("s");
    metrics_get_topic_counters(metrics, "a\"} 1\n\\\xff");
    AUTO(string) char *exposition = render_and_free(metrics, (struct relay_gauges){});
    assert_sample(exposition, "events_total", ",topic=\"a\\\"} 1\\\\n\\\\\\\\xff\"} 0");
}

static void buckets_are_cumulative_and_include_their_bound(void **)
{
    struct metrics *metrics = metrics_new("s");
    const int64_t latencies_us[] = {-5, 1000, 1001, 7200000000};
    for (size_t i = 0; i < ARRAY_LENGTH(latencies_us); i++)
        metrics_observe_latency(metrics, latencies_us[i]);

    AUTO(string) char *exposition = render_and_free(metrics, (struct relay_gauges){});
    assert_sample(exposition, "delivery_latency_seconds_bucket", ",le=\"0.001\"} 2");
    assert_sample(exposition, "delivery_latency_seconds_bucket", ",le=\"0.0025\"} 3");
    assert_sample(exposition, "delivery_latency_seconds_bucket", ",le=\"3600\"} 3");
    assert_sample(exposition, "delivery_latency_seconds_bucket", ",le=\"+Inf\"} 4");
    assert_sample(exposition, "delivery_latency_seconds_sum", "} 7200.002001");
    assert_sample(exposition, "delivery_latency_seconds_count", "} 4");
}

static void an_unknown_gauge_has_no_sample(void **)
{
    struct relay_gauges gauges = {.state = RELAY_STANDBY,
                                  .not_ready_reason = "why",
                                  .oldest_undelivered_age_us = 1500000,
                                  .safe_wal_bytes = -1};
    AUTO(string) char *exposition = render_and_free(metrics_new("s"), gauges);
    assert_sample(exposition, "state", ",state=\"standby\"} 1");
    assert_sample(exposition, "state", ",state=\"streaming\"} 0");
    assert_sample(exposition, "ready", "} 0");
    assert_sample(exposition, "oldest_undelivered_age_seconds", "} 1.5");
    assert_sample(exposition, "slot_lag_bytes", "} 0");
    assert_null(strstr(exposition, "\nwalpost_slot_room_bytes"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(topics_past_the_limit_share_one_label),
        cmocka_unit_test(a_label_value_is_escaped),
        cmocka_unit_test(buckets_are_cumulative_and_include_their_bound),
        cmocka_unit_test(an_unknown_gauge_has_no_sample),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
