#include "walpost/kafka/metadata.h"

#include "walpost/kafka/admin.h"
#include "walpost/kafka/auto_creator.h"

#include <sys/param.h>

static constexpr int LIST_TIMEOUT_MS = 10'000;
static constexpr size_t MAX_CREATED_TOPICS = 1000; /* in one CreateTopics request */

/* A metadata response, with its topics sorted by name. All zeros is an empty response. */
struct topic_index {
    const rd_kafka_metadata_t *metadata;
    rd_kafka_metadata_topic_t *topics;
    size_t topic_count;
};

/* Kafka refuses a new topic whose name is equal to an existing one in this order. */
static int compare_normalized_names(const char *left, const char *right)
{
    for (;; left++, right++) {
        int difference = (*left == '.' ? '_' : *left) - (*right == '.' ? '_' : *right);
        if (difference != 0 || *left == '\0')
            return difference;
    }
}

static int compare_normalized_name_to_topic(const void *name, const void *topic)
{
    return compare_normalized_names(name, ((const rd_kafka_metadata_topic_t *)topic)->topic);
}

/* It refines the order of the normalized names, so one sorted array serves both searches. */
static int compare_name_to_topic(const void *name, const void *topic)
{
    int difference = compare_normalized_name_to_topic(name, topic);
    return difference ? difference
                      : strcmp(name, ((const rd_kafka_metadata_topic_t *)topic)->topic);
}

static int compare_topics(const void *left, const void *right)
{
    return compare_name_to_topic(((const rd_kafka_metadata_topic_t *)left)->topic, right);
}

static void describe_topic_error(const char *topic, rd_kafka_resp_err_t code, struct error *err)
{
    if (code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART) {
        error_write(err, ERROR_UNAVAILABLE, "topic \"%s\" does not exist", topic);
        error_write_hint(err, "Create it, or pass --create-topics. walpost resumes automatically.");
    } else if (code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED) {
        error_write(err, ERROR_UNAVAILABLE, "not authorized to use topic \"%s\"", topic);
        admin_set_acl_hint("Write", topic, err);
    } else {
        error_write(err, ERROR_UNAVAILABLE, "topic \"%s\" is not available: %s", topic,
                    rd_kafka_err2str(code));
    }
}

/* Takes ownership of `metadata`, which may be nullptr. */
static struct topic_index build_topic_index(const rd_kafka_metadata_t *metadata)
{
    if (!metadata)
        return (struct topic_index){};
    struct topic_index index = {.metadata = metadata, .topic_count = (size_t)metadata->topic_cnt};
    index.topics = memory_new(index.topic_count, sizeof(*index.topics));
    for (size_t i = 0; i < index.topic_count; i++)
        index.topics[i] = metadata->topics[i];
    qsort(index.topics, index.topic_count, sizeof(*index.topics), compare_topics);
    return index;
}

static void auto_topic_index(struct topic_index *index)
{
    if (index->metadata)
        rd_kafka_metadata_destroy(index->metadata);
    free(index->topics);
}

static const rd_kafka_metadata_topic_t *find_topic(const struct topic_index *index,
                                                   const char *name)
{
    return index->topic_count == 0 ? nullptr
                                   : bsearch(name, index->topics, index->topic_count,
                                             sizeof(*index->topics), compare_name_to_topic);
}

static bool has_colliding_name(const struct topic_index *all_topics, const char *name)
{
    return all_topics->topic_count > 0 && !find_topic(all_topics, name) &&
           bsearch(name, all_topics->topics, all_topics->topic_count, sizeof(*all_topics->topics),
                   compare_normalized_name_to_topic);
}

static const rd_kafka_metadata_t *fetch_all_topics(struct producer *producer, struct error *err)
{
    const rd_kafka_metadata_t *metadata = nullptr;
    rd_kafka_t *client = producer_get_client(producer);
    rd_kafka_resp_err_t code = rd_kafka_metadata(client, 1, nullptr, &metadata, LIST_TIMEOUT_MS);
    if (code)
        kafka_client_describe_error(client, code, nullptr, err);
    return code ? nullptr : metadata;
}

/* Sets the query's outputs, and returns the topic's error code. */
static rd_kafka_resp_err_t answer_query(struct topic_query *query, const struct topic_index *index)
{
    const rd_kafka_metadata_topic_t *topic = find_topic(index, query->name);
    rd_kafka_resp_err_t code = topic           ? topic->err
                               : query->handle ? RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE
                                               : RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
    query->is_missing = code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
    if (code || topic->partition_cnt == 0)
        return code ? code : RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE;
    query->partition_count = topic->partition_cnt;
    query->is_under_replicated =
        topic->partitions[0].replica_cnt == 1 && index->metadata->broker_cnt > 1;
    return RD_KAFKA_RESP_ERR_NO_ERROR;
}

/* The flag that makes `name` one of walpost's internal topics, or nullptr. */
static const char *find_internal_topic_flag(const struct config *config, const char *name)
{
    const struct delivery_config *delivery = &config->delivery;
    if (delivery->dead_letter_topic && strcmp(name, delivery->dead_letter_topic) == 0)
        return "--dead-letter-topic";
    if (delivery->checkpoint_topic && strcmp(name, delivery->checkpoint_topic) == 0)
        return "--checkpoint-topic";
    return nullptr;
}

