"""Checking a call's arguments and packing them at the object's offsets."""

from collections.abc import Mapping, Sequence
from typing import Any

from rawconv.abi.packing.encoders import Resolver, parameter_encoder
from rawconv.abi.packing.refusal import Refusal
from rawconv.abi.signature import Signature
from rawconv.abi.spelling import declare
from rawconv.errors import ArgumentError
from rawconv.text import shortened

_LONGEST_LISTING = 24
_LONGEST_NAME = 200  # a CUTLASS kernel's has thousands of characters


class Packer:
    """For one signature whose offsets are all known."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.name = shortened(signature.short_name, _LONGEST_NAME)
        self.params = tuple(param for param in signature.explicit if not param.is_automatic)
        self.size = signature.size or 0
        self.encoders = tuple(map(parameter_encoder, self.params))
        self._spans = tuple(slice(param.offset, (param.offset or 0) + param.size) for param in self.params)
        self._positions = {param.name: index for index, param in reversed(list(enumerate(self.params))) if param.name}

    def bind(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """One value for each parameter, in order."""
        count = len(self.params)
        if len(args) + len(named) == count:
            try:
                return args + tuple([named[param.name or ""] for param in self.params[len(args) :]]) if named else args
            except KeyError:
                pass
        raise ArgumentError(self._why_unbound(args, named))

    def pack(self, values: Sequence[Any], resolver: Resolver) -> bytearray:
        packed = bytearray(self.size)
        view = memoryview(packed)  # which, unlike the bytearray, would never change its length
        for index, (value, encode, span) in enumerate(zip(values, self.encoders, self._spans, strict=True)):
            try:
                view[span] = encode(value, resolver)
            except Refusal as refusal:
                param = self.params[index]
                subject = f"{self.name}, argument {index + 1} ({declare(param)})"
                raise ArgumentError(refusal.message(subject, param.name or "x")) from None
        return packed

    def _why_unbound(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> str:
        listed = [declare(param) for param in self.params[:_LONGEST_LISTING]]
        takes = f"\n  It takes ({', '.join(listed + ['...'] * (len(self.params) > _LONGEST_LISTING))})."
        if any(param.is_pad for param in self.signature.explicit):
            takes += " Parameters named pad are zero-filled; to pass one, give it another name in a prototype."
        for name in named:
            if name not in self._positions:
                unnamed = "" if self._positions else " The object holds no names: give them in a prototype."
                return f"{self.name}: got the keyword {name!r}, which is none of its parameters.{takes}{unnamed}"
            if self._positions[name] < len(args):
                return f"{self.name}: got {name!r} twice, as argument {self._positions[name] + 1} and by name.{takes}"
        given = len(args) + len(named)
        message = f"{self.name}: got {given} argument{'s' * (given != 1)}, expected {len(self.params)}"
        for index, param in enumerate(self.params):
            if index >= len(args) and param.name not in named:
                return f"{message}; argument {index + 1} ({declare(param)}) is missing.{takes}"
        return f"{message}.{takes}"
