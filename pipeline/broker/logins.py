"""Make kafka-python report a refused login. Left alone, it repeats the login until its time runs out."""

from typing import Any

from kafka import errors
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

_REFUSALS = (errors.SaslAuthenticationFailedError, errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError)


def net_client(**configs: Any) -> KafkaNetClient:
    """A value for kafka-python's `kafka_client` setting."""
    if not configs["sasl_mechanism"]:
        return KafkaNetClient(**configs)
    net = NetworkSelector(**configs)
    return KafkaNetClient(net, _Connections(net, **configs))


class _Connections(KafkaConnectionManager):  # type: ignore[misc]
    _refusal: Exception | None = None

    def get_connection(self, node_id: Any, *arguments: Any, **options: Any) -> Any:
        def remember(error: Exception) -> None:
            if isinstance(error, _REFUSALS):
                self._refusal = error

        if self._refusal is not None and not self.bootstrapped:
            raise self._refusal
        connection = super().get_connection(node_id, *arguments, **options)
        if not self.bootstrapped:
            connection.init_future.add_errback(remember)
        return connection

    async def _build_transport(self, *arguments: Any, **options: Any) -> Any:
        """A broker hangs up as it refuses, and the transport would drop an answer read together with the hang-up."""
        transport = await super()._build_transport(*arguments, **options)
        receive = transport._sock_recv

        def receive_before_failing() -> tuple[bytes, Exception | None]:
            data, error = receive()
            return data, None if data else error

        transport._sock_recv = receive_before_failing
        return transport
