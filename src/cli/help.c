#include "walpost/cli/help.h"

#include "walpost/cli/completion.h"
#include "walpost/cli/flags/table.h"
#include "walpost/cli/output.h"
#include "walpost/util/buffer.h"

#include <argp.h>
#include <libpq-fe.h>
#include <librdkafka/rdkafka.h>
#include <stdio.h>

static const char summary[] = "stream a Postgres outbox table to Kafka";

static const struct {
    const char *title;
    const char *text;
} sections[] = {
    {"Sources",
     "Every flag can also be set by an environment variable (`--dead-letter-topic` is\n"
     "`WALPOST_DEAD_LETTER_TOPIC`) or by a line in `--flags-file`. The command line takes\n"
     "precedence, then the environment, then the file. One file or environment can serve every\n"
     "command, because a command ignores the flags there that belong to other commands. On the\n"
     "command line such a flag is an error, as is a flag without the flag that it depends on.\n"
     "`run --init` accepts the flags of `init`, except `--print`, `--new-slot` and\n"
     "`--accept-gap`.\n\n"
     "An empty variable counts as unset. An unknown `WALPOST_` variable is an error, except for\n"
     "those that Kubernetes sets for a service. Flags cannot be abbreviated. All usage errors are\n"
     "reported together, with exit code 64, before any connection is made."},
    {"Values",
     "Sizes take `kB`, `MB` or `GB`, in powers of 1024. Durations require `ms`, `s`, `m` or `h`.\n"
     "A boolean flag is turned off by `--name=false`; as a variable it is `true` or `false`."},
    {"Repeatable flags",
     "In the environment, put one value on each line, or number the variables:\n"
     "`WALPOST_HEADER_1`, `WALPOST_HEADER_2`. `--table`, `--header`, `--no-header` and\n"
     "`--envelope` also accept comma-separated values. A source with higher precedence replaces\n"
     "the whole list of `--table` or `--no-header`. For a `KEY=VALUE` flag, it replaces only the\n"
     "keys that it sets.\n\n"
     "Within one source, the last value of a boolean, numeric or choice flag applies. For any\n"
     "other flag that is not repeatable, two different values in one source are an error."},
    {"The flags file",
     "Each line is `name = value`, `--name=value`, `--name value` or the name of a boolean flag.\n"
     "A `#` at the start of a line or after whitespace starts a comment, except within SQL, a\n"
     "command or a Kafka property. A whole value may be in double quotes, where `\\\"`, `\\\\`,\n"
     "`\\n`, `\\r` and `\\t` are escapes, or in single quotes, which have no escapes. In\n"
     "`table = \"Outbox\"` the quotes are part of the SQL identifier."},
    {"Secrets",
     "Supply secrets in a file, a command or the environment. The values of `--postgres`, `-X`,\n"
     "`--postgres-password-command` and `--kafka-token-command` never appear in messages. On the\n"
     "command line they are hidden from `ps`, but only after walpost has started."},
};

static char *format_synopsis(const struct flag *flag)
{
    struct buffer out = {};
    if (flag->short_name)
        buffer_printf(&out, "-%c, ", flag->short_name);
    buffer_printf(&out, "--%s", flag->name);
    if (flag->metavar)
        buffer_printf(&out, " %s", flag_get_metavar(flag));
    return buffer_take_string(&out);
}

static char *format_usage(const struct command *command)
{
    return command->argument_synopsis
               ? string_format("%s %s", command->name, command->argument_synopsis)
               : string_copy(command->name);
}

static char *format_description(const struct flag *flag, bool with_default)
{
    struct buffer out = {};
    buffer_printf(
        &out, "%s%s%s", flag->help, flag_is_repeatable(flag) ? " Repeatable." : "",
        flag->commands && (flag->attributes & FLAG_COMMAND_LINE_ONLY) ? " Command line only." : "");
    if (with_default && flag->default_value)
        buffer_printf(&out, " Default: %s", flag->default_value);
    return buffer_take_string(&out);
}

void help_print_usage(void)
{
    printf("Usage: walpost COMMAND [FLAG...]\nwalpost: %s.\n\n Commands\n", summary);
    for (const struct command *command = command_table; command->name; command++) {
        AUTO(string) char *usage = format_usage(command);
        printf(strlen(usage) > 12 ? "  %s\n%15s%s\n" : "  %-12s%1s%s\n", usage, "", command->help);
    }
    puts("");

    struct argp_option *options = memory_new(flag_count + 1, sizeof(*options));
    AUTO(string_list) struct string_list descriptions = {};
    for (size_t i = 0; i < flag_count; i++) {
        const struct flag *flag = &flag_table[i];
        AUTO(string) char *description = format_description(flag, true);
        string_list_add(&descriptions, description);
        options[i] = (struct argp_option){.name = flag->name,
                                          .key = flag->short_name,
                                          .arg = flag_get_metavar(flag),
                                          .doc = descriptions.items[i]};
    }
    argp_help(&(struct argp){.options = options}, stdout, ARGP_HELP_LONG, nullptr);
    free(options);
    puts("\nTo start, run walpost init --create-table, then check, then run. All three\n"
         "need --postgres; check and run also need --brokers.");
    puts("\nEvery flag can also be a variable (--log-level is WALPOST_LOG_LEVEL) or a line\n"
         "in --flags-file. Precedence: command line, then environment, then file.");
}

