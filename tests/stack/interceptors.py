"""Faults that a proxy injects when it sees given bytes."""

from .kafka import Kafka
from .proxy import ProxyConnection


def drop_traffic_at(kafka: Kafka, marker: bytes) -> None:
    """Drop all proxied Kafka traffic once a request to the first broker contains `marker`."""

    def intercept(connection: ProxyConnection, is_request: bool, data: bytes) -> bytes:
        if is_request and marker in data:
            kafka.drop_traffic()
        return data

    kafka.brokers[0].proxy.interceptor = intercept
