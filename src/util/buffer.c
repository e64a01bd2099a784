#include "walpost/util/buffer.h"

#include "walpost/util/string.h"

void buffer_deinit(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){};
}

void buffer_grow(struct buffer *buffer, size_t extra_size)
{
    size_t required_capacity = buffer->size + extra_size + 1;
    size_t doubled_capacity = buffer->capacity ? buffer->capacity * 2 : 256;
    buffer->capacity = required_capacity > doubled_capacity ? required_capacity : doubled_capacity;
    buffer->data = memory_resize(buffer->data, buffer->capacity, 1);
}

void buffer_printf(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *string = string_vformat(format, arguments);
    va_end(arguments);
    buffer_append_string(buffer, string);
}

char *buffer_get_string(struct buffer *buffer)
{
    *buffer_reserve(buffer, 0) = '\0';
    return buffer->data;
}

char *buffer_take_string(struct buffer *buffer)
{
    char *string = buffer_get_string(buffer);
    *buffer = (struct buffer){};
    return string;
}
