#include "fuzz.h"

struct bytes input_get_field(const struct input *input, size_t index)
{
    return index < input->count ? input->fields[index] : bytes_from_string("");
}

const char *input_get_string(const struct input *input, size_t index)
{
    return index < input->count ? input->strings[index] : "";
}

bool is_within(struct bytes part, struct bytes whole)
{
    uintptr_t offset = (uintptr_t)part.data - (uintptr_t)whole.data;
    return offset <= whole.size && part.size <= whole.size - offset;
}

void expect_error(const struct error *err, enum error_kind kind)
{
    assert(err->kind == kind && err->message[0] != '\0');
}

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    static constexpr int MAX_INPUT_FIELDS = 64;
    if (size == 0)
        return 0;
    char *copies[MAX_INPUT_FIELDS] = {}, *strings[MAX_INPUT_FIELDS] = {};
    struct bytes fields[MAX_INPUT_FIELDS];
    struct input input = {fields, strings, 0};
    for (size_t start = 1; start <= size && input.count < MAX_INPUT_FIELDS; input.count++) {
        const char *end = memmem(data + start, size - start, "~~", 2);
        size_t length = end ? (size_t)(end - data) - start : size - start;
        copies[input.count] = memcpy(memory_new(length, 1), data + start, length);
        strings[input.count] = memcpy(memory_new(length + 1, 1), data + start, length);
        fields[input.count] = (struct bytes){copies[input.count], length};
        start += length + 2;
    }

    const struct parser *parser = parsers;
    for (size_t i = 0; i < parser_count; i++)
        if (parsers[i].selector == data[0])
            parser = &parsers[i];
    parser->run(&input);

    for (size_t i = 0; i < MAX_INPUT_FIELDS; i++) {
        free(copies[i]);
        free(strings[i]);
    }
    return 0;
}
