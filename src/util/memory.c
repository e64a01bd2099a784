#include "walpost/util/memory.h"

static void *abort_if_null(void *memory)
{
    if (!memory)
        abort();
    return memory;
}

void *memory_new(size_t count, size_t size)
{
    return abort_if_null(calloc(count ? count : 1, size));
}

void *memory_resize(void *memory, size_t count, size_t size)
{
    return abort_if_null(reallocarray(memory, count ? count : 1, size));
}
