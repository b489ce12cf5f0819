"""A gRPC client with no generated code: it learns every type from the server."""

from collections.abc import Iterator
from typing import Any, Self

import grpc
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from . import PATIENCE

GENERATION = "shardfleet.v1.TextGeneration"
TOKENIZER = "shardfleet.tokenizer.v1.Tokenizer"


class ReflectionClient:
    """Requests and replies are dictionaries."""

    def __init__(self, address: str, service: str = GENERATION) -> None:
        self.channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
        database = ProtoReflectionDescriptorDatabase(self.channel)
        assert service in database.get_services()
        self._pool = descriptor_pool.DescriptorPool(database)
        self._service = self._pool.FindServiceByName(service)

    def open(self, name: str, *requests: dict[str, Any], timeout: float = PATIENCE) -> Any:
        """Makes a call of whatever kind the method is, and gives grpc's own result."""
        method = self._service.methods_by_name[name]
        request_type = message_factory.GetMessageClass(method.input_type)
        reply_type = message_factory.GetMessageClass(method.output_type)
        kind = "_".join("stream" if side else "unary" for side in (method.client_streaming, method.server_streaming))
        path = f"/{self._service.full_name}/{name}"
        call = getattr(self.channel, kind)(path, request_type.SerializeToString, reply_type.FromString)
        messages = [json_format.ParseDict(request, request_type()) for request in requests]
        return call(iter(messages) if method.client_streaming else messages[0], timeout=timeout)

    def call(self, name: str, **request: Any) -> Any:
        return as_dict(self.open(name, request))

    def stream(self, name: str, *requests: dict[str, Any]) -> Iterator[Any]:
        return map(as_dict, self.open(name, *requests))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()


def as_dict(message: Any) -> Any:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
