/* The search runs backwards, since the topic may hold millions of checkpoints not yet compacted. */
#include "walpost/kafka/checkpoint.h"

#include "checkpoint.pb-c.h"
#include "walpost/kafka/admin.h"
#include "walpost/kafka/topic_reader.h"

#include <jansson.h>
#include <uuid/uuid.h>

static constexpr int FORMAT_VERSION = 1;
static constexpr int INITIAL_WINDOW_RECORDS = 256;
static constexpr int WINDOW_GROWTH_FACTOR = 8;
static constexpr int NEW_TOPIC_MAX_ATTEMPTS = 10;

char *checkpoint_create_session_key(const char *relay_id)
{
    uuid_t uuid;
    char text[UUID_STR_LEN];
    uuid_generate_random(uuid);
    uuid_unparse_lower(uuid, text);
    return string_format("%s#%s", relay_id, text);
}

char *checkpoint_format_baseline_key(const char *relay_id)
{
    return string_format("%s#baseline", relay_id);
}

static void append_message(const Walpost__Checkpoint *message, struct buffer *out)
{
    char *destination = buffer_reserve(out, walpost__checkpoint__get_packed_size(message));
    out->size += walpost__checkpoint__pack(message, (uint8_t *)destination);
}

/* The sum of the FNV-1a hashes of each --table and of --messages, so their order is irrelevant. */
static uint32_t hash_sources(const struct config *config)
{
    uint32_t sum = 0;
    for (size_t i = 0; i <= config->postgres.tables.count; i++) {
        uint32_t hash = UINT32_C(2166136261);
        const char *name = i < config->postgres.tables.count ? config->postgres.tables.items[i].text
                                                             : config->postgres.message_prefix;
        for (; name && *name; name++)
            hash = (hash ^ (uint8_t)*name) * UINT32_C(16777619);
        sum += hash;
    }
    return sum;
}

void checkpoint_encode(const struct config *config, const struct resume_point *resume_point,
                       struct buffer *out)
{
    Walpost__Checkpoint message;
    walpost__checkpoint__init(&message);
    message.version = FORMAT_VERSION;
    message.system_id = resume_point->system_id;
    message.timeline = resume_point->timeline;
    message.lsn = resume_point->position.lsn;
    message.ordinal = resume_point->position.ordinal;
    message.last_event_lsn = resume_point->last_event_lsn;
    message.publication = config->postgres.publication;
    message.messages = config->postgres.message_prefix != nullptr;
    message.sources = hash_sources(config);
    message.generation = resume_point->generation;
    message.prefix_lsn = resume_point->delivered_prefix.end_position.lsn;
    message.prefix_ordinal = resume_point->delivered_prefix.end_position.ordinal;
    message.prefix_commit_time_us = resume_point->delivered_prefix.commit_time_us;
    message.observed_from_lsn = resume_point->observed_from_lsn;
    append_message(&message, out);
}

void checkpoint_encode_baseline(uint64_t generation, char *baseline, char *comment_baseline,
                                struct buffer *out)
{
    Walpost__Checkpoint message;
    walpost__checkpoint__init(&message);
    message.version = FORMAT_VERSION;
    message.generation = generation;
    message.baseline = baseline;
    message.comment_baseline = comment_baseline;
    append_message(&message, out);
}

static void message_free(Walpost__Checkpoint *message)
{
    walpost__checkpoint__free_unpacked(message, nullptr);
}
DEFINE_AUTO(message, Walpost__Checkpoint *, message_free)

bool checkpoint_decode(const struct config *config, const struct buffer *value,
                       struct resume_point *resume_point, struct error *err)
{
    AUTO(message)
    Walpost__Checkpoint *message =
        walpost__checkpoint__unpack(nullptr, value->size, (const uint8_t *)value->data);
    if (!message || message->version == 0) {
        error_write(err, ERROR_SETUP, "the record is corrupt, or is not a checkpoint");
        return error_set_hint(err,
                              "Give walpost a --checkpoint-topic that nothing else writes to.");
    }
    if (message->version > FORMAT_VERSION) {
        error_write(err, ERROR_SETUP, "it has format version %" PRIu32, message->version);
        return error_set_hint(err, "Run the newer walpost that wrote it.");
    }
    if (message->ordinal > 0 &&
        (strcmp(message->publication, config->postgres.publication) != 0 ||
         (bool)message->messages != (config->postgres.message_prefix != nullptr))) {
        error_write(err, ERROR_SETUP,
                    "it is inside a transaction and was written with --publication=%s %s "
                    "--messages, which differs from the current --publication=%s %s --messages",
                    message->publication, message->messages ? "with" : "without",
                    config->postgres.publication,
                    config->postgres.message_prefix ? "with" : "without");
        return error_set_hint(
            err,
            "Run with --publication %s and %s --messages until that transaction is "
            "sent, stop with SIGTERM, and change the flags then.",
            message->publication, message->messages ? "with" : "without");
    }
    *resume_point = (struct resume_point){
        .system_id = message->system_id,
        .timeline = message->timeline,
        .position = {.lsn = message->lsn, .ordinal = message->ordinal},
        .last_event_lsn = message->last_event_lsn,
        .observed_from_lsn = message->observed_from_lsn,
        .generation = message->generation,
        .delivered_prefix = {.end_position = {.lsn = message->prefix_lsn,
                                              .ordinal = message->prefix_ordinal},
                             .commit_time_us = message->prefix_commit_time_us},
        .sources_differ = (message->sources != 0 && message->sources != hash_sources(config)) ||
                          strcmp(message->publication, config->postgres.publication) != 0,
    };
    return true;
}

