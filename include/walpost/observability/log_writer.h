/*
 * Writes to standard error from a thread of its own, so that a reader that has stopped blocks no
 * other thread. Any thread may call it.
 */
#pragma once

#include "walpost/util/bytes.h"

/*
 * Writes `text` with one system call, and waits briefly for that unless standard error is blocked.
 * Returns false, and discards `text`, if the queue is full.
 */
bool log_writer_write(struct bytes text);

/* Before an exit: waits until the queue is empty, or standard error has been blocked for 1 s. */
void log_writer_flush(void);
