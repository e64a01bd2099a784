/* Detects, from a thread and a connection of its own, that a session's table locks block another.
 */
#pragma once

#include "walpost/postgres/connection.h"

struct lock_watchdog;

/*
 * Watches the session of `watched`, which must be idle now. `on_blocking` runs on the watchdog's
 * thread, repeatedly for as long as another session waits for a table lock behind it.
 */
struct lock_watchdog *lock_watchdog_new(const struct config *config, PGconn *watched,
                                        void (*on_blocking)(void *context), void *context,
                                        struct error *err);
void lock_watchdog_free(struct lock_watchdog *watchdog);

/* False once the watchdog's connection has failed. It has then called `on_blocking` a last time. */
[[nodiscard]] bool lock_watchdog_check_health(const struct lock_watchdog *watchdog,
                                              struct error *err);
