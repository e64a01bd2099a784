#include "walpost/system/file.h"

#include "walpost/util/buffer.h"
#include "walpost/util/string.h"

#include <errno.h>
#include <stdio.h>

DEFINE_AUTO(file, FILE *, fclose)

/* NOLINTBEGIN(clang-analyzer-unix.Stream): the analyser ignores the cleanup attribute. */
static const char *read_contents(const char *path, struct buffer *text)
{
    AUTO(file) FILE *file = fopen(path, "re");
    if (!file)
        return strerror(errno);
    while (!feof(file) && text->size <= FILE_MAX_BYTES) {
        text->size += fread(buffer_reserve(text, BUFSIZ), 1, BUFSIZ, file);
        if (ferror(file))
            return strerror(errno);
    }
    if (text->size > FILE_MAX_BYTES)
        return "it is larger than 1 MB";
    if (strlen(buffer_get_string(text)) != text->size)
        return "it is UTF-16 or binary, and must be saved as UTF-8 text";
    return nullptr;
}
/* NOLINTEND(clang-analyzer-unix.Stream) */

char *file_read_text(const char *path, const char *flag, enum error_kind kind, struct error *err)
{
    AUTO(buffer) struct buffer text = {};
    const char *reason = read_contents(path, &text);
    if (reason) {
        error_write(err, kind, "cannot read %s \"%s\": %s", flag, path, reason);
        return nullptr;
    }
    const char *start = buffer_get_string(&text);
    return string_copy(strncmp(start, "\xEF\xBB\xBF", 3) == 0 ? start + 3 : start);
}
