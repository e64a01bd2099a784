"""Injects random faults into a running relay, then verifies the records in Kafka."""
