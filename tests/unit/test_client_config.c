#include "walpost/kafka/checkpoint.h"
#include "walpost/kafka/client.h"
#include "walpost/kafka/client_config.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#define PLAIN_LOGIN "sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule "

DEFINE_AUTO(conf, rd_kafka_conf_t *, rd_kafka_conf_destroy)

static rd_kafka_conf_t *apply_config_file(const char *text, struct error *err)
{
    int fd = memfd_create("properties", 0);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    AUTO(string) char *path = string_format("/proc/self/fd/%d", fd);
    char brokers[] = "127.0.0.1:1";
    const struct config config = {.kafka = {.brokers = brokers, .config_file = path}};
    rd_kafka_conf_t *conf = kafka_conf_new(&config, RD_KAFKA_PRODUCER, err);
    close(fd);
    return conf;
}

static void a_config_file_sets_librdkafka_properties(void **)
{
    const char *cases[][3] = {
        {"", "enable.gapless.guarantee", "true"},
        {"", "message.timeout.ms", "0"},
        {"acks = ALL\ntopic.request.required.acks=-1", "request.required.acks", "-1"},
        {"partitioner=murmur2_random\nLinger.MS: 7  \r\n", "linger.ms", "7"},
        {"ssl.endpoint.identification.algorithm=", "ssl.endpoint.identification.algorithm", "none"},
        {"send.buffer.bytes=4096", "socket.send.buffer.bytes", "4096"},
        {"bootstrap.servers=other:1", "bootstrap.servers", "127.0.0.1:1"},
        {"sasl.mechanism=plain\nsasl.username=u\nsasl.password=p", "security.protocol", "sasl_ssl"},
        {"sasl.mechanism=PLAIN\n" PLAIN_LOGIN "required username=u password = \"a;'\\\\\" b\" ;",
         "sasl.password", "a;'\" b"},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        struct error err = {};
        AUTO(conf) rd_kafka_conf_t *conf = apply_config_file(cases[i][0], &err);
        if (!conf)
            fail_msg("%s", err.message);
        AUTO(string) char *value = client_config_get_value(conf, cases[i][1]);
        assert_string_equal(value, cases[i][2]);
    }
}

static void an_invalid_property_is_reported_without_its_secret(void **)
{
    const char *cases[][2] = {
        {"\nacks=1", "line 2: property \"acks\": it cannot be changed"},
        {"topic.request.required.acks=0", "in-sync replica"},
        {"test.mock.num.brokers=1", "mock cluster"},
        {"enable.idempotence=false", "duplicate"},
        {"enable.gapless.guarantee=", "overtaken"},
        {"message.send.max.retries=3", "retries"},
        {"topic.delivery.timeout.ms=3000", "expired"},
        {"partitioner=random", "--partitioner"},
        {"transactional.id=mine", "--exactly-once"},
        {"queue.buffering.max.kbytes=10", "--max-buffer"},
        {"linger.millis=5", "property \"linger.millis\": librdkafka"},
        {"compression.type=zip", "Invalid value \"zip\""},
        {"sasl.password=\ns3cret", "line 2"},
        {"sasl.password=\ns3cret.==", "line 2"},
        {"security.protocol=SASL_SSL sasl.password=s3cret", "not valid"},
        {"sasl.password=s3cret", "no sasl.mechanism"},
        {"sasl.mechanism=PLAIN\nsasl.password=s3cret", "sasl.username"},
        {"sasl.mechanism=OAUTHBEARER", "--kafka-token-file"},
        {"sasl.mechanism=PLAIN.", "it must be PLAIN"},
        {"sasl.mechanism=AWS_MSK_IAM", "--kafka-token-command"},
        {"ssl.keystore.key=s3cret", "ssl.key.location"},
        {PLAIN_LOGIN "required password=\"s3cret", "MODULE required"},
        {PLAIN_LOGIN "required\n  username=\"u\"\n  password=\"s3cret\";", "backslash"},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        struct error err;
        assert_null(apply_config_file(cases[i][0], &err));
        assert_int_equal(err.kind, ERROR_USAGE);
        AUTO(string) char *diagnostic_text = string_format("%s %s", err.message, err.hint);
        if (!strstr(diagnostic_text, cases[i][1]) || strstr(diagnostic_text, "s3cret"))
            fail_msg("%s", diagnostic_text);
    }
}

static void an_interrupted_handshake_is_not_an_auth_failure(void **)
{
    const struct config config = {};
    struct error err;
    kafka_describe_error(&config, RD_KAFKA_RESP_ERR__AUTHENTICATION,
                         "SASL PLAIN mechanism handshake failed: Local: Broker transport failure",
                         &err);
    assert_int_equal(err.kind, ERROR_UNAVAILABLE);
    kafka_describe_error(&config, RD_KAFKA_RESP_ERR__SSL, "SSL handshake failed: Disconnected",
                         &err);
    assert_int_equal(err.kind, ERROR_UNAVAILABLE);
}

/* As release 0.1.0 wrote it. Add others beside it; never change it. */
static const char stored_checkpoint[] =
    "\x08\x01\x10\xb9\x60\x18\x02\x20\x80\x80\x80\x80\x10\x28\x07"
    "\x30\x80\x80\x80\x80\x10\x3a\x03pub\x40\x01";

static void a_stored_checkpoint_requires_the_flags_that_determined_its_ordinal(void **)
{
    char publication[] = "pub";
    struct config config = {
        .postgres = {.publication = publication, .message_prefix = publication}};
    AUTO(buffer) struct buffer value = {};
    buffer_append_string(&value, stored_checkpoint);
    struct resume_point decoded;
    struct error err;
    assert_true(checkpoint_decode(&config, &value, &decoded, &err));
    assert_true(decoded.system_id == 12345 && decoded.timeline == 2 &&
                decoded.last_event_lsn == 1ULL << 32);
    assert_true(position_equal(decoded.position, (struct position){1ULL << 32, 7}));

    AUTO(buffer) struct buffer encoded = {};
    checkpoint_encode(&config, &decoded, &encoded);
    assert_memory_equal(encoded.data, stored_checkpoint, value.size);
    assert_true(checkpoint_decode(&config, &encoded, &decoded, &err));
    assert_false(decoded.sources_differ);
    char other_prefix[] = "other";
    config.postgres.message_prefix = other_prefix;
    assert_true(checkpoint_decode(&config, &encoded, &decoded, &err));
    assert_true(decoded.sources_differ);

    config.postgres.message_prefix = nullptr;
    assert_false(checkpoint_decode(&config, &value, &decoded, &err));
    assert_non_null(strstr(err.hint, "--publication pub and with --messages"));
    value.data[1] = 2;
    assert_false(checkpoint_decode(&config, &value, &decoded, &err));
    assert_string_equal(err.message, "it has format version 2");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_config_file_sets_librdkafka_properties),
        cmocka_unit_test(an_invalid_property_is_reported_without_its_secret),
        cmocka_unit_test(an_interrupted_handshake_is_not_an_auth_failure),
        cmocka_unit_test(a_stored_checkpoint_requires_the_flags_that_determined_its_ordinal),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
