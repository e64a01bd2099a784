#include "walpost/cli/completion.h"

#include "walpost/cli/flags/table.h"
#include "walpost/cli/output.h"
#include "walpost/util/buffer.h"

#include <ctype.h>
#include <stdio.h>

/* The literal values that `argument` allows, separated by spaces. The caller frees the result. */
static char *list_choices(const char *argument)
{
    AUTO(string) char *copy = string_copy(argument);
    struct buffer out = {};
    for (char *rest = copy, *word; (word = strsep(&rest, "|"));)
        if (islower((unsigned char)*word))
            buffer_printf(&out, "%s%.*s", out.size ? " " : "", (int)strcspn(word, " :"), word);
    return buffer_take_string(&out);
}

static void print_bash_case(const char *dashes, const char *name, const char *argument)
{
    AUTO(string) char *choices = list_choices(argument);
    if (strcmp(argument, "FILE") == 0)
        printf("    %s%s) compopt -o default && return ;;\n", dashes, name);
    else
        printf("    %s%s) words='%s' ;;\n", dashes, name, choices);
}

void completion_print_bash(void)
{
    puts("# shellcheck shell=bash\n_walpost() {\n"
         "    local word=$2 previous=$3 words\n"
         "    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}\n"
         "    case $previous in");
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++)
        if (flag->metavar)
            print_bash_case("--", flag->name, flag->metavar);
    for (const struct command *command = command_table; command->name; command++)
        if (command->argument_synopsis)
            print_bash_case("", command->name, command->argument_synopsis);
    printf("    *)\n        words='");
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++)
        if (flag->name)
            printf(" --%s", flag->name);
    printf("'\n        [[ $COMP_CWORD == 1 && $word != -* ]] && words='");
    for (const struct command *command = command_table; command->name; command++)
        printf(" %s", command->name);
    puts("'\n        ;;\n    esac\n"
         "    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n"
         "}\ncomplete -F _walpost walpost");
}

void completion_print_zsh(void)
{
    static const char special_characters[] = "\"$`[]:";
    printf("#compdef walpost\n\n_arguments \\\n");
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++) {
        if (!flag->name)
            continue;
        output_print_escaped(special_characters, "  \"%--%%[%]",
                             flag_is_repeatable(flag) ? "*" : "", flag->name,
                             flag->metavar ? "=" : "", flag->help);
        if (flag->metavar) {
            AUTO(string) char *choices = list_choices(flag->metavar);
            output_print_escaped(special_characters, ":%:", flag_get_metavar(flag));
            if (strcmp(flag->metavar, "FILE") == 0)
                printf("_files");
            else
                output_print_escaped(special_characters, *choices ? "(%)" : " ", choices);
        }
        puts("\" \\");
    }
    printf("  \"1:command:(");
    for (const struct command *command = command_table; command->name; command++)
        printf(" %s", command->name);
    puts(")\" \\\n"
         "  '*:argument:{(($words[(I)dead-letters])) && compadd list requeue discard || _files}'");
}
