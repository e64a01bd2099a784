/* Allocation that cannot fail, and scoped cleanup. Out of memory aborts: the slot replays. */
#pragma once

#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#define PRINTF(format_index, first_index) __attribute__((format(printf, format_index, first_index)))
#define ARRAY_LENGTH(array) (sizeof(array) / sizeof((array)[0]))

/* `AUTO(string) char *name = ...` calls auto_string(&name) on every exit from the scope. */
#define AUTO(kind) __attribute__((cleanup(auto_##kind)))
#define DEFINE_AUTO(kind, type, release)                                                           \
    static inline void auto_##kind(typeof(type) *value)                                            \
    {                                                                                              \
        if (*value)                                                                                \
            release(*value);                                                                       \
    }

/* Allocates zeroed memory for `count` items. */
void *memory_new(size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_resize(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
