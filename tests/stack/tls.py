"""A temporary certificate authority."""

from pathlib import Path
from typing import NamedTuple

from .process import create_temp_dir, run


class Identity(NamedTuple):
    certificate: Path
    key: Path


class CertificateAuthority:
    def __init__(self) -> None:
        self.certificate, self._key = _create_identity("walpost test authority")

    def issue(self, name: str, hosts: str = "DNS:localhost,IP:127.0.0.1") -> Identity:
        """PEM files for a server or a client whose common name is `name`."""
        return _create_identity(
            name,
            *("-CA", self.certificate, "-CAkey", self._key),
            *("-addext", f"subjectAltName={hosts}"),
            *("-addext", "basicConstraints=critical,CA:FALSE"),
        )


def _create_identity(name: str, *options: str | Path) -> Identity:
    directory = create_temp_dir("tls")
    identity = Identity(directory / "certificate.pem", directory / "key.pem")
    request = "openssl req -x509 -noenc -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256".split()
    run(
        [
            *request,
            "-subj",
            f"/CN={name}",
            "-out",
            identity.certificate,
            "-keyout",
            identity.key,
            *options,
        ]
    )
    return identity
