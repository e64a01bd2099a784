/* Finds flags by name, and suggests corrections for mistyped flags and commands. */
#include "walpost/cli/flags/table.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

static constexpr int MAX_NAME_LENGTH = 63;
static constexpr int NO_MATCH_DISTANCE = 100;

const struct flag *flag_find(const char *name)
{
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++)
        if (flag->name && strcmp(flag->name, name) == 0)
            return flag;
    return nullptr;
}

int choices_find_index(const char *choices, const char *value)
{
    for (int index = 0; *choices; index++) {
        size_t size = strcspn(choices, "|");
        if (size > 0 && size == strlen(value) && strncasecmp(choices, value, size) == 0)
            return index;
        choices += size + (choices[size] == '|');
    }
    return -1;
}

static size_t get_min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Optimal string alignment distance: transposing two adjacent characters counts as one edit. */
static size_t compute_edit_distance(const char *a, size_t a_size, const char *b, size_t b_size)
{
    size_t cost[MAX_NAME_LENGTH + 1][MAX_NAME_LENGTH + 1];
    for (size_t i = 0; i <= a_size; i++) {
        for (size_t j = 0; j <= b_size; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            cost[i][j] = get_min_size(get_min_size(cost[i - 1][j], cost[i][j - 1]) + 1,
                                      cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                cost[i][j] = get_min_size(cost[i][j], cost[i - 2][j - 2] + 1);
        }
    }
    return cost[a_size][b_size];
}

static size_t compute_match_distance(const char *input, const char *name)
{
    size_t input_size = strlen(input), name_size = name ? strlen(name) : 0;
    if (input_size == 0 || input_size > MAX_NAME_LENGTH || name_size == 0)
        return NO_MATCH_DISTANCE;
    size_t distance = compute_edit_distance(input, input_size, name, name_size);
    bool is_substring = input_size >= 3 && (strstr(name, input) || strstr(input, name));
    return is_substring || distance <= 1 + input_size / 5 ? distance : NO_MATCH_DISTANCE;
}

/* Returns `name` if it matches `input` more closely than `best` (may be NULL), otherwise `best`. */
static const char *choose_closer_name(const char *input, const char *best, const char *name)
{
    return compute_match_distance(input, name) < compute_match_distance(input, best) ? name : best;
}

const char *flag_find_closest(const char *input)
{
    const char *best = nullptr;
    for (size_t i = 0; i < flag_count; i++)
        best = choose_closer_name(input, best, flag_table[i].name);
    return best;
}

const char *command_find_closest(const char *input)
{
    const char *best = nullptr;
    for (const struct command *command = command_table; command->name; command++)
        best = choose_closer_name(input, best, command->name);
    return best;
}

char *flag_to_variable_name(const char *name)
{
    char *variable = string_format("WALPOST_%s", name);
    for (char *c = variable; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    return variable;
}

char *flag_normalize_name(const char *text, size_t size)
{
    AUTO(string) char *copy = string_format("%.*s", (int)size, text);
    for (char *c = copy; *c; c++)
        *c = (char)(*c == '_' ? '-' : tolower((unsigned char)*c));
    const char *name = copy + strspn(copy, "-");
    if (strstr(name, "walpost-") == name)
        name += strlen("walpost-");
    return string_copy(strcmp(name, "x") == 0 ? "kafka-property" : name);
}
