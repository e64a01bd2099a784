/* Decodes XLogData and keepalive messages, and encodes standby status updates. */
#include "walpost/protocol/replication_message.h"

#include "walpost/util/byte_reader.h"

bool replication_message_decode(struct bytes bytes, struct replication_message *message,
                                struct error *err)
{
    struct byte_reader reader = byte_reader_from_bytes(bytes);
    *message = (struct replication_message){};
    uint8_t tag = byte_reader_read_u8(&reader);
    if (tag == 'w') {
        /*
         * Skip two LSNs: they are those of the change, and are not monotonic across transactions.
         */
        byte_reader_read_bytes(&reader, 16);
        message->send_time_us = pg_time_to_unix_us(byte_reader_read_u64(&reader));
        message->payload = byte_reader_read_bytes(&reader, reader.remaining);
    } else if (tag == 'k') {
        message->wal_end = byte_reader_read_u64(&reader);
        message->send_time_us = pg_time_to_unix_us(byte_reader_read_u64(&reader));
        message->reply_requested = byte_reader_read_u8(&reader) != 0;
    } else {
        reader.failed = true;
    }
    if (!byte_reader_is_at_end(&reader))
        return error_set(err, ERROR_UNAVAILABLE,
                         "Postgres sent a malformed replication message of type 0x%02x", tag);
    return true;
}

bool replication_message_decode_copy_row(struct bytes bytes, bool is_first_row, struct bytes *value,
                                         struct error *err)
{
    struct byte_reader reader = byte_reader_from_bytes(bytes);
    if (is_first_row) {
        byte_reader_read_bytes(&reader, 15); /* signature and flags */
        byte_reader_read_bytes(&reader, byte_reader_read_u32(&reader));
    }
    uint16_t field_count = byte_reader_read_u16(&reader);
    *value = field_count == 1 ? byte_reader_read_bytes(&reader, byte_reader_read_u32(&reader))
                              : (struct bytes){};
    if (!byte_reader_is_at_end(&reader) || (field_count != 1 && field_count != UINT16_MAX))
        return error_set(err, ERROR_UNAVAILABLE, "Postgres sent a malformed row of a COPY");
    return true;
}

void replication_message_encode_status(char out[STATUS_UPDATE_SIZE], lsn_t received_lsn,
                                       lsn_t confirmed_lsn, int64_t now_us, bool reply_requested)
{
    const uint64_t fields[] = {htobe64(received_lsn), htobe64(confirmed_lsn),
                               htobe64(confirmed_lsn),
                               htobe64((uint64_t)(now_us - POSTGRES_EPOCH_US))};
    out[0] = 'r';
    memcpy(out + 1, fields, sizeof(fields));
    out[STATUS_UPDATE_SIZE - 1] = (char)reply_requested;
}
