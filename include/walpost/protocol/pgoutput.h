/*
 * Decodes one stream of pgoutput messages (protocol 1, text values) into rows with positions.
 *
 * Ordinals count every Insert and transactional Message, even if skipped, so that they do not
 * depend on which tables a relay serves.
 */
#pragma once

#include "walpost/model/row.h"
#include "walpost/protocol/charset.h"
#include "walpost/util/error.h"

/* The caller's classification of a table. Each Relation message resets it to TABLE_UNRESOLVED. */
enum table_role {
    TABLE_UNRESOLVED,
    TABLE_OUTBOX,
    TABLE_RETIRED, /* a former outbox, whose rows are sent but not cleaned up */
    TABLE_OTHER,   /* its rows are skipped without decoding */
    TABLE_DROPPED, /* may have been part of the outbox */
};

struct pgoutput_table {
    uint32_t oid;
    struct relation *relation;
    bool has_domains;
    enum table_role role;
};

enum pgoutput_message_kind {
    PGOUTPUT_NONE,
    PGOUTPUT_BEGIN,
    PGOUTPUT_INSERT,
    PGOUTPUT_LOGICAL_MESSAGE,           /* a transactional logical message */
    PGOUTPUT_NON_TRANSACTIONAL_MESSAGE, /* a non-transactional one */
    PGOUTPUT_COMMIT,
};

/* Valid while the message's bytes are, until the next one is decoded. */
struct pgoutput_message {
    enum pgoutput_message_kind kind;
    struct row row;               /* relation and values only for an insert */
    struct pgoutput_table *table; /* of an insert */
    const char *prefix;           /* of a logical message */
    struct bytes content;         /* of a logical message */
    lsn_t end_lsn;                /* of a commit */
};

struct pgoutput;

struct pgoutput *pgoutput_new(void);
void pgoutput_free(struct pgoutput *decoder);

/* Converts names and values from `charset`, which must outlive the decoder, unless it is NULL. */
void pgoutput_set_charset(struct pgoutput *decoder, const struct charset *charset);

/* After a failure the decoder's state is invalid, and the stream must be restarted. */
[[nodiscard]] bool pgoutput_decode(struct pgoutput *decoder, struct bytes message,
                                   struct pgoutput_message *out, struct error *err);

/* Whether a Begin has been decoded and its Commit has not. */
bool pgoutput_is_in_transaction(const struct pgoutput *decoder);
