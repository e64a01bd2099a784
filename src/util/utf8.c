#include "walpost/util/utf8.h"

bool utf8_is_valid(struct bytes text)
{
    for (size_t offset = 0; offset < text.size;) {
        size_t length = utf8_get_char_length(text.data + offset, text.data + text.size);
        if (length == 0)
            return false;
        offset += length;
    }
    return true;
}

struct bytes utf8_truncate(struct bytes text, size_t max_size)
{
    if (text.size > max_size) {
        text.size = max_size;
        while (text.size > 0 && (text.data[text.size] & 0xC0) == 0x80)
            text.size--;
    }
    return text;
}
