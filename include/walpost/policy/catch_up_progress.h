/* Formats a progress message every 10 s while the relay lags far behind the end of the WAL. */
#pragma once

#include "walpost/model/position.h"

/* All zeros is the initial state. */
struct catch_up_progress {
    int64_t sample_time_us;
    lsn_t current_lsn;
    lsn_t wal_end;
    bool is_behind;
};

/* Returns a log message, which the caller frees, or nullptr if none is due. */
char *catch_up_progress_update(struct catch_up_progress *progress, lsn_t current_lsn, lsn_t wal_end,
                               int64_t now_us);
