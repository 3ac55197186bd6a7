"""Serving a broker over TLS until it is told to stop."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, closing

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from keyvouch_attest import limits
from keyvouch_attest.errors import InputError, RetryLater
from keyvouch_attest.profile import Profile, host_of
from keyvouch_broker import clock, jwks, key_store, rpc, tls
from keyvouch_broker.config import Config, Home
from keyvouch_broker.core import Broker
from keyvouch_broker.ledger import Write
from keyvouch_broker.services.members import MemberCalls
from keyvouch_broker.services.release import Release
from keyvouch_broker.services.tokens import Tokens
from keyvouch_broker.services.workers import Workers
from keyvouch_broker.token_keys import TokenKeys
from keyvouch_proto.v1 import broker_pb2
from keyvouch_proto.v1.log_pb2 import Entry

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second broker would silently share the port
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
)
_CONCURRENT_CALLS = 4096
_MEMBER_THREADS = 8
_DRAIN_SECONDS = 10
_COUNT_SECONDS = 60


def credentials_of(broker: Broker, home: Home, config: Config) -> tls.Credentials:
    if config.tls:
        return tls.load(config.tls, home.directory)
    addresses = config.reached_at() + (config.tokens.reached_at() if config.tokens else ())
    return tls.issue(broker.keys.own(key_store.TLS_AUTHORITY), set(map(host_of, addresses)))


def publish_profile(
    broker: Broker,
    home: Home,
    config: Config,
    ca: str,
    port: int | None = None,
    jwks_port: int | None = None,
) -> None:
    key = str(broker.ledger.log_key)
    table = {"addresses": config.reached_at(port), "broker_key": key, "ca": ca}
    if config.tokens:
        table["jwks_url"] = f"https://{config.tokens.reached_at(jwks_port)[0]}{jwks.PATH}"
    Profile.from_table(table, "the broker's profile").save(home.profile)


async def serve(broker: Broker, home: Home, config: Config) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    credentials = credentials_of(broker, home, config)
    async with AsyncExitStack() as stack:
        # Members have threads of their own, so that a storm of jobs cannot hold up an owner.
        job_workers = stack.enter_context(closing(Workers("job", os.cpu_count() or 1)))
        member_workers = stack.enter_context(closing(Workers("member", _MEMBER_THREADS)))
        signer = TokenKeys(broker.keys, broker.ledger.state)
        handlers = rpc.handlers(
            Release(broker, job_workers),
            Tokens(broker, job_workers, signer if config.tokens else None),
            MemberCalls(broker, member_workers),
            broker.refusals,
        )
        server = grpc.aio.server(
            handlers=list(handlers), options=_OPTIONS, maximum_concurrent_rpcs=_CONCURRENT_CALLS
        )
        status = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(status, server)
        for service in broker_pb2.DESCRIPTOR.services_by_name.values():
            await status.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)

        port, jwks_port = _bind(server, config.listen, credentials), None
        if config.tokens:
            context = tls.server_context(credentials)
            web = await jwks.start(config.tokens.listen, context, signer.published)
            stack.callback(web.close)
            jwks_port = web.sockets[0].getsockname()[1]
        publish_profile(broker, home, config, credentials.ca, port, jwks_port)
        broker.keeper.start()
        await server.start()
        print(f"serving on {config.listen.rpartition(':')[0]}:{port}", flush=True)

        while not stop.is_set():
            try:
                await asyncio.wait_for(stop.wait(), _COUNT_SECONDS)
            except TimeoutError:
                await _log_refusals(broker)
                await asyncio.to_thread(broker.keeper.tidy)
        await status.enter_graceful_shutdown()
        await server.stop(_DRAIN_SECONDS)
        await _log_refusals(broker)


def _bind(server: grpc.aio.Server, listen: str, credentials: tls.Credentials) -> int:
    pair = (credentials.key, credentials.certificate)
    try:
        return server.add_secure_port(listen, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise InputError(f"cannot listen on {listen}: it is in use, or not this machine") from None


async def _log_refusals(broker: Broker) -> None:
    if counts := broker.refusals.end_minute():
        entry = Entry(time_ms=clock.now_ms(), refusals=Entry.Refusals(counts=counts))
        try:
            await asyncio.wrap_future(broker.writer.submit(Write(entry)))
        except RetryLater:
            broker.refusals.count(counts)