/*
 * An exactly-once relay has just ensured that the topic exists, so if it is missing, the broker's
 * metadata is stale.
 */
static struct topic_reader *open_topic(const struct config *config,
                                       struct topic_watermarks *watermarks, struct error *err)
{
    for (unsigned attempt_count = 0; attempt_count < NEW_TOPIC_MAX_ATTEMPTS; attempt_count++) {
        struct topic_reader *reader =
            topic_reader_new(config, config->delivery.checkpoint_topic, watermarks, err);
        if (!reader || watermarks->exists || !config->delivery.exactly_once)
            return reader;
        topic_reader_free(reader);
        admin_sleep_before_retry(attempt_count);
    }
    error_write(err, ERROR_UNAVAILABLE, "could not find topic \"%s\"",
                config->delivery.checkpoint_topic);
    return nullptr;
}

struct search {
    const struct config *config;
    const char *relay_id;
    /* For each of the relay's keys that was read: its latest value, or null for a tombstone. */
    json_t *records;
    bool (*is_complete)(const struct search *search);
    const struct checkpoint_query *query; /* nullptr in exactly-once mode */
};

static bool is_key_of_relay(struct bytes key, const char *relay_id)
{
    size_t size = strlen(relay_id);
    return key.size >= size && memcmp(key.data, relay_id, size) == 0 &&
           (key.size == size || key.data[size] == '#');
}

/* Reads up to `end_offset`. Every record that was read before is later than these. */
static bool search_offset_range(struct topic_reader *reader, int64_t end_offset,
                                const struct search *search, struct error *err)
{
    json_auto_t *records = json_object();
    struct consumed_record record;
    while (topic_reader_read_next(reader, end_offset, &record, err)) {
        if (record.offset < 0) {
            json_object_update_missing(search->records, records);
            return true;
        }
        if (is_key_of_relay(record.key, search->relay_id))
            json_object_setn_new_nocheck(
                records, record.key.data, record.key.size,
                record.value.data ? json_stringn_nocheck(record.value.data, record.value.size)
                                  : json_null());
    }
    return false;
}

static bool search_topic(struct topic_reader *reader, struct topic_watermarks watermarks,
                         const struct search *search, struct error *err)
{
    int64_t end_offset = watermarks.high_offset;
    for (int64_t window = INITIAL_WINDOW_RECORDS;
         end_offset > watermarks.low_offset && !search->is_complete(search);
         window *= WINDOW_GROWTH_FACTOR) {
        int64_t start_offset = end_offset - watermarks.low_offset > window ? end_offset - window
                                                                           : watermarks.low_offset;
        topic_reader_seek(reader, start_offset);
        if (!search_offset_range(reader, end_offset, search, err))
            return false;
        end_offset = start_offset;
    }
    return true;
}

static bool decode_record(const struct config *config, const json_t *record,
                          struct resume_point *resume_point, struct error *err)
{
    AUTO(buffer) struct buffer value = {};
    buffer_append(&value, json_string_value(record), json_string_length(record));
    return checkpoint_decode(config, &value, resume_point, err);
}

/* LSNs are comparable only within a timeline, and a failover increases the timeline. */
static bool is_higher(const struct resume_point *left, const struct resume_point *right)
{
    if (left->generation != right->generation)
        return left->generation > right->generation;
    if (left->timeline != right->timeline)
        return left->timeline > right->timeline;
    if (!position_equal(left->position, right->position))
        return position_is_before(right->position, left->position);
    return position_is_before(right->delivered_prefix.end_position,
                              left->delivered_prefix.end_position);
}

static struct resume_point find_highest_checkpoint(const struct search *search)
{
    struct resume_point highest = {};
    const char *key;
    json_t *record;
    json_object_foreach(search->records, key, record)
    {
        struct resume_point candidate;
        struct error ignored;
        if (json_is_string(record) && decode_record(search->config, record, &candidate, &ignored) &&
            candidate.system_id != 0 && candidate.generation != GENERATION_NONE &&
            (!search->query || candidate.generation == search->query->generation) &&
            is_higher(&candidate, &highest)) {
            highest = candidate;
            highest.is_non_transactional = strcmp(key, search->relay_id) != 0;
        }
    }
    return highest;
}

static bool has_transactional_checkpoint(const struct search *search)
{
    return json_is_string(json_object_get(search->records, search->relay_id));
}

