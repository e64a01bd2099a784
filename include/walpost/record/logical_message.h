/* Converts logical messages to rows. Each is a JSON object whose members are outbox columns. */
#pragma once

#include "walpost/model/record_options.h"
#include "walpost/model/row.h"

struct logical_message_parser;

struct logical_message_parser *logical_message_parser_new(const struct record_options *options,
                                                          const char *prefix);
void logical_message_parser_free(struct logical_message_parser *parser);

/*
 * Sets the relation and values of `row`, whose position the caller has set. For malformed `content`
 * it sets `invalid_reason`, and the only value is `content`. The row is valid while `content` is,
 * until the next call.
 */
void logical_message_parse(struct logical_message_parser *parser, struct bytes content,
                           struct row *row);
