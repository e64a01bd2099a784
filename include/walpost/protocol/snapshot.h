/* An MVCC snapshot: the transactions that were visible at one time. Zeroed, none is visible. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct snapshot {
    bool is_valid;
    uint32_t xmax;
    uint32_t *active_xids;
    size_t active_xid_count;
};

/* Parses the output of pg_current_snapshot(). If `text` is malformed, no xid is visible. */
void snapshot_parse(struct snapshot *snapshot, const char *text);

bool snapshot_is_xid_visible(const struct snapshot *snapshot, uint32_t xid);
void snapshot_deinit(struct snapshot *snapshot);
