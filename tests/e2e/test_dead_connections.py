"""A half-open connection to Postgres is detected and replaced; an idle one is kept."""

from stack import Proxy


def start_behind_proxy(outbox, enter_context):
    """Return the relay, its replication connections and its query connections."""
    proxy, streams = enter_context(Proxy(outbox.db.server.port)), []

    def record_stream_connection(proxy_connection, is_request, data):
        if b"START_REPLICATION" in data:
            streams.append(proxy_connection)
        return data

    proxy.interceptor = record_stream_connection
    outbox.set_sender_timeout(0)  # so the old walsender never releases the slot by itself
    relay = outbox.start("--postgres", outbox.db.get_conninfo(port=proxy.port))
    outbox.wait_confirmed(outbox.insert_event(1))
    return (
        relay,
        streams[-1:],
        [
            proxy_connection
            for proxy_connection in proxy.connections
            if proxy_connection is not streams[-1]
        ],
    )


def test_half_open_connections_are_replaced_and_idle_ones_are_not(new_outbox, enter_context):
    """The cases run concurrently, since each takes 15 s."""
    cases = {case: new_outbox() for case in ("idle", "stream", "query", "both")}
    relays = {}
    for case, outbox in cases.items():
        relays[case], stream, query_connections = start_behind_proxy(outbox, enter_context)
        dropped_connections = {
            "idle": [],
            "stream": stream,
            "query": query_connections,
            "both": stream + query_connections,
        }[case]
        for connection in dropped_connections:
            connection.black_hole()
        if dropped_connections:
            outbox.insert_event(2)
    for case in ("stream", "query", "both"):
        cases[case].wait_confirmed()
        assert cases[case].read_ids() == [1, 2], case
        assert "warning" in relays[case].wait_for_log("reconnecting to Postgres")
    assert relays["idle"].is_ready()
    assert relays["idle"].get_metric("postgres_reconnects_total") == 0
