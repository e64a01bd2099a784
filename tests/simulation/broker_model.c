#include "broker_model.h"

#include "support.h"

#include <sys/param.h>

/* A broker remembers this many batches of a producer on a partition, to detect repeats. */
static constexpr size_t REMEMBERED_BATCH_COUNT = 5;

struct producer_state {
    size_t batch_count; /* 0 if the partition has no state for the producer */
    uint64_t next_sequence;
    int64_t last_write_us;
    struct {
        uint64_t base_sequence;
        int64_t offset;
    } batches[REMEMBERED_BATCH_COUNT];
};

enum session_state {
    SESSION_IDEMPOTENT,
    SESSION_TRANSACTIONAL,
    SESSION_FENCED,
};

/* A record of an open transaction. */
struct partition_log_entry {
    struct model_record record;
    struct broker_session *session;
    struct partition_log_entry *next;
};

struct broker_session {
    enum session_state state;
    int64_t transaction_start_us; /* 0 while no transaction has a record */
    struct producer_state *partitions[TOPIC_COUNT][MAX_PARTITION_COUNT];
    struct broker_session *next;
};

static struct broker {
    struct broker_session *sessions;
    struct partition_log_entry
        *uncommitted_entries; /* of all partitions, in the order of writing */
    int64_t next_offsets[TOPIC_COUNT][MAX_PARTITION_COUNT];
    int64_t partition_outage_ends_us[TOPIC_COUNT][MAX_PARTITION_COUNT];
    int64_t recreation_times_us[TOPIC_COUNT]; /* 0 if the topic was never deleted */
    int64_t outage_end_us;
    int64_t throttling_end_us;
    int64_t throttling_delay_us;
    struct resume_point checkpoint;
} broker;

void broker_reset(void)
{
    broker = (struct broker){};
}

struct broker_session *broker_open_session(void)
{
    struct broker_session *session = allocate_for_run(sizeof(*session));
    session->next = broker.sessions;
    return broker.sessions = session;
}

static bool is_same_partition(const struct model_record *a, const struct model_record *b)
{
    return a->topic_index == b->topic_index && a->partition == b->partition;
}

/* The checker takes a partition's records in offset order, which commits must therefore follow. */
static void verify_commit_order(const struct partition_log_entry *committed)
{
    for (const struct partition_log_entry *entry = broker.uncommitted_entries; entry != committed;
         entry = entry->next)
        REQUIRE(!is_same_partition(&entry->record, &committed->record), "order",
                "a record of the next transaction has a lower offset than event %zu",
                committed->record.event_index);
}

static void end_transaction(struct broker_session *session, bool is_commit)
{
    for (struct partition_log_entry **link = &broker.uncommitted_entries, *entry;
         (entry = *link);) {
        if (entry->session != session) {
            link = &entry->next;
            continue;
        }
        if (is_commit) {
            verify_commit_order(entry);
            checker_handle_visible_record(&entry->record);
            if (entry->record.kind == RECORD_CHECKPOINT)
                broker.checkpoint = entry->record.checkpoint;
        }
        *link = entry->next;
    }
    session->transaction_start_us = 0;
}

/* Also for a client that is being destroyed: a request of it that arrives late is refused. */
void broker_abort_transaction(struct broker_session *session)
{
    if (session->state != SESSION_TRANSACTIONAL)
        return;
    end_transaction(session, false);
    session->state = SESSION_FENCED;
}

void broker_expire_transactions(void)
{
    for (struct broker_session *session = broker.sessions; session; session = session->next)
        broker_abort_transaction(session);
}

void broker_fence(struct broker_session *first, struct broker_session *second)
{
    broker_expire_transactions();
    first->state = second->state = SESSION_TRANSACTIONAL;
}

static void abort_transaction_if_timed_out(struct broker_session *session)
{
    if (session->transaction_start_us == 0 ||
        get_time_us() - session->transaction_start_us <= scenario->transaction_timeout_us)
        return;
    TRACE("broker: aborts a transaction that timed out");
    broker_abort_transaction(session);
}

bool broker_commit_transaction(struct broker_session *session)
{
    abort_transaction_if_timed_out(session);
    if (session->state == SESSION_FENCED)
        return false;
    end_transaction(session, true);
    TRACE("broker: commits checkpoint " POSITION_FORMAT, POSITION_ARGS(broker.checkpoint.position));
    checker_handle_commit(&broker.checkpoint);
    return true;
}

static enum broker_status validate_batch(const struct record_batch *batch)
{
    const struct topic_spec *topic = &scenario->topics[batch->records[0]->topic_index];
    if (scenario_get_batch_wire_bytes(batch->record_bytes, batch->record_count) >
        topic->max_message_bytes)
        return BROKER_TOO_LARGE;
    for (size_t i = 0; i < batch->record_count; i++)
        if (batch->records[i]->is_invalid || (topic->is_compacted && !batch->records[i]->has_key))
            return BROKER_INVALID_RECORD;
    return BROKER_OK;
}

