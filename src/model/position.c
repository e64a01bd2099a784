#include "walpost/model/position.h"

#include <stdlib.h>
#include <string.h>

lsn_t lsn_parse(const char *text)
{
    static const char hex_digits[] = "0123456789ABCDEFabcdef";
    size_t high_length = strspn(text, hex_digits);
    if (high_length == 0 || high_length > 8 || text[high_length] != '/')
        return 0;
    const char *low_part = text + high_length + 1;
    size_t low_length = strspn(low_part, hex_digits);
    if (low_length == 0 || low_length > 8 || low_part[low_length] != '\0')
        return 0;
    return (lsn_t)strtoul(text, nullptr, 16) << 32 | strtoul(low_part, nullptr, 16);
}
