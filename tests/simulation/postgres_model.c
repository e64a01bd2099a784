#include "postgres_model.h"

#include "checker.h"
#include "event_loop.h"
#include "support.h"

#include <stdio.h>
#include <sys/param.h>

static constexpr uint64_t SYSTEM_ID = 7;

struct stream {
    size_t transaction_index;
    size_t sent_event_count;  /* of that transaction */
    size_t transaction_limit; /* the index at which the stream ends */
    int64_t keepalive_us;
};

static struct postgres {
    uint32_t timeline;
    char timeline_history[32];
    size_t transaction_count; /* including those that have yet to commit */
    lsn_t confirmed_lsn;
    lsn_t saved_lsn;
    lsn_t min_wal_end_lsn;
    struct stream *active_stream;
} postgres;

static size_t count_committed_transactions(void)
{
    size_t count = 0;
    while (count < postgres.transaction_count &&
           scenario->transactions[count].commit_us <= get_time_us() &&
           (postgres.timeline > 1 || count < scenario->failover_index))
        count++;
    return count;
}

/* Unrelated writes advance the WAL between two commits. */
static lsn_t get_wal_end_lsn(void)
{
    size_t count = count_committed_transactions();
    if (count == 0)
        return MAX(FIRST_LSN, postgres.min_wal_end_lsn);
    const struct transaction_spec *last = &scenario->transactions[count - 1];
    lsn_t lsn = last->end_lsn + (lsn_t)(get_time_us() - last->commit_us) / 100;
    /* After the last commit of a timeline, it passes LSNs that the next timeline uses again. */
    if (count < postgres.transaction_count && count != scenario->failover_index)
        lsn = MIN(lsn, last[1].commit_lsn);
    return MAX(lsn, postgres.min_wal_end_lsn);
}

static void fail_over(void *)
{
    lsn_t switch_lsn = scenario->transactions[scenario->failover_index - 1].end_lsn;
    TRACE("postgres: switches to timeline 2 at " LSN_FORMAT, LSN_ARGS(switch_lsn));
    postgres_crash();
    postgres.confirmed_lsn = postgres.saved_lsn = MIN(postgres.confirmed_lsn, switch_lsn);
    postgres.timeline = 2;
    snprintf(postgres.timeline_history, sizeof(postgres.timeline_history), "1\t" LSN_FORMAT "\n",
             LSN_ARGS(switch_lsn));
}

void postgres_reset(void)
{
    postgres = (struct postgres){.timeline = 1,
                                 .transaction_count = scenario->transaction_count,
                                 .confirmed_lsn = FIRST_LSN,
                                 .saved_lsn = FIRST_LSN};
    if (scenario->failover_index != SIZE_MAX)
        event_loop_call_later(scenario->transactions[scenario->failover_index].commit_us -
                                  get_time_us(),
                              fail_over, nullptr);
}

struct server_identity postgres_get_history(void)
{
    return (struct server_identity){
        .system_id = SYSTEM_ID,
        .timeline = postgres.timeline,
        .wal_end = get_wal_end_lsn(),
        .timeline_history = postgres.timeline > 1 ? postgres.timeline_history : nullptr};
}

lsn_t postgres_get_confirmed_lsn(void)
{
    return postgres.confirmed_lsn;
}

struct stream *postgres_get_active_stream(void)
{
    return postgres.active_stream;
}

struct stream *postgres_start_stream(lsn_t start_lsn)
{
    struct stream *stream = postgres.active_stream = allocate_for_run(sizeof(*stream));
    stream->transaction_limit = postgres.transaction_count;
    start_lsn = MAX(start_lsn, postgres.confirmed_lsn);
    while (stream->transaction_index < count_committed_transactions() &&
           scenario->transactions[stream->transaction_index].commit_lsn < start_lsn)
        stream->transaction_index++;
    return stream;
}

void postgres_end_stream(struct stream *stream)
{
    if (!stream || stream != postgres.active_stream)
        return;
    stream->transaction_limit = count_committed_transactions();
    postgres.active_stream = nullptr;
}

static bool has_next_transaction(const struct stream *stream)
{
    size_t limit = stream->transaction_limit;
    if (postgres.timeline == 1)
        limit = MIN(limit, scenario->failover_index);
    return stream->transaction_index < limit;
}

bool postgres_read_message(struct stream *stream, struct stream_message *message)
{
    const struct transaction_spec *transaction = &scenario->transactions[stream->transaction_index];
    *message = (struct stream_message){};
    if (!has_next_transaction(stream) || transaction->commit_us > get_time_us()) {
        if (stream != postgres.active_stream || get_time_us() < stream->keepalive_us)
            return false;
        stream->keepalive_us = get_time_us() + draw_log_uniform(20 * MS, 8 * SECONDS);
        message->boundary_lsn = get_wal_end_lsn();
    } else if (stream->sent_event_count < transaction->event_count) {
        message->event =
            &scenario->events[transaction->first_event_index + stream->sent_event_count++];
    } else {
        stream->transaction_index++;
        stream->sent_event_count = 0;
        if (draw_chance(50)) /* unrelated writes often lead to a keepalive */
            stream->keepalive_us = get_time_us() + draw_log_uniform(100, 20 * MS);
        message->boundary_lsn = transaction->end_lsn;
    }
    return true;
}

int64_t postgres_get_next_message_delay_us(const struct stream *stream)
{
    const struct transaction_spec *transaction = &scenario->transactions[stream->transaction_index];
    int64_t time_us = stream == postgres.active_stream ? stream->keepalive_us : NEVER_US;
    if (has_next_transaction(stream))
        time_us = MIN(time_us, transaction->commit_us);
    return MIN(MAX(time_us - get_time_us(), 0), 10 * SECONDS);
}

void postgres_confirm_lsn(struct stream *stream, lsn_t lsn)
{
    if (stream != postgres.active_stream || lsn <= postgres.confirmed_lsn)
        return;
    TRACE("postgres: the slot moves to " LSN_FORMAT, LSN_ARGS(lsn));
    checker_handle_confirmation(lsn, postgres.timeline == 1
                                         ? MIN(postgres.transaction_count, scenario->failover_index)
                                         : postgres.transaction_count);
    postgres.confirmed_lsn = lsn;
    if (draw_chance(30))
        postgres.saved_lsn = lsn;
}

void postgres_crash(void)
{
    postgres_end_stream(postgres.active_stream);
    postgres.confirmed_lsn = postgres.saved_lsn;
}

void postgres_restore_snapshot(lsn_t checkpoint_lsn)
{
    size_t count = scenario->transaction_count;
    postgres.confirmed_lsn = scenario->transactions[draw_index(count)].commit_lsn;
    bool has_extra_transaction =
        scenario->transactions[count].commit_lsn < checkpoint_lsn && draw_chance(50);
    postgres.transaction_count = has_extra_transaction ? count + 1 : count - 1;
    postgres.min_wal_end_lsn = checkpoint_lsn + 1;
    TRACE("postgres: restores a snapshot with %zu transactions", postgres.transaction_count);
}

void postgres_advance_slot(lsn_t lsn)
{
    TRACE("postgres: the slot is advanced to " LSN_FORMAT, LSN_ARGS(lsn));
    postgres.confirmed_lsn = postgres.min_wal_end_lsn = lsn;
}
