/* No error message here quotes a value, since any value may be a secret. */
#include "walpost/kafka/java_config.h"

#include "walpost/util/string_syntax.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <strings.h>

#define WHITESPACE " \t\r\n"

/* Properties that do not apply to walpost, but may be in a file shared with other clients. */
static const char *const ignored_properties[] = {
    "key.*serializer",
    "value.*serializer",
    "schema.registry.*",
    "basic.auth.*",
    "buffer.memory",
    "max.block.ms",
    "max.request.size",
    "max.poll.*",
    "metrics.*",
    "metric.reporters",
    "default.api.timeout.ms",
    "ssl.protocol",
    "ssl.enabled.protocols",
    "ssl.keystore.type",
    "ssl.truststore.type",
    "ssl.truststore.password",
    "sasl.login.refresh.*",
    "sasl.login.connect.*",
    "sasl.login.read.*",
    "sasl.login.retry.*",
};

#define MSK_IAM_HINT                                                                               \
    "For MSK's IAM access, leave out the sasl.* properties and pass --kafka-token-command with a " \
    "program that prints a token from AWS's MSK IAM signer."

static const struct {
    const char *key;
    const char *hint;
} unsupported_properties[] = {
    {"ssl.truststore.certificates", "Put them in a PEM file and set ssl.ca.location."},
    {"ssl.keystore.certificate.chain", "Put it in a PEM file and set ssl.certificate.location."},
    {"ssl.keystore.key", "Put it in a PEM file and set ssl.key.location."},
    {"partitioner.*", "Choose among murmur2, crc32 and fnv1a with --partitioner."},
    {"sasl.client.callback.handler.class", MSK_IAM_HINT},
    {"*.class", "walpost runs no Java code: remove it. For tokens, pass --kafka-token-command."},
    {"*.classes", "walpost runs no Java code: remove it."},
};

static bool add_property(struct string_list *properties, const char *key, const char *value)
{
    string_list_add(properties, key);
    string_list_add(properties, value);
    return true;
}

static bool report_java_only(const char *hint, struct error *err)
{
    error_write(err, ERROR_USAGE, "only Kafka's Java client understands it");
    return error_set_hint(err, "%s", hint);
}

/* Reads a bare or quoted JAAS value. Returns its end, or nullptr if a quote is unterminated. */
static const char *read_jaas_value(const char *cursor, struct buffer *value)
{
    if (*cursor != '"' && *cursor != '\'') {
        size_t size = strcspn(cursor, WHITESPACE ";");
        buffer_append(value, cursor, size);
        return cursor + size;
    }
    char quote = *cursor++;
    for (; *cursor != quote; cursor++) {
        if (*cursor == '\\')
            cursor++;
        if (!*cursor)
            return nullptr;
        buffer_append(value, cursor, 1);
    }
    return cursor + 1;
}

static void add_jaas_option(const char *name, const char *value, struct string_list *properties,
                            struct buffer *extensions)
{
    static const char *const options[][2] = {
        {"username", "sasl.username"},
        {"password", "sasl.password"},
        {"clientId", "sasl.oauthbearer.client.id"},
        {"clientSecret", "sasl.oauthbearer.client.secret"},
        {"scope", "sasl.oauthbearer.scope"},
    };
    static const char extension[] = "extension_";
    for (size_t i = 0; i < ARRAY_LENGTH(options); i++)
        if (strcasecmp(name, options[i][0]) == 0)
            add_property(properties, options[i][1], value);
    if (strcasecmp(name, "clientId") == 0)
        add_property(properties, "sasl.oauthbearer.method", "oidc");
    if (strncmp(name, extension, strlen(extension)) == 0)
        buffer_printf(extensions, "%s%s=%s", extensions->size ? "," : "", name + strlen(extension),
                      value);
}

static const char *skip_whitespace(const char *cursor)
{
    return cursor + strspn(cursor, WHITESPACE);
}

/* MODULE FLAG NAME=VALUE ...; */
static bool translate_jaas(const char *text, struct string_list *properties, struct error *err)
{
    AUTO(string) char *module = string_format("%.*s", (int)strcspn(text, WHITESPACE), text);
    if (strstr(module, "IAMLoginModule"))
        return report_java_only(MSK_IAM_HINT, err);
    if (strstr(module, "Krb5LoginModule"))
        return report_java_only("Set sasl.kerberos.keytab and sasl.kerberos.principal instead.",
                                err);
    bool is_valid = strstr(module, "PlainLoginModule") || strstr(module, "ScramLoginModule") ||
                    strstr(module, "OAuthBearerLoginModule");

    AUTO(buffer) struct buffer extensions = {};
    const char *cursor = skip_whitespace(text + strlen(module));
    cursor = skip_whitespace(cursor + strcspn(cursor, WHITESPACE ";="));
    while (is_valid && *cursor && *cursor != ';') {
        AUTO(string) char *name = string_copy_trimmed(cursor, strcspn(cursor, WHITESPACE "=;"));
        AUTO(buffer) struct buffer value = {};
        cursor = skip_whitespace(cursor + strlen(name));
        is_valid = *cursor == '=' &&
                   (cursor = read_jaas_value(skip_whitespace(cursor + 1), &value)) != nullptr;
        if (is_valid) {
            add_jaas_option(name, buffer_get_string(&value), properties, &extensions);
            cursor = skip_whitespace(cursor);
        }
    }
    if (!is_valid) {
        error_write(err, ERROR_USAGE, "it is not a PLAIN, SCRAM or OAUTHBEARER login");
        return error_set_hint(
            err, "Write it as: MODULE required username=\"NAME\" password=\"SECRET\"; and "
                 "end each of its lines but the last with a backslash. Or set "
                 "sasl.username and sasl.password instead.");
    }
    return extensions.size == 0 ||
           add_property(properties, "sasl.oauthbearer.extensions", buffer_get_string(&extensions));
}

