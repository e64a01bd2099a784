/* Timeouts for blocking calls that wait on one file descriptor. */
#pragma once

#include <poll.h>
#include <stdint.h>

/* Returns the monotonic time `timeout_ms` from now. A timeout of 0 never expires. */
int64_t deadline_from_timeout(int timeout_ms);

/* Waits for any of poll's `events`, or an error. False once the deadline has passed. */
bool deadline_poll_fd(int64_t deadline_ms, int fd, short events);
