"""One broker with a listener for each kind of authentication, and with ACLs."""

import base64
import itertools
import json
import socket
import struct
import time

from stack import CertificateAuthority, Kafka, create_temp_dir, wait_until

PASSWORD = "s3cret-Pa55"
USERS = [f"user{number}" for number in range(30)]

_MODULES = "org.apache.kafka.common.security"
_RESOURCES = {"topic": 2, "cluster": 4, "transactional-id": 5}
_OPERATIONS = {"Read": 3, "Write": 4, "Create": 5, "Describe": 8, "DescribeConfigs": 10}
_DESCRIBE_ACLS, _CREATE_ACLS, _DELETE_ACLS = 29, 30, 31


def _encode_string(text):
    return struct.pack(">h", len(text)) + text.encode()


def _encode_base64(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def create_token(user, lifetime_s):
    """Return an unsigned JWT, which the OAUTH listener accepts."""
    claims = {"sub": user, "iat": int(time.time()) - 1, "exp": int(time.time()) + lifetime_s}
    return _encode_base64('{"alg":"none"}') + "." + _encode_base64(json.dumps(claims)) + "."


def build_plain_login_config(passwords):
    users = " ".join(f'user_{user}="{password}"' for user, password in passwords.items())
    login = f"{_MODULES}.plain.PlainLoginModule required {users};"
    return {"listener.name.plain.plain.sasl.jaas.config": login}


class SecuredKafka(Kafka):
    """Anonymous clients, on the default listeners and on TLS, are superusers."""

    def __init__(self):
        self.authority = CertificateAuthority()
        self.passwords = dict.fromkeys(USERS, PASSWORD)
        self._users = itertools.cycle(USERS)
        identity = self.authority.issue("broker")
        keystore = create_temp_dir("keystore") / "broker.pem"
        keystore.write_text(identity.key.read_text() + identity.certificate.read_text())
        properties = {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:CN=relay;User:root",
            "auto.create.topics.enable": "false",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.authority.certificate,
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.plain.sasl.enabled.mechanisms": "PLAIN",
            **build_plain_login_config({**self.passwords, "root": PASSWORD}),
            "listener.name.scram.sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.scram.scram-sha-512.sasl.jaas.config": (
                f"{_MODULES}.scram.ScramLoginModule required;"
            ),
            "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
            "listener.name.oauth.oauthbearer.connections.max.reauth.ms": 3_600_000,
            "listener.name.oauth.oauthbearer.sasl.jaas.config": (
                f"{_MODULES}.oauthbearer.OAuthBearerLoginModule required"
                ' unsecuredLoginStringClaim_sub="broker";'
            ),
        }
        listeners = {"TLS": "SSL", "MUTUAL": "SSL"}
        listeners |= dict.fromkeys(["PLAIN", "SCRAM", "OAUTH"], "SASL_SSL")
        scram = ["--add-scram", f"SCRAM-SHA-512=[name=root,password={PASSWORD}]"]
        super().__init__(1, properties, listeners=listeners, format_options=scram)

    def build_flags(self, listener, **properties):
        """An underscore in a property's name stands for a dot."""
        properties = {
            "security_protocol": self.listeners[listener],
            "ssl_ca_location": self.authority.certificate,
            **properties,
        }
        pairs = [f"-X{key.replace('_', '.')}={value}" for key, value in properties.items()]
        return ["--brokers", self.get_address(listener), *pairs]

    def build_login_flags(self, user, password=PASSWORD):
        return self.build_flags(
            "PLAIN", sasl_mechanism="PLAIN", sasl_username=user, sasl_password=password
        )

    def allocate_user(self):
        """Return a user that has no ACLs."""
        return next(self._users)

    def _send_request(self, api_key, body):
        """The Python client has no ACL requests, and Kafka's tool takes seconds to start."""
        request = struct.pack(">hhih", api_key, 1, 0, -1) + body
        with socket.create_connection(("127.0.0.1", self.brokers[0].ports["DIRECT"])) as connection:
            connection.sendall(struct.pack(">i", len(request)) + request)
            (size,) = struct.unpack(">i", connection.recv(4, socket.MSG_WAITALL))
            return connection.recv(size, socket.MSG_WAITALL)

    def _change_acl(self, api_key, user, operation, resource, name):
        pattern = 4 if name.endswith("*") else 3
        acl = bytes([_RESOURCES[resource]]) + _encode_string(name.rstrip("*")) + bytes([pattern])
        acl += (
            _encode_string(f"User:{user}")
            + _encode_string("*")
            + bytes([_OPERATIONS[operation], 3])
        )
        self._send_request(api_key, struct.pack(">i", 1) + acl)
        wait_until(
            lambda: (
                (b"User:" in self._send_request(_DESCRIBE_ACLS, acl)) == (api_key == _CREATE_ACLS)
            )
        )

    def grant_acl(self, user, operations, name, resource="topic"):
        """A name that ends in * is a prefix."""
        for operation in operations.split():
            self._change_acl(_CREATE_ACLS, user, operation, resource, name)

    def revoke_acl(self, user, operation, name, resource="topic"):
        self._change_acl(_DELETE_ACLS, user, operation, resource, name)