static void append_batch(struct broker_session *session, const struct record_batch *batch)
{
    if (session->state == SESSION_IDEMPOTENT) {
        for (size_t i = 0; i < batch->record_count; i++)
            checker_handle_visible_record(batch->records[i]);
        return;
    }
    if (session->transaction_start_us == 0)
        session->transaction_start_us = get_time_us();
    struct partition_log_entry **link = &broker.uncommitted_entries;
    while (*link)
        link = &(*link)->next;
    struct partition_log_entry *entries = allocate_for_run(batch->record_count * sizeof(*entries));
    for (size_t i = 0; i < batch->record_count; link = &entries[i++].next) {
        entries[i] = (struct partition_log_entry){.record = *batch->records[i], .session = session};
        *link = &entries[i];
    }
}

static bool find_repeated_batch(const struct producer_state *state, uint64_t base_sequence,
                                int64_t *offset)
{
    for (size_t i = 0; i < MIN(state->batch_count, REMEMBERED_BATCH_COUNT); i++) {
        *offset = state->batches[i].offset;
        if (state->batches[i].base_sequence == base_sequence)
            return true;
    }
    return false;
}

enum broker_status broker_write_batch(struct broker_session *session,
                                      const struct record_batch *batch, int64_t *offset)
{
    size_t topic_index = batch->records[0]->topic_index;
    int32_t partition = batch->records[0]->partition;
    if (get_time_us() < broker.partition_outage_ends_us[topic_index][partition] ||
        scenario_draw_fault(FAULT_RETRIABLE_ERROR))
        return BROKER_RETRIABLE_ERROR;
    abort_transaction_if_timed_out(session);
    if (session->state == SESSION_FENCED)
        return BROKER_FENCED;
    if (broker_is_topic_missing(topic_index))
        return BROKER_UNKNOWN_TOPIC;
    if (scenario_draw_fault(FAULT_FATAL_ERROR))
        return BROKER_NOT_AUTHORIZED;
    enum broker_status status = validate_batch(batch);
    if (status != BROKER_OK)
        return status;

    struct producer_state **link = &session->partitions[topic_index][partition];
    struct producer_state *state = *link = *link ? *link : allocate_for_run(sizeof(*state));
    state->last_write_us = get_time_us();
    if (find_repeated_batch(state, batch->base_sequence, offset))
        return BROKER_OK;
    /* With no state for the producer, a broker accepts any sequence number. */
    if (state->batch_count > 0 && batch->base_sequence != state->next_sequence)
        return BROKER_RETRIABLE_ERROR;

    *offset = broker.next_offsets[topic_index][partition];
    broker.next_offsets[topic_index][partition] += (int64_t)batch->record_count;
    size_t index = state->batch_count++ % REMEMBERED_BATCH_COUNT;
    state->batches[index].base_sequence = batch->base_sequence;
    state->batches[index].offset = *offset;
    state->next_sequence = batch->base_sequence + batch->record_count;
    append_batch(session, batch);
    return BROKER_OK;
}

struct resume_point broker_get_checkpoint(void)
{
    return broker.checkpoint;
}

int64_t broker_get_outage_us(void)
{
    return MAX(broker.outage_end_us - get_time_us(), 0);
}

int64_t broker_get_throttling_us(void)
{
    return get_time_us() < broker.throttling_end_us ? broker.throttling_delay_us : 0;
}

int64_t broker_draw_response_delay_us(void)
{
    return draw_between(10, scenario->max_network_latency_us) + broker_get_throttling_us();
}

bool broker_is_topic_missing(size_t topic_index)
{
    return get_time_us() <
           MAX(scenario->topics[topic_index].creation_us, broker.recreation_times_us[topic_index]);
}

void broker_delete_topic(size_t topic_index, int64_t duration_us)
{
    broker.recreation_times_us[topic_index] = get_time_us() + duration_us;
    broker_reset_offsets(topic_index);
}

void broker_start_outage(int64_t duration_us)
{
    broker.outage_end_us = get_time_us() + duration_us;
}

void broker_start_partition_outage(size_t topic_index, int32_t partition, int64_t duration_us)
{
    broker.partition_outage_ends_us[topic_index][partition] = get_time_us() + duration_us;
}

void broker_start_throttling(int64_t duration_us, int64_t delay_us)
{
    broker.throttling_end_us = get_time_us() + duration_us;
    broker.throttling_delay_us = delay_us;
}

void broker_expire_idle_producers(int64_t min_idle_us)
{
    for (struct broker_session *session = broker.sessions; session; session = session->next)
        for (size_t i = 0; i < TOPIC_COUNT; i++)
            for (size_t j = 0; j < MAX_PARTITION_COUNT; j++)
                if (session->partitions[i][j] &&
                    get_time_us() - session->partitions[i][j]->last_write_us >= min_idle_us)
                    session->partitions[i][j]->batch_count = 0;
}

/* As after the topic is recreated, with a consumer that has read all earlier records. */
void broker_reset_offsets(size_t topic_index)
{
    checker_allow_deferred_acks();
    memset(broker.next_offsets[topic_index], 0, sizeof(broker.next_offsets[topic_index]));
}