enum keystore_format {
    KEYSTORE_PEM,
    KEYSTORE_PKCS12,
    KEYSTORE_JKS,
    KEYSTORE_UNREADABLE
};

/* Detects by content, since Java also reads a PKCS#12 store that is declared as JKS. */
static enum keystore_format detect_keystore_format(const char *path)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return KEYSTORE_UNREADABLE;
    int first_byte = fgetc(file);
    fclose(file);
    if (first_byte == 0xFE || first_byte == 0xCE)
        return KEYSTORE_JKS;
    return first_byte == 0x30 ? KEYSTORE_PKCS12 : KEYSTORE_PEM;
}

static bool translate_truststore(const char *path, struct string_list *properties,
                                 struct error *err)
{
    enum keystore_format format = detect_keystore_format(path);
    if (format == KEYSTORE_PEM || format == KEYSTORE_UNREADABLE)
        return add_property(properties, "ssl.ca.location", path);
    error_write(err, ERROR_USAGE, "librdkafka reads trusted certificates only as PEM");
    return error_set_hint(err,
                          "Export them with: keytool -list -rfc -keystore TRUSTSTORE > ca.pem, "
                          "and set ssl.ca.location=ca.pem instead.");
}

static bool translate_keystore(const char *path, struct string_list *properties, struct error *err)
{
    enum keystore_format format = detect_keystore_format(path);
    if (format == KEYSTORE_PEM)
        return add_property(properties, "ssl.key.location", path) &&
               add_property(properties, "ssl.certificate.location", path);
    if (format != KEYSTORE_JKS)
        return add_property(properties, "ssl.keystore.location", path);
    error_write(err, ERROR_USAGE, "librdkafka cannot read a JKS key store");
    return error_set_hint(err, "Convert it with: keytool -importkeystore -srckeystore KEYSTORE "
                               "-destkeystore client.p12 -deststoretype PKCS12. Or set "
                               "ssl.certificate.location and ssl.key.location to PEM files.");
}

static bool translate_mechanism(const char *value, struct string_list *properties,
                                struct error *err)
{
    AUTO(string) char *mechanism = string_copy(value);
    for (char *cursor = mechanism; *cursor; cursor++)
        *cursor = (char)toupper((unsigned char)*cursor);
    if (strcmp(mechanism, "AWS_MSK_IAM") == 0)
        return report_java_only(MSK_IAM_HINT, err);
    static const char *const supported_mechanisms[] = {"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512",
                                                       "OAUTHBEARER", "GSSAPI"};
    for (size_t i = 0; i < ARRAY_LENGTH(supported_mechanisms); i++)
        if (strcmp(mechanism, supported_mechanisms[i]) == 0)
            return add_property(properties, "sasl.mechanism", mechanism);
    return error_set(err, ERROR_USAGE,
                     "it must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or GSSAPI");
}

static bool matches_pattern(const char *key, const char *pattern)
{
    return fnmatch(pattern, key, 0) == 0;
}

bool java_config_translate_property(const char *key, const char *value,
                                    struct string_list *properties, struct error *err)
{
    for (size_t i = 0; i < ARRAY_LENGTH(ignored_properties); i++)
        if (matches_pattern(key, ignored_properties[i]))
            return true;
    /* librdkafka's default, where it has the property at all. */
    if (matches_pattern(key, "client.dns.lookup") && strcasecmp(value, "use_all_dns_ips") == 0)
        return true;
    /* Kafka's own OIDC client. The JAAS options say the same. */
    if (matches_pattern(key, "sasl.login.callback.handler.class") &&
        matches_pattern(value, "org.apache.kafka.*.OAuthBearerLoginCallbackHandler"))
        return add_property(properties, "sasl.oauthbearer.method", "oidc");
    for (size_t i = 0; i < ARRAY_LENGTH(unsupported_properties); i++)
        if (matches_pattern(key, unsupported_properties[i].key))
            return report_java_only(unsupported_properties[i].hint, err);

    if (matches_pattern(key, "sasl.jaas.config"))
        return translate_jaas(value, properties, err);
    if (matches_pattern(key, "sasl.mechanism") || matches_pattern(key, "sasl.mechanisms"))
        return translate_mechanism(value, properties, err);
    if (matches_pattern(key, "ssl.truststore.location"))
        return translate_truststore(value, properties, err);
    if (matches_pattern(key, "ssl.keystore.location"))
        return translate_keystore(value, properties, err);
    if (matches_pattern(key, "ssl.endpoint.identification.algorithm") && !*value)
        return add_property(properties, key, "none");
    if (matches_pattern(key, "send.buffer.bytes") || matches_pattern(key, "receive.buffer.bytes")) {
        AUTO(string) char *renamed = string_format("socket.%s", key);
        return add_property(properties, renamed, *value == '-' ? "0" : value);
    }
    return add_property(properties, key, value);
}