void help_print_version(void)
{
    printf("walpost %s (libpq %d.%d, librdkafka %s)\n", WALPOST_VERSION, PQlibVersion() / 10000,
           PQlibVersion() % 10000, rd_kafka_version_str());
}

static void print_markdown(void)
{
    puts("<!-- Generated by `walpost --generate markdown` from src/cli/flags/table.c. -->\n\n"
         "# Configuration\n\n"
         "```ini\n"
         "# walpost run --flags-file orders.flags\n"
         "postgres = postgres://walpost@db/shop\n"
         "postgres-password-file = /run/secrets/postgres\n"
         "brokers = kafka-1:9092,kafka-2:9092\n"
         "kafka-property = security.protocol=ssl\n"
         "topic = {aggregate_type|lower}.events\n"
         "exactly-once\n"
         "```\n\n"
         "## Commands\n\n| Command | Description |\n|---|---|");
    for (const struct command *command = command_table; command->name; command++) {
        AUTO(string) char *usage = format_usage(command);
        output_print_escaped("|", "| `walpost %` | %. |\n", usage, command->help);
    }
    for (size_t i = 0; i < ARRAY_LENGTH(sections); i++)
        printf("\n## %s\n\n%s\n", sections[i].title, sections[i].text);
    puts("\n## Flags");
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++) {
        if (flag->type == FLAG_HEADING) {
            printf("\n### %s\n\n| Flag | Default | Meaning |\n|---|---|---|\n", flag->help);
            continue;
        }
        AUTO(string) char *synopsis = format_synopsis(flag);
        AUTO(string) char *description = format_description(flag, false);
        output_print_escaped("|", flag->default_value ? "| `%` | `%` | " : "| `%` | | ", synopsis,
                             flag->default_value);
        output_print_escaped("|*$", "% |\n", description);
    }
}

static void print_roff(const char *request, const char *text)
{
    bool is_bold = false;
    printf("%s\n\\&", request);
    for (; *text; text++) {
        if (*text == '`')
            fputs((is_bold = !is_bold) ? "\\fB" : "\\fR", stdout);
        else if (*text == '\\' || *text == '-')
            fputs(*text == '-' ? "\\-" : "\\e", stdout);
        else
            putchar(*text);
    }
    putchar('\n');
}

static void print_man_entry(const char *term, const char *text)
{
    print_roff(".TP\n.B", term);
    print_roff(".", text);
}

static void print_man(void)
{
    printf(".TH WALPOST 1 \"\" \"walpost %s\"\n.nh\n.ad l\n.SH NAME\nwalpost \\- %s\n"
           ".SH SYNOPSIS\n.B walpost\n.IR command \" [\" flag ...]\n.SH COMMANDS\n",
           WALPOST_VERSION, summary);
    for (const struct command *command = command_table; command->name; command++) {
        AUTO(string) char *usage = format_usage(command);
        print_man_entry(usage, command->help);
    }
    puts(".SH DESCRIPTION");
    for (size_t i = 0; i < ARRAY_LENGTH(sections); i++) {
        print_roff(".SS", sections[i].title);
        print_roff(".PP", sections[i].text);
    }
    puts(".SH OPTIONS");
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++) {
        if (flag->type == FLAG_HEADING) {
            print_roff(".SS", flag->help);
            continue;
        }
        AUTO(string) char *synopsis = format_synopsis(flag);
        AUTO(string) char *description = format_description(flag, true);
        print_man_entry(synopsis, description);
    }
    print_roff(".SH EXAMPLES\n.nf",
               "export WALPOST_POSTGRES=postgres://relay@db/shop WALPOST_BROKERS=kafka:9092\n"
               "walpost init --create-table\n"
               "walpost check\n"
               "walpost run");
    puts(".fi\n.SH EXIT STATUS");
    print_man_entry("0", "Success, or a signal stopped a continuous `run` or `tail`.");
    print_man_entry("64", "The flags are invalid.");
    print_man_entry("65", "An event can never be sent, and there is no dead-letter topic.");
    print_man_entry("66", "Events may be missing: the slot or the publication was lost.");
    print_man_entry("69", "A server is unreachable. `run` retries instead.");
    print_man_entry("78", "Setup error: settings, privileges, table, columns or credentials.");
    print_man_entry("130, 143", "SIGINT or SIGTERM interrupted any other command, or a drain.");
}

void help_print_generated(enum generated_format format)
{
    static void (*const printers[])(void) = {
        [GENERATE_MARKDOWN] = print_markdown,
        [GENERATE_MAN] = print_man,
        [GENERATE_BASH] = completion_print_bash,
        [GENERATE_ZSH] = completion_print_zsh,
    };
    printers[format]();
}
