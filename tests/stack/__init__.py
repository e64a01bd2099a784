"""Real servers on loopback, for the demo, the tests, the soak test and the benchmark.

Every server is a context manager, reserves its ports, keeps its files in a temporary directory,
and terminates with this process, even if this process is killed.
"""

from .checker import DeliveryReport, Event, check_delivery
from .connect import Connect, build_debezium_config
from .downloads import (
    Unavailable,
    fetch_newest_librdkafka,
    find_postgres_at_least,
    find_postgres_bin,
)
from .java import run_java, run_java_source
from .kafka import Broker, Kafka
from .outbox import Outbox
from .ports import reserve_port
from .postgres import Database, Postgres, Slot, parse_lsn
from .process import ROOT, Process, create_temp_dir
from .proxy import Proxy, ProxyConnection
from .reader import Reader, Record
from .relay import Relay, get_release_binary, get_walpost_binary
from .tls import CertificateAuthority
from .waiting import assert_remains_true, wait_until
from .writers import Writers

__all__ = [
    "ROOT",
    "Broker",
    "CertificateAuthority",
    "Connect",
    "Database",
    "DeliveryReport",
    "Event",
    "Kafka",
    "Outbox",
    "Postgres",
    "Process",
    "Proxy",
    "ProxyConnection",
    "Reader",
    "Record",
    "Relay",
    "Slot",
    "Unavailable",
    "Writers",
    "assert_remains_true",
    "build_debezium_config",
    "check_delivery",
    "create_temp_dir",
    "fetch_newest_librdkafka",
    "find_postgres_at_least",
    "find_postgres_bin",
    "get_release_binary",
    "get_walpost_binary",
    "parse_lsn",
    "reserve_port",
    "run_java",
    "run_java_source",
    "wait_until",
]
