#include "walpost/policy/ack_tracker.h"

#include "walpost/util/memory.h"

#include <assert.h>

static constexpr size_t INITIAL_CAPACITY = 64;

/* librdkafka allocates each header separately, and encodes it again in the request. */
static constexpr size_t HEADER_OVERHEAD_BYTES = 80;

struct ring_entry {
    struct tracked_record record;
    struct position watermark; /* `acknowledged`, once this and all earlier records are */
    bool is_acknowledged;
    bool completes_event;
};

struct ack_tracker {
    struct watermarks watermarks;
    struct ring_entry *ring;
    size_t capacity; /* a power of two */
    uint64_t oldest_sequence_number;
    uint64_t next_sequence_number;
    size_t header_count; /* of all entries */
};

static struct ring_entry *get_entry(const struct ack_tracker *tracker, uint64_t sequence_number)
{
    return &tracker->ring[sequence_number & (tracker->capacity - 1)];
}

static size_t count_entries(const struct ack_tracker *tracker)
{
    return (size_t)(tracker->next_sequence_number - tracker->oldest_sequence_number);
}

static void grow_ring(struct ack_tracker *tracker)
{
    const struct ack_tracker old = *tracker;
    tracker->capacity = old.capacity ? old.capacity * 2 : INITIAL_CAPACITY;
    tracker->ring = memory_new(tracker->capacity, sizeof(struct ring_entry));
    for (uint64_t i = old.oldest_sequence_number; i != old.next_sequence_number; i++)
        *get_entry(tracker, i) = *get_entry(&old, i);
    free(old.ring);
}

struct ack_tracker *ack_tracker_new(void)
{
    return memory_new(1, sizeof(struct ack_tracker));
}

void ack_tracker_free(struct ack_tracker *tracker)
{
    if (!tracker)
        return;
    free(tracker->ring);
    free(tracker);
}

const struct watermarks *ack_tracker_get_watermarks(const struct ack_tracker *tracker)
{
    return &tracker->watermarks;
}

bool ack_tracker_is_empty(const struct ack_tracker *tracker)
{
    return count_entries(tracker) == 0;
}

size_t ack_tracker_get_memory_bytes(const struct ack_tracker *tracker)
{
    /* The ring may be half empty. */
    return 2 * sizeof(struct ring_entry) * count_entries(tracker) +
           tracker->header_count * HEADER_OVERHEAD_BYTES;
}

uint64_t ack_tracker_add_record(struct ack_tracker *tracker, const struct tracked_record *record,
                                bool completes_event)
{
    if (completes_event) {
        assert(!watermarks_has_received(&tracker->watermarks, record->position));
        tracker->watermarks.received = record->position;
    }
    if (count_entries(tracker) == tracker->capacity)
        grow_ring(tracker);
    *get_entry(tracker, tracker->next_sequence_number) =
        (struct ring_entry){.record = *record,
                            .watermark = tracker->watermarks.received,
                            .completes_event = completes_event};
    tracker->header_count += record->header_count;
    return tracker->next_sequence_number++;
}

void ack_tracker_add_boundary(struct ack_tracker *tracker, struct position position)
{
    if (watermarks_has_received(&tracker->watermarks, position))
        return;
    tracker->watermarks.received = position;
    if (ack_tracker_is_empty(tracker))
        tracker->watermarks.acknowledged = position;
    else
        get_entry(tracker, tracker->next_sequence_number - 1)->watermark = position;
}

static struct ring_entry *get_pending_entry(const struct ack_tracker *tracker,
                                            uint64_t sequence_number)
{
    assert(sequence_number - tracker->oldest_sequence_number < count_entries(tracker));
    return get_entry(tracker, sequence_number);
}

const struct tracked_record *ack_tracker_get_record(const struct ack_tracker *tracker,
                                                    uint64_t sequence_number)
{
    return &get_pending_entry(tracker, sequence_number)->record;
}

const struct tracked_record *ack_tracker_get_oldest_record(const struct ack_tracker *tracker)
{
    if (ack_tracker_is_empty(tracker))
        return nullptr;
    return &get_entry(tracker, tracker->oldest_sequence_number)->record;
}

const struct tracked_record *ack_tracker_get_newest_record(const struct ack_tracker *tracker)
{
    if (ack_tracker_is_empty(tracker))
        return nullptr;
    return &get_entry(tracker, tracker->next_sequence_number - 1)->record;
}

void ack_tracker_visit_acknowledged_events(const struct ack_tracker *tracker,
                                           void (*visit)(void *context,
                                                         const struct tracked_record *record),
                                           void *context)
{
    struct position incomplete_position = {}; /* a dead letter's chunks share a position */
    for (uint64_t i = tracker->oldest_sequence_number; i != tracker->next_sequence_number; i++) {
        const struct ring_entry *entry = get_entry(tracker, i);
        if (!entry->is_acknowledged)
            incomplete_position = entry->record.position;
        else if (entry->completes_event &&
                 !position_equal(entry->record.position, incomplete_position))
            visit(context, &entry->record);
    }
}

bool ack_tracker_acknowledge_record(struct ack_tracker *tracker, uint64_t sequence_number)
{
    struct ring_entry *entry = get_pending_entry(tracker, sequence_number);
    assert(!entry->is_acknowledged);
    entry->is_acknowledged = true;
    if (sequence_number != tracker->oldest_sequence_number)
        return false;
    do {
        tracker->watermarks.acknowledged = entry->watermark;
        tracker->header_count -= entry->record.header_count;
        entry = get_entry(tracker, ++tracker->oldest_sequence_number);
    } while (!ack_tracker_is_empty(tracker) && entry->is_acknowledged);
    return true;
}

void ack_tracker_advance_committed(struct ack_tracker *tracker, struct position position)
{
    struct watermarks *watermarks = &tracker->watermarks;
    assert(!position_is_before(watermarks->acknowledged, position));
    watermarks->committed = position_max(watermarks->committed, position);
}

void ack_tracker_advance_confirmable(struct ack_tracker *tracker, struct position position)
{
    struct watermarks *watermarks = &tracker->watermarks;
    assert(!position_is_before(watermarks->committed, position));
    watermarks->confirmable = position_max(watermarks->confirmable, position);
}

void ack_tracker_reset_to_committed(struct ack_tracker *tracker)
{
    struct watermarks *watermarks = &tracker->watermarks;
    tracker->oldest_sequence_number = tracker->next_sequence_number;
    tracker->header_count = 0;
    watermarks->received = watermarks->acknowledged = watermarks->committed;
}

void ack_tracker_clamp_watermarks(struct ack_tracker *tracker, struct position limit)
{
    for (uint64_t i = tracker->oldest_sequence_number; i != tracker->next_sequence_number; i++)
        get_entry(tracker, i)->watermark = position_min(get_entry(tracker, i)->watermark, limit);
    struct watermarks *watermarks = &tracker->watermarks;
    watermarks->received = position_min(watermarks->received, limit);
    watermarks->acknowledged = position_min(watermarks->acknowledged, limit);
    watermarks->committed = position_min(watermarks->committed, limit);
    watermarks->confirmable = position_min(watermarks->confirmable, limit);
}
