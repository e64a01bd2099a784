/* Parses xmin:xmax:xip_list, keeping the low 32 bits of each xid. */
#include "walpost/protocol/snapshot.h"

#include "walpost/util/memory.h"

#include <string.h>

void snapshot_parse(struct snapshot *snapshot, const char *text)
{
    snapshot_deinit(snapshot);
    const char *after_xmin = strchr(text, ':');
    if (!after_xmin)
        return;
    char *next;
    snapshot->xmax = (uint32_t)strtoull(after_xmin + 1, &next, 10);
    if (*next != ':')
        return;
    snapshot->active_xids = memory_new(strlen(next), sizeof(uint32_t));
    while (*next != '\0' && next[1] != '\0')
        snapshot->active_xids[snapshot->active_xid_count++] =
            (uint32_t)strtoull(next + 1, &next, 10);
    snapshot->is_valid = true;
}

bool snapshot_is_xid_visible(const struct snapshot *snapshot, uint32_t xid)
{
    /* The stream's xids have 32 bits and wrap, so order is the sign of the difference. */
    if (!snapshot->is_valid || (int32_t)(xid - snapshot->xmax) >= 0)
        return false;
    for (size_t i = 0; i < snapshot->active_xid_count; i++)
        if (snapshot->active_xids[i] == xid)
            return false;
    return true;
}

void snapshot_deinit(struct snapshot *snapshot)
{
    free(snapshot->active_xids);
    *snapshot = (struct snapshot){};
}