static bool find_latest_checkpoint(const struct config *config, struct topic_reader *reader,
                                   struct topic_watermarks watermarks, const char *relay_id,
                                   struct resume_point *resume_point, struct error *err)
{
    json_auto_t *records = json_object();
    const struct search search = {.config = config,
                                  .relay_id = relay_id,
                                  .records = records,
                                  .is_complete = has_transactional_checkpoint};
    if (!search_topic(reader, watermarks, &search, err))
        return false;
    if (has_transactional_checkpoint(&search))
        return decode_record(config, json_object_get(records, relay_id), resume_point, err) ||
               error_add_prefix(err, "cannot use the checkpoint of \"%s\" in topic \"%s\"",
                                relay_id, config->delivery.checkpoint_topic);
    *resume_point = find_highest_checkpoint(&search);
    /* Exactly-once checkpoints inherit the last event, and there it is the newest one covered. */
    if (resume_point->last_event_lsn >= resume_point->position.lsn ||
        resume_point->last_event_lsn < resume_point->observed_from_lsn)
        resume_point->last_event_lsn = resume_point->observed_from_lsn = 0;
    return true;
}

bool checkpoint_read(const struct config *config, const char *relay_id,
                     struct resume_point *resume_point, struct error *err)
{
    *resume_point = (struct resume_point){};
    struct topic_watermarks watermarks;
    AUTO(topic_reader) struct topic_reader *reader = open_topic(config, &watermarks, err);
    return reader &&
           find_latest_checkpoint(config, reader, watermarks, relay_id, resume_point, err);
}

bool checkpoint_read_unfenced(const struct config *config, const char *relay_id,
                              struct resume_point *resume_point, struct error *err)
{
    *resume_point = (struct resume_point){};
    struct topic_watermarks watermarks;
    AUTO(topic_reader)
    struct topic_reader *reader =
        topic_reader_new(config, config->delivery.checkpoint_topic, &watermarks, err);
    if (!reader || watermarks.high_offset <= watermarks.low_offset)
        return reader != nullptr;
    if (!topic_reader_wait_until_stable(reader, watermarks.high_offset, err))
        return error_add_prefix(err, "the checkpoint was not checked");
    struct consumed_record record;
    return relay_id
               ? find_latest_checkpoint(config, reader, watermarks, relay_id, resume_point, err)
               : topic_reader_read_next(reader, watermarks.low_offset + 1, &record, err);
}

static const json_t *find_baseline_record(const struct search *search)
{
    AUTO(string) char *key = checkpoint_format_baseline_key(search->relay_id);
    return json_object_get(search->records, key);
}

static bool is_query_answered(const struct search *search)
{
    const struct resume_point highest = find_highest_checkpoint(search);
    return search->query->generation != GENERATION_NONE &&
           highest.position.lsn >= search->query->confirmed_lsn &&
           (!search->query->needs_baseline || find_baseline_record(search));
}

static void decode_baseline(const struct search *search, struct checkpoint_search_result *result)
{
    const json_t *record = find_baseline_record(search);
    if (!json_is_string(record))
        return;
    AUTO(message)
    Walpost__Checkpoint *message = walpost__checkpoint__unpack(
        nullptr, json_string_length(record), (const uint8_t *)json_string_value(record));
    if (!message || message->generation != search->query->generation || !*message->baseline)
        return;
    result->baseline = string_copy(message->baseline);
    result->comment_baseline =
        *message->comment_baseline ? string_copy(message->comment_baseline) : nullptr;
}

bool checkpoint_search(const struct config *config, const struct checkpoint_query *query,
                       struct checkpoint_search_result *result, struct error *err)
{
    *result = (struct checkpoint_search_result){};
    struct topic_watermarks watermarks;
    AUTO(topic_reader)
    struct topic_reader *reader =
        topic_reader_new(config, config->delivery.checkpoint_topic, &watermarks, err);
    if (!reader)
        return false;
    topic_reader_include_uncommitted(reader);
    json_auto_t *records = json_object();
    const struct search search = {.config = config,
                                  .relay_id = query->relay_id,
                                  .records = records,
                                  .is_complete = is_query_answered,
                                  .query = query};
    if (!search_topic(reader, watermarks, &search, err))
        return false;
    result->checkpoint = find_highest_checkpoint(&search);
    if (query->needs_baseline)
        decode_baseline(&search, result);
    const char *key;
    json_t *record;
    json_object_foreach(records, key, record)
    {
        if (json_is_string(record))
            string_list_add(&result->keys, key);
    }
    return true;
}

void checkpoint_search_result_deinit(struct checkpoint_search_result *result)
{
    free(result->baseline);
    free(result->comment_baseline);
    string_list_deinit(&result->keys);
    *result = (struct checkpoint_search_result){};
}

void checkpoint_describe_refusal(const struct config *config, bool needs_baseline,
                                 struct error *err)
{
    err->severity = SEVERITY_WARNING;
    error_write_prefix(err,
                       "slot \"%s\" has no checkpoint, so walpost does not detect that it was "
                       "recreated or advanced, %sor that the server was restored while walpost "
                       "was stopped",
                       config->postgres.slot,
                       needs_baseline ? "that the publication was changed, " : "");
}
