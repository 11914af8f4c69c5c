"""Telling a master that is absent from one with which TLS fails."""

import asyncio
import ssl
from dataclasses import replace

from prorata_core.endpoint import Endpoint, split_address
from prorata_core.errors import TlsMismatch

_HANDSHAKE_SECONDS = 3.0
# One of several masters may be dead, and waiting for it would hold up the turn to another.
_BRIEF_HANDSHAKE_SECONDS = 0.3
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")
# OpenSSL's X509_V_ERR_* codes, by what mends them.
_OUT_OF_DATE = (9, 10)
_OTHER_NAME = (62, 64)


def client_context() -> ssl.SSLContext:
    """As gRPC does, it trusts any certificate that is loaded into it, and not only a root."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


async def find_mismatch(endpoint: Endpoint) -> TlsMismatch | None:
    """Why gRPC could not connect, if TLS is the cause. It tries a handshake, and sends nothing.

    gRPC itself reports a master that wants TLS only as a closed socket.
    """
    seconds = _BRIEF_HANDSHAKE_SECONDS if endpoint.addresses[1:] else _HANDSHAKE_SECONDS
    each = [
        _mismatch(replace(endpoint, address=address), seconds) for address in endpoint.addresses
    ]
    return next(filter(None, await asyncio.gather(*each)), None)


async def _mismatch(endpoint: Endpoint, seconds: float) -> TlsMismatch | None:
    master, context = f"the master at {endpoint.address}", client_context()
    if endpoint.ca is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        try:
            context.load_verify_locations(cadata=endpoint.ca.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            return TlsMismatch("the CA for TLS holds no PEM certificate; check PRORATA_CA_FILE")
    try:
        await _shake_hands(endpoint.address, context, seconds)
    except ssl.SSLCertVerificationError as error:
        cause = error.verify_message.rstrip(".")
        return TlsMismatch(f"the TLS certificate of {master} is refused: {cause}; {_advice(error)}")
    except ssl.SSLError as error:
        if endpoint.ca is not None and error.reason in _NOT_TLS:
            return TlsMismatch(f"{master} does not use TLS; unset PRORATA_CA_FILE, or set its tls")
        return None
    except (OSError, UnicodeError):
        return None
    if endpoint.ca is None:
        return TlsMismatch(f"{master} uses TLS; set PRORATA_CA_FILE to its CA's certificate")
    return None


async def _shake_hands(address: str, context: ssl.SSLContext, seconds: float) -> None:
    host, port = split_address(address)
    async with asyncio.timeout(seconds):
        _, writer = await asyncio.open_connection(host.strip("[]"), port, ssl=context)
    writer.transport.abort()


def _advice(error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _OUT_OF_DATE:
        return "renew it, or check this machine's clock"
    if error.verify_code in _OTHER_NAME:
        return "call the master by a name that is in it"
    return "set PRORATA_CA_FILE to the CA that signed it"
