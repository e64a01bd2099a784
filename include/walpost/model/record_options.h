/* The flags that decide what record a row becomes, as typed. See record_template_new(). */
#pragma once

#include "walpost/util/memory.h"
#include "walpost/util/string.h"

enum record_format {
    FORMAT_RAW,
    FORMAT_PROTOBUF,
    FORMAT_CLOUDEVENTS
};
enum converter {
    CONVERTER_STRING,
    CONVERTER_JSON,
    CONVERTER_JSON_SCHEMA,
    CONVERTER_BYTES /* as CONVERTER_STRING, but for bytea alone */
};

static inline bool converter_is_json(enum converter converter)
{
    return converter == CONVERTER_JSON || converter == CONVERTER_JSON_SCHEMA;
}

struct record_options {
    char *topic;             /* --topic */
    char *topic_regex;       /* --topic-regex, or NULL: applied to the result of --topic */
    char *topic_replacement; /* --topic-replacement, or NULL */
    char *id_column;
    char *key_column; /* "none": no key */
    char *payload_column;
    char *type_column;          /* "none": no type. NULL: event_type or type, if there is one */
    struct string_list headers; /* --header NAME=COLUMN */
    struct string_list omitted_headers; /* --no-header NAME */
    char *headers_column;               /* or NULL, as are the next two */
    char *trace_column;
    char *partition_column;
    char *timestamp; /* "send", "commit" or a column */
    bool tombstones;
    enum record_format format;
    enum converter key_converter;
    enum converter value_converter;
    struct string_list envelope; /* --envelope NAME=COLUMN */
    bool expand_json;
    char *content_type; /* --content-type, or NULL: by the payload column's type */
    char *event_source; /* --event-source, or NULL: CloudEvents' source */
};