/*
 * Creates a missing internal topic that a record waits for, and validates the dead-letter topic
 * after a write to it. A topic that is missing after a write is left to the next producer.
 */
static enum lookup_result check_internal_topic(struct producer *producer,
                                               const struct config *config,
                                               struct topic_query *query, const char *flag,
                                               struct error *err)
{
    rd_kafka_t *client = producer_get_client(producer);
    if (query->is_missing && query->is_awaited && !query->has_deferred_acks) {
        query->is_missing = false;
        if (admin_ensure_compacted_topic(client, config, query->name, flag, nullptr, err))
            describe_topic_error(query->name, RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE, err);
        return LOOKUP_UNUSABLE;
    }
    if (query->partition_count == 0 || !query->has_deferred_acks ||
        admin_check_compaction(client, query->name, flag, err))
        return LOOKUP_USABLE;
    query->partition_count = 0;
    return err->kind == ERROR_SETUP ? LOOKUP_FATAL : LOOKUP_UNUSABLE;
}

/* At most `max_count` of `names`, starting at a random one so that each is chosen eventually. */
static struct string_list choose_names(const struct string_list *names, size_t max_count)
{
    if (names->count <= max_count)
        return *names;
    size_t start = arc4random_uniform((uint32_t)((names->count - 1) / max_count + 1)) * max_count;
    return (struct string_list){.items = names->items + start,
                                .count = MIN(max_count, names->count - start)};
}

/* Overwrites `err` if Kafka refuses one of the topics. */
static void create_event_topics(struct producer *producer, const struct config *config,
                                const struct string_list *missing_topics, struct error *err)
{
    struct auto_creator *creator = producer_get_auto_creator(producer);
    struct error create_error;
    if (config->kafka.create_topics) {
        const struct string_list names = choose_names(missing_topics, MAX_CREATED_TOPICS);
        if (!admin_create_topics(producer_get_client(producer), config, &names, &create_error))
            *err = create_error;
    } else if (creator) {
        const struct string_list names = choose_names(missing_topics, AUTO_CREATOR_MAX_TOPICS);
        AUTO(topic_index)
        struct topic_index response =
            build_topic_index(auto_creator_request_topics(creator, &names));
        for (size_t i = 0; i < names.count; i++) {
            const rd_kafka_metadata_topic_t *topic = find_topic(&response, names.items[i]);
            if (topic && topic->err == RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION)
                describe_topic_error(topic->topic, topic->err, err);
        }
    }
}

enum lookup_result metadata_fetch_partition_counts(struct producer *producer,
                                                   const struct config *config,
                                                   struct topic_query *queries, size_t count,
                                                   struct error *err)
{
    size_t handle_count = 0;
    bool checks_collision = false;
    const void *handle = nullptr;
    for (size_t i = 0; i < count; i++) {
        checks_collision |= queries[i].checks_collision;
        handle_count += queries[i].handle != nullptr;
        handle = queries[i].handle ? queries[i].handle : handle;
    }
    AUTO(topic_index) struct topic_index producer_topics = {};
    AUTO(topic_index) struct topic_index all_topics = {};
    if (handle_count > 0 || count == 0) {
        producer_topics = build_topic_index(
            producer_fetch_metadata(producer, handle_count == 1 ? handle : nullptr, err));
        if (!producer_topics.metadata)
            return LOOKUP_NO_RESPONSE;
    }
    if (handle_count < count || checks_collision) {
        all_topics = build_topic_index(fetch_all_topics(producer, err));
        if (!all_topics.metadata)
            return LOOKUP_NO_RESPONSE;
    }
    if (!producer_check_cluster_id(producer, err))
        return LOOKUP_FATAL;

    enum lookup_result result = LOOKUP_USABLE;
    struct string_list missing_topics = {.items = memory_new(count, sizeof(char *))};
    for (size_t i = 0; i < count && result != LOOKUP_FATAL; i++) {
        struct topic_query *query = &queries[i];
        rd_kafka_resp_err_t code =
            answer_query(query, query->handle ? &producer_topics : &all_topics);
        if (code && query->is_awaited && result == LOOKUP_USABLE) {
            result = LOOKUP_UNUSABLE;
            describe_topic_error(query->name, code, err);
        }
        const char *flag = find_internal_topic_flag(config, query->name);
        if (flag) {
            enum lookup_result topic_result =
                check_internal_topic(producer, config, query, flag, err);
            result = topic_result == LOOKUP_USABLE ? result : topic_result;
        } else if (query->is_missing && query->is_awaited) {
            query->has_colliding_name =
                query->checks_collision && has_colliding_name(&all_topics, query->name);
            missing_topics.items[missing_topics.count++] = string_copy(query->name);
        }
    }
    if (result != LOOKUP_FATAL)
        create_event_topics(producer, config, &missing_topics, err);
    string_list_deinit(&missing_topics);
    return result;
}
