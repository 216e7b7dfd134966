"""Checks the certificate and its key, since uvicorn would fail on them with a traceback."""

import ssl
from pathlib import Path

from octavo.diagnostics.errors import OctavoError


def check_certificate(certificate: Path | None, key: Path | None) -> None:
    if not certificate:
        if key:
            raise OctavoError("--ssl-keyfile needs --ssl-certfile.")
        return

    def refuse_password() -> str:  # or OpenSSL would wait for one on the terminal
        raise OctavoError(f"The key in {key or certificate} has a password. Save it with none.")

    try:
        for path in certificate, key or certificate:
            path.open("rb").close()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        raise OctavoError(
            f"Cannot use {certificate} for TLS ({error.reason or 'not PEM'}). It must be a PEM "
            f"certificate, with its private key in {key or 'the same file or in --ssl-keyfile'}."
        ) from None
    except OSError as error:
        raise OctavoError(f"Cannot read {error.filename}: {error.strerror}.") from None
